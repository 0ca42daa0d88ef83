"""Paying for what was measured.

For a class fixed beforehand, test error ≤ R̂_γ + 2·Rad + 3·√(ln(1/δ)/2n). One example moves the largest deviation by
1/n and 2·Rad by 2/n; McDiarmid's inequality is applied once, to their difference. The shares of δ that `Union` gives to
the powers of 1.01 sum to 1.

The allowances for rounding, in units of float32's roundoff u = 2⁻²⁴, assume that no term of a sum passes through more
than 160 additions:

- 1e-4 on the logarithm of each measured number (1,677u) covers the 160 additions in each of at most three nested sums
  of a norm, and the powers and roots between them.
- 1e-6 of that logarithm's size (16u) covers its own error (2), and dividing and multiplying it by ln 1.01 (4).
- 1e-4 on the logarithm of the gap (1,677u) covers constants such as ln n, whose sizes add up to less than 110, each
  rounded once and added six times at most; the 160 additions in ‖X‖.
- `rounding_allowance` of all rounded numbers and the gap, with 8 units each, covers the sums that combine them.
- 1e-5 on the bound (167u) covers the mean that gives the empirical risk: 160 additions and 3 operations on each term.

`rounding_allowance(logs, units)` is 8u·(Σ|logs| + units). Each of the `logs` errs by at most 2u of its own size, which
takes a quarter of the first part. Each partial sum is at most Σ|logs| in size, so the rest covers six additions in the
worst case. Gains are added along the graph in two pieces, a multiple of 1/64 that adds exactly and a small rest, so
each node costs one of the `units` however deep the net is. A plain sum of more than seven logarithms is not covered in
the worst case, in which all its errors have one sign and their largest size.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxbounds._base import (
    Bound,
    device_allowance,
    error_beside,
    finite_or_zero,
    log_add,
    rounding_allowance,
    safe_log,
    stop_gradient,
    xp,
)
from jaxbounds.extend._hypotheses import require
from jaxbounds.extend._results import bound
from jaxbounds.margins import Sample, labelled_margins, mean_ramp, some_marks

_ASSUMPTIONS = (
    "the examples are independent draws from the test distribution, not augmented copies",
    "the architecture, reference, frozen weights and preprocessing do not depend on them",
)
_LOG_STEP = math.log(1.01)
_LOWEST_POWER = -5000
# In units of float32's roundoff u: 1,677u, for a measured norm's sums and for constants such as ln n.
_ABSOLUTE_ERROR = 1e-4
# 16u of a logarithm, for its own error and for dividing and multiplying it by the step.
_RELATIVE_ERROR = 1e-6
# A norm's logarithm is a scale's plus a sum's. These may cancel, by ln of the sum's length in each of two sums.
_NORM_LOGS = 100
# 167u, for the mean that gives the empirical risk.
_RISK_ERROR = 1e-5


class Union:
    """Makes a theorem about a fixed class of networks hold at numbers that were read off the trained one.

    Each such number is rounded to a power 1.01^j, and the theorem is applied to all powers at once, with the share
    1/(1.5·(|j|+1)·(|j|+2)) of δ for each. Numbers are given as logarithms. Gradients pass straight through.

    Args:
      sample: The result of `observe` on the training data.
      delta: The probability with which the bound may fail.

    Attributes:
      cost: U, the total of ln(1/share) so far.
    """

    def __init__(self, sample: Sample, delta: ArrayLike) -> None:
        require(sample.margins is not None or sample.losses is None, "a classifier", "the sample is one of regression")
        require(sample._counted is None, "one margin for each example", "the sample is one of sequences")
        self._sample, self._delta = sample, delta
        self.cost: Any = 0.0
        self._rounded: list[jax.Array] = []

    def round_up(self, logs: jax.Array, *, where: ArrayLike = True) -> jax.Array:
        """Rounds up, and pays. Entries at which `where` is false are known beforehand, and stay as they are."""
        return self._pay(logs, *self.quote(logs), where)

    def round_down(self, logs: jax.Array) -> jax.Array:
        """Rounds down, as a margin must be, and pays."""
        return self._pay(logs, *_at_power(xp.floor(stop_gradient(logs) / _LOG_STEP)), True)

    @staticmethod
    def quote(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What `round_up` would give, and what each entry would cost. Nothing is paid."""
        logs = stop_gradient(logs)
        inexact = error_beside(logs)
        raised = logs * (1 + xp.sign(logs) * (_RELATIVE_ERROR + 2 * inexact)) + _ABSOLUTE_ERROR + _NORM_LOGS * inexact
        return _at_power(xp.maximum(xp.ceil(raised / _LOG_STEP), _LOWEST_POWER))

    def _pay(self, logs: jax.Array, rounded: jax.Array, costs: jax.Array, where: ArrayLike) -> jax.Array:
        self.add(xp.where(where, costs, 0).sum())
        # The gradient passes straight through the rounding; otherwise a bound's would be 0 almost everywhere.
        tame = finite_or_zero(logs)
        rounded = xp.where(where, rounded + (tame - stop_gradient(tame)), logs)
        self._rounded.append(rounded.ravel())
        return rounded

    def add(self, nats: ArrayLike) -> None:
        """Pays for one choice among exp(nats)."""
        self.cost = self.cost + nats

    def bound(
        self,
        log_capacity: jax.Array,
        margin: jax.Array,
        *,
        refined: bool = False,
        terms: Mapping[str, ArrayLike] | None = None,
        assumptions: Sequence[str] = (),
        **about: Any,
    ) -> Bound:
        """The bound R̂_γ + capacity + 3·√((ln(1/δ) + U)/2n), raised by more than rounding can have lost.

        Args:
          log_capacity: ln of twice the Rademacher complexity of the ramp loss on the class, at the rounded numbers.
          margin: γ, as the capacity used it. R̂_γ is the ramp risk there.
          refined: With c the capacity and s² = (ln(2/δ) + U)/2n, give R̂_γ + (s + √(c + s²))² + s instead, which is
            less when c is well below 1.
          terms: As for `measure`.
          assumptions: Any beyond independent examples, and an architecture and reference that were fixed before.
          **about: `source`, `mark` and `status`, as for `measure`.
        """
        nats = self.cost - xp.log(self._delta) + refined * math.log(2)
        log_s = (safe_log(nats) - math.log(2 * self._sample.draws)) / 2
        if refined:
            log_root = log_add(log_capacity, 2 * log_s) / 2
            log_confidence = log_s + log_add(0.0, math.log(2) + log_add(log_s, log_root))
        else:
            log_confidence = math.log(3) + log_s
        log_gap = log_add(log_capacity, log_confidence)
        logs = xp.concatenate([*self._rounded, log_gap.reshape(1)])
        log_inputs = xp.stack([self._sample.log_input_norm, self._sample.log_max_input_norm])
        log_gap = log_gap + device_allowance(log_inputs.astype(log_gap.dtype), _NORM_LOGS)
        log_gap = log_add(log_gap + _ABSOLUTE_ERROR + rounding_allowance(logs, 8 * logs.size), math.log(_RISK_ERROR))
        shared = {"log_capacity_term": log_capacity, "log_confidence_term": log_confidence, "union_cost": self.cost}
        found = bound(
            mean_ramp(labelled_margins(self._sample), margin),
            log_gap,
            margin=margin,
            terms={"delta": self._delta, **shared, **(terms or {})},
            assumptions=(*_ASSUMPTIONS, *assumptions),
            **about,
        )
        return dataclasses.replace(found, _trained_on=some_marks(self._sample._marks))


def _at_power(powers: jax.Array) -> tuple[jax.Array, jax.Array]:
    return powers * _LOG_STEP, xp.log(1.5 * (xp.abs(powers) + 1) * (xp.abs(powers) + 2))
