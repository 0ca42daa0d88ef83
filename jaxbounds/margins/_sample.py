"""What one pass over the data leaves: the margins and a few norms."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import (
    MissingGainsError,
    Printable,
    Report,
    Status,
    UnsupportedError,
    describe,
    flag,
    is_concrete,
    number,
    on_host_if_known,
    precise,
    raise_if_flagged,
    xp,
)
from jaxbounds.margins._accumulators import ACTIVATIONS, INPUT_NORM, LARGEST_ENTRY, LARGEST_INPUT, PATCHES
from jaxbounds.margins._example import Slopes
from jaxbounds.margins._operators import counted_mean, default_margin
from jaxbounds.network import Kernels

_exp = on_host_if_known(xp.exp)
_count = on_host_if_known(lambda flags: flags.sum(-1, np.int32))
_log = on_host_if_known(lambda count, like: xp.log(count.astype(like.dtype)))


def _exponential(log: Any) -> Any:
    return property(lambda sample: _exp(log.fget(sample)), doc=f"The exponential of `{log.fget.__name__}`.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sample(Printable):
    """The result of `observe`. It belongs to the parameters it was observed with; other ones get a flagged result.

    Attributes:
      margins: One for each example, [n], or None if there were no class labels. Sequences have one for each position,
        [n, T], with NaN at those that do not count.
      losses: One for each example: that of `observe`'s `loss`, or else the cross-entropy in nats. A sequence's is the
        mean over its counted positions, and NaN if it has none.
      status: 0, or bits of `Status`.
      size: The number of examples.
    """

    margins: jax.Array | None
    losses: jax.Array | None
    status: jax.Array
    _counted: jax.Array | None
    _labels: jax.Array | None
    _marks: jax.Array | None
    _slopes: Slopes | None
    _totals: dict[str, jax.Array]
    _fingerprint: Any
    _reference_fingerprint: Any
    size: int = dataclasses.field(metadata={"static": True})
    _logits: int = dataclasses.field(metadata={"static": True})
    _net_digest: str = dataclasses.field(metadata={"static": True})
    _dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def draws(self) -> Any:
        """The n of every rate and bound: the examples, or as an array the sequences that have a counted position."""
        return self.size if self._counted is None else _count(self._counted)

    @property
    def log_draws(self) -> Any:
        """ln n."""
        return math.log(self.size) if self._counted is None else _log(self.draws, self.log_input_norm)

    @on_host_if_known
    def mean(self, values: jax.Array) -> jax.Array:
        """The mean over the draws, of a number for each example or each margin. It is NaN if the sample is flagged.

        A sequence counts once, with the mean over its counted positions.
        """
        values = precise(values).reshape(*self.status.shape, self.size, -1)
        if self._counted is None:
            mean = values.mean((-2, -1))
        else:
            counted = ~xp.isnan(labelled_margins(self)).reshape(*values.shape[:-1], -1)
            mean = counted_mean(counted_mean(xp.broadcast_to(values, counted.shape), counted, -1), self._counted, -1)
        return xp.where(self.status == 0, mean, np.nan)

    @property
    @on_host_if_known
    def error(self) -> jax.Array:
        """The `mean` share of margins that are not positive."""
        margins = labelled_margins(self)
        return self.mean((margins <= 0).astype(margins.dtype))

    @property
    def loss(self) -> jax.Array:
        """The `mean` of the losses."""
        if self.losses is None:
            raise ValueError("the sample was observed without labels, so it has no loss; pass y to observe")
        return self.mean(self.losses)

    @property
    def log_input_norm(self) -> jax.Array:
        """ln ‖X‖, where ‖X‖ is the Frobenius norm of all the inputs."""
        return self._totals[INPUT_NORM.name]

    @property
    def log_max_input_norm(self) -> jax.Array:
        """ln B, where B is the largest ℓ₂ norm of an input."""
        return self._totals[LARGEST_INPUT.name]

    @property
    def log_max_input_entry(self) -> jax.Array:
        """ln B∞, where B∞ is the largest magnitude of an input's entry."""
        return self._totals[LARGEST_ENTRY.name]

    @property
    def log_activation_norms(self) -> jax.Array:
        """For each layer, ln of the Frobenius norm of its inputs over the whole sample."""
        return self._totals[ACTIVATIONS.name]

    @property
    def log_patch_norms(self) -> jax.Array:
        """For each layer, ln of the largest ℓ₂ norm of a patch that it reads; if dense, of one example's input."""
        return self._totals[PATCHES.name]

    input_norm = _exponential(log_input_norm)
    max_input_norm = _exponential(log_max_input_norm)
    max_input_entry = _exponential(log_max_input_entry)
    activation_norms = _exponential(log_activation_norms)
    patch_norms = _exponential(log_patch_norms)

    def check(self) -> Self:
        """Returns the sample, or raises `ValueError` saying what its status means. Call it outside `jit`."""
        raise_if_flagged("the sample", self.status)
        return self

    def _report(self) -> Report:
        title = f"Sample of {self.size:,} {'examples' if self._counted is None else 'sequences'}"
        if not is_concrete(self):
            return Report(title)
        if np.ndim(self.status):
            return Report(
                f"{title} for {self.status.size} checkpoints, {np.count_nonzero(np.asarray(self.status))} flagged"
            )
        if self.status:
            return Report(f"{title}: {describe(self.status)}")
        figures = {"input norm": self.input_norm, "max input norm": self.max_input_norm}
        if self.losses is not None:
            figures = {"loss": self.loss, **figures}
        if self.margins is not None:
            figures = {"error": self.error, "median margin": np.nanmedian(np.asarray(self.margins)), **figures}
        return Report(f"{title}: " + ", ".join(f"{k} {number(v)}" for k, v in figures.items()))


def labelled_margins(sample: Sample) -> jax.Array:
    """Gives `sample.margins`, or says why there are none."""
    if sample.margins is None and sample.losses is not None:
        raise UnsupportedError(
            "this needs margins, but the sample is one of regression. A rate takes margin=1/λ instead, where the loss "
            "is λ-Lipschitz, or measured=True if it has that option."
        )
    if sample.margins is None:
        raise ValueError("this needs margins, but the sample was observed without labels; pass y to observe")
    return sample.margins


def sample_status(sample: Sample, weights: Kernels) -> jax.Array:
    """Checks that a sample is one checkpoint's and this net's, and flags it if it is not these weights'."""
    if sample._net_digest != weights.net._digest:
        raise ValueError("the sample was observed with another net; call observe with this one")
    if sample.status.ndim:
        raise ValueError("the sample holds several checkpoints; map over it together with params, by sweep or jax.vmap")
    return sample.status | weights.status | flag(sample._fingerprint != weights.fingerprint, Status.WRONG_SAMPLE)


@on_host_if_known
def choose_margin(sample: Sample, margin: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Gives γ and a status. By default γ has the errors, and one further percent of the sample, below it."""
    if margin is not None:
        given = precise(margin)
        return given, flag(~((given > 0) & xp.isfinite(given)), Status.BAD_OPTION)
    return default_margin(labelled_margins(sample))


class MeasuredGains(NamedTuple):
    """Logarithms, with a row for each example. The row of a sequence with no counted position is −inf.

    The gradients are of the example's margin, of a sequence's mean margin, or for regression of the loss.

    Attributes:
      reads: a_i(x), the ℓ₂ norm of each layer's input, [n, layers].
      gradients: g_i(x), the ℓ₂ norm of the gradient at each layer's output, [n, layers].
      input_gradients: The ℓ₂ norm of the gradient at the input, [n]; None if the input is tokens.
      margin_gain: A gradient's norm less this is at most the worst-case gain to the logits: ln √2 for a margin
        between two logits, and otherwise 0.
    """

    reads: jax.Array
    gradients: jax.Array
    input_gradients: jax.Array | None
    margin_gain: float


def measured_gains(sample: Sample) -> MeasuredGains:
    """Gives what `observe(gains=True)` measured on each example. `evaluate` measures it for a column that calls this.

    Returns:
      The logarithms `reads` and `gradients`, [n, layers], of the norms of each layer's input and of the margin's
      gradient at its output; `input_gradients`, [n], or None for tokens; and `margin_gain`, the logarithm of the
      margin's own Lipschitz constant.
    """
    if sample._slopes is None:
        raise MissingGainsError("this needs measured gains, but the sample has none; call observe(..., gains=True)")

    def counted(logs: jax.Array) -> jax.Array:
        if (flags := sample._counted) is None:
            return logs
        return xp.where(flags.reshape(flags.shape + (1,) * (logs.ndim - flags.ndim)), logs, -np.inf)

    between_logits = sample.margins is not None and sample._logits > 1
    reads, gradients, input_gradients = jax.tree.map(counted, sample._slopes)
    return MeasuredGains(reads, gradients, input_gradients, math.log(2) / 2 if between_logits else 0.0)
