"""Margins, and the risks made from them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import Status, as_float, flag, jit_in_jax, log_sum, on_host_if_known, traced_number, xp
from jaxbounds.margins._labels import as_labels, class_indices


def margin(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Tells how far each example is from being misclassified.

    The margin f(x)_y − max_{j≠y} f(x)_j of each example; with one logit, y·f(x) for y = ±1.

    A margin of 0 or less is an error.

    Args:
      logits: [..., classes]. For one logit, [..., 1] or a vector.
      labels: Class indices of shape [...] or [..., 1], or one-hot rows. For one logit, 1 against 0 or −1.

    Returns:
      The margins, [...], with NaN where a label is no class or a logit is NaN or +inf. A logit of −inf rules its
      class out, so that the margin is taken over the others.

    Examples:
      >>> import jaxbounds as jb
      >>> jb.margin([[1.0, 3.0, 2.0], [4.0, 0.0, 1.0]], [0, 0]).tolist()
      [-2.0, 3.0]
    """
    return _margins(as_float(logits), as_labels(labels))


@jax.jit
def _margins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if logits.ndim == 0 or (logits.ndim == 1 and labels.ndim > 0):
        logits = logits[..., None]
    return margins_at(logits, class_indices(labels, logits.shape[:-1], logits.shape[-1]))


@jax.jit
def margins_at(logits: jax.Array, indices: jax.Array) -> jax.Array:
    if logits.shape[-1] == 1:
        margins = jnp.where(indices == 1, logits[..., 0], -logits[..., 0])
        return jnp.where(jnp.isfinite(margins) & (indices >= 0), margins, jnp.nan)
    own = _at(logits, indices)
    best = _others(logits, indices).max(-1)
    # A logit of −inf rules a class out. A maximum is not sure to pass NaN on, so look for it.
    ruled_out = jnp.isneginf(own) | jnp.isneginf(best)
    valid = (jnp.isfinite(own - best) | ruled_out) & (logits < jnp.inf).all(-1) & (indices >= 0)
    return jnp.where(valid, own - best, jnp.nan)


def margins_to_runner_up(logits: jax.Array, indices: jax.Array) -> jax.Array:
    """The margins, with a derivative that holds the runner-up fixed: the first of those that tie."""
    if logits.shape[-1] == 1:
        return jnp.where(indices == 1, logits[..., 0], -logits[..., 0])
    runner_up = jnp.argmax(_others(logits, indices), -1).astype(indices.dtype)
    pair = jnp.take_along_axis(logits, jnp.stack([indices, runner_up], -1), -1, mode="clip")
    return pair[..., 0] - pair[..., 1]


def cross_entropy(logits: jax.Array, indices: jax.Array) -> jax.Array:
    """In nats. For one logit it is the logistic loss."""
    if logits.shape[-1] == 1:
        return jax.nn.softplus(-margins_at(logits, indices))
    # From the other classes alone, so that a tiny loss keeps its digits.
    return jax.nn.softplus(log_sum(_others(logits, indices), -1) - _at(logits, indices))


def _at(logits: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, indices[..., None], -1, mode="clip")[..., 0]


def _others(logits: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.where(jax.nn.one_hot(indices, logits.shape[-1], dtype=bool), -jnp.inf, logits)


def counted_mean(values: jax.Array, counted: jax.Array, axis: int | None = None) -> jax.Array:
    """NaN where nothing counts."""
    return xp.where(counted, values, 0).sum(axis) / counted.sum(axis).astype(values.dtype)


@jit_in_jax()
def default_margin(margins: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The γ below which lie the errors and one further percent, and a status. NaN does not count."""
    margins = margins.ravel()
    count, finite = xp.sum(~xp.isnan(margins)), xp.sum(margins < np.inf)
    chosen = xp.sort(margins)[xp.minimum((margins <= 0).sum() + count // 100, finite - 1)]
    return chosen, flag((count > 0) & ~((chosen > 0) & (chosen < np.inf)), Status.NO_POSITIVE_MARGIN)


def _checked_margins(margins: ArrayLike) -> jax.Array:
    margins = as_float(margins)
    if margins.ndim == 0 or margins.shape[-1] == 0:
        raise ValueError(f"the sample is empty: margins must have shape [..., n] with n ≥ 1, not {margins.shape}")
    return margins


def ramp_risk(margins: ArrayLike, margin: ArrayLike) -> jax.Array:
    """Gives the loss that the margin bounds start from.

    The mean of clip(1 − m/γ, 0, 1) over the last axis, for a margin γ > 0. It is NaN if any margin is.

    Examples:
      >>> import jaxbounds as jb
      >>> float(jb.ramp_risk([-1.0, 1.0, 2.0, 5.0], 2.0))
      0.375
    """
    return mean_ramp(_checked_margins(margins), traced_number("margin", margin))


@on_host_if_known
def mean_ramp(margins: jax.Array, margin: jax.Array) -> jax.Array:
    risk = xp.clip(1 - margins / margin, 0, 1).mean(-1)
    return xp.where((margin > 0) & ~xp.isnan(margins).any(-1), risk, np.nan)


def margin_error(margins: ArrayLike, margin: ArrayLike = 0.0) -> jax.Array:
    """Counts the examples that are wrong, or right by too little.

    The share of margins that are at most γ ≥ 0, over the last axis; at 0, the error. It is NaN if any margin is.

    Examples:
      >>> import jaxbounds as jb
      >>> float(jb.margin_error([-1.0, 1.0, 2.0, 5.0], 2.0))
      0.75
    """
    is_zero = not isinstance(margin, jax.core.Tracer) and np.ndim(margin) == 0 and float(margin) == 0  # type: ignore[arg-type]
    return _share_at_most(_checked_margins(margins), np.float32(0) if is_zero else traced_number("margin", margin))


@on_host_if_known
def _share_at_most(margins: jax.Array, threshold: Any) -> jax.Array:
    share = (margins <= threshold).sum(-1).astype(margins.dtype) / margins.shape[-1]
    return xp.where((threshold >= 0) & ~xp.isnan(margins).any(-1), share, np.nan)
