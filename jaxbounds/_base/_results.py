"""What measures, rates, bounds and estimates return."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base._host import xp
from jaxbounds._base._printing import Printable, Report, result_report
from jaxbounds._base._status import Status, flag, raise_if_flagged


@dataclasses.dataclass(frozen=True)
class Claim:
    """Where a formula comes from and what it takes for granted.

    Attributes:
      name: The function's public name, such as `bounds.spectral_margin`.
      source: The paper and theorem.
      mark: `printed` agrees with the paper's text; `restated` comes from its authors' code or a restatement;
        `derived` is proved in this project's docs and is not to be credited to the paper.
      assumptions: What must hold beyond what can be checked on the network.
      left_out: The leaves that the model reads but that are in no layer, and so in no layer's norm.
    """

    name: str
    source: str
    mark: Literal["printed", "restated", "derived"]
    assumptions: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


class Result(Printable):
    """What every kind of result can do. Each has a `value`, a `status`, `terms` and a `claim`."""

    value: jax.Array
    status: jax.Array
    terms: Mapping[str, jax.Array]
    claim: Claim
    _masked: ClassVar[tuple[str, ...]] = ("value", "log_value")

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def check(self) -> Self:
        """Returns the result, or raises `ValueError` saying what its status means. Call it outside `jit`."""
        raise_if_flagged(self.claim.name, self.status)
        return self

    def _is_undefined(self) -> jax.Array:
        return xp.isnan(self.value)

    def _flagged(self, status: ArrayLike) -> Self:
        """With this status as well. Its numbers are then NaN exactly where its status is not 0."""
        status = status | self.status
        status = xp.where(status == 0, flag(self._is_undefined(), Status.UNDEFINED), status).astype(np.int32)
        numbers = {name: xp.where(status == 0, getattr(self, name), np.nan) for name in self._masked}
        # A plain dict would come back from `jit` with its keys sorted.
        terms = collections.OrderedDict((name, xp.asarray(term)) for name, term in self.terms.items())
        return dataclasses.replace(self, status=status, terms=terms, **numbers)  # type: ignore[type-var]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _OfNet(Result):
    value: jax.Array
    log_value: jax.Array
    status: jax.Array
    terms: Mapping[str, jax.Array]
    claim: Claim = dataclasses.field(metadata={"static": True})
    layer_names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Measure(_OfNet):
    """A complexity measure or a rate. It guarantees nothing.

    Attributes:
      value: The number; NaN if `status` is not 0, and infinite where it passes the float range.
      log_value: Its natural logarithm, which does not overflow.
      status: 0, or bits of `Status`.
      terms: The factors behind the number. Per-layer ones follow `layer_names`; those named `log_…` are logarithms.
      claim: Source, mark and assumptions.
      layer_names: The network's layers in execution order.
    """

    def _report(self) -> Report:
        return result_report(self, {})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Bound(_OfNet):
    """A guarantee: with probability 1 − δ over the sample, the test error is at most `value`.

    It has the attributes of a `Measure` and those below. `value` is not clipped at 1.

    Attributes:
      empirical_risk: The risk on the sample.
      log_gap: ln(value − empirical_risk).
      margin: The margin γ that the bound used.
      vacuous: False only if `value` is below 1, or for a loss below the top of its range.
      fingerprint: A hash of the net and the weights that the bound is about.
    """

    empirical_risk: jax.Array
    log_gap: jax.Array
    margin: jax.Array
    vacuous: jax.Array
    fingerprint: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    # Hashes of some of the inputs that the weights were trained on, by which they are known if they are passed again.
    _trained_on: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    _masked = ("value", "log_value", "empirical_risk", "log_gap")

    def _flagged(self, status: ArrayLike) -> Self:
        flagged = super()._flagged(status)
        return dataclasses.replace(flagged, vacuous=self.vacuous | (flagged.status != 0))

    def _report(self) -> Report:
        parts = {"empirical_risk": self.empirical_risk, "log_gap": self.log_gap, "margin": self.margin}
        return result_report(self, {**parts, "vacuous": self.vacuous})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate(Result):
    """A number that guarantees nothing: it was measured on a sample, or its theorem needs a far wider net.

    Attributes:
      value: The number, which `float` also gives; NaN if `status` is not 0.
      status: 0, or bits of `Status`.
      terms: The numbers behind it. Those named `log_…` are logarithms.
      claim: Source, mark and assumptions.
      layer_names: The network's layers in execution order, if a term has a number for each.
    """

    value: jax.Array
    status: jax.Array
    terms: Mapping[str, jax.Array]
    claim: Claim = dataclasses.field(metadata={"static": True})

    layer_names: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    _masked = ("value",)

    def _report(self) -> Report:
        return result_report(self, {}, sign="≈", remark=" (an estimate, not a bound)", item="run")
