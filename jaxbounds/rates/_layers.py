"""Figures of each layer that several rates need."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbounds.extend import (
    Sample,
    Weights,
    choose_margin,
    gains,
    log_norm,
    log_sum,
    measured_gains,
    outline,
    require,
    safe_log,
    xp,
)


def log_frobenius_norms(weights: Weights) -> jax.Array:
    """Of the operators: a matrix applied at O positions has √O times its kernel's norm."""
    logs = weights.log_group_norms(2, 2)
    return logs + np.log([layer.positions for layer in outline(weights.net)]).astype(logs.dtype) / 2


def filter_spectra(weights: Weights) -> jax.Array:
    """The padded singular values, with a per-channel scale read as a depthwise convolution: a matrix of one column."""
    values, diagonal = weights.singular_values, np.array([layer.kind == "diagonal" for layer in outline(weights.net)])
    if not diagonal.any():
        return values
    is_first = np.arange(values.shape[1])[None] == 0
    return xp.where(diagonal[:, None], xp.where(is_first, xp.exp(log_norm(values, 1))[:, None], 0), values)


class Reach(NamedTuple):
    """How large each layer's input is, and how much its output matters. The four sizes are logarithms.

    Attributes:
      typical: x̄·P_i, or the root mean square of the measured norms of the layer's input.
      largest: B·P_i, or the largest of those norms.
      after: Q_i, or the largest measured gain J_i.
      total: The gain from the input to the logits, or None where it cannot be measured.
      assumptions: What the result should say of these numbers.
    """

    margin: jax.Array
    status: jax.Array
    typical: jax.Array
    largest: jax.Array
    after: jax.Array
    total: jax.Array | None
    assumptions: tuple[str, ...] = ()


MEASURED = "the gains are measured on the sample and say nothing of other inputs: this is a rate, never a bound"


def reach(weights: Weights, sample: Sample, margin: Any, *, measured: bool) -> Reach:
    """With worst-case gains or with measured ones, at the given margin or the default one."""
    if not measured:
        gain = gains(weights.net, safe_log(weights.norms))
        typical, largest = sample.log_input_norm - sample.log_draws / 2, sample.log_max_input_norm
        margin, status = choose_margin(sample, margin)
        return Reach(margin, status, typical + gain.before, largest + gain.before, gain.after, gain.total)
    found, is_regression = measured_gains(sample), sample.margins is None
    margin, status = choose_margin(sample, 1.0 if is_regression and margin is None else margin)
    # For regression J = g/λ and γ = 1/λ, so that λ cancels.
    log_scale = safe_log(margin).astype(found.gradients.dtype) if is_regression else -found.margin_gain
    typical = log_sum(found.reads, 0, power=2) - sample.log_draws / 2
    total = None if found.input_gradients is None else found.input_gradients.max() + log_scale
    return Reach(margin, status, typical, found.reads.max(0), found.gradients.max(0) + log_scale, total, (MEASURED,))


def require_input_gain(logs: Any) -> jax.Array:
    require(logs is not None, "inputs that can be moved a little", "this net reads tokens")
    return logs


def shares(log_parts: jax.Array, power: float) -> jax.Array:
    """Each layer's share of Σ part^power, or 0 if that is 0."""
    total = log_sum(power * log_parts)
    return xp.exp(power * log_parts - xp.where(xp.isfinite(total), total, 0))
