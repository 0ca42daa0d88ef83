"""The training losses, and the labels that they read."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxbounds._base import as_float, check_shape
from jaxbounds.margins import IGNORED, INVALID, Targets, class_labels, loss_of
from jaxbounds.network import Net


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each example's loss, ln Σ_j exp f_j − f_y. With a single logit it is the logistic loss, ln(1 + exp(−y·f)).

    Args:
        logits: Shaped [n, k], or [n, 1] or [n] for a single logit, or [n, T, k] for sequences.
        labels: Integers shaped [n]. With a single logit, 1 is the positive class, and 0 or −1 the negative one. For
            sequences they are [n, T], and a sequence's loss is the mean over the positions that are not −100.

    Returns:
        The losses, shaped [n], in at least float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import training
        >>> print(f"{training.cross_entropy(jnp.zeros((1, 2)), jnp.array([0]))[0]:.4f}")
        0.6931
    """
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    if _is_single_logit(logits.shape):
        return jax.nn.softplus(jnp.where(as_float(labels) > 0, -logits.ravel(), logits.ravel()))
    indices = labels.astype(jnp.int32)
    if labels.ndim != 2:
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, indices)
    counted = indices != IGNORED
    losses = optax.losses.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counted, indices, 0))
    return jnp.where(counted, losses, 0).sum(1) / jnp.maximum(counted.sum(1), 1).astype(losses.dtype)


def check_labels(labels: np.ndarray, logits_shape: tuple[int, ...]) -> None:
    """Refuse the labels that `cross_entropy` would silently misread."""
    if labels.ndim == 2 and labels.shape == logits_shape[:-1] and not _is_single_logit(logits_shape):
        labels = labels[labels != IGNORED]
    check_shape(
        labels, [None], "y has shape {shape}, but must hold one label an example. For other targets, pass loss."
    )
    allowed = np.array([-1, 0, 1]) if _is_single_logit(logits_shape) else np.arange(logits_shape[-1])
    strays = np.setdiff1d(labels, allowed)
    if strays.size:
        raise ValueError(
            f"y holds the label {strays[0]}, but this model's labels are the integers {allowed[0]} to {allowed[-1]}. "
            "Relabel the examples, or change the model's number of logits."
        )


def _is_single_logit(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or shape[-1] == 1


def bounded_loss(net: Net, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean of 2·(1 − √p), for the true class's probability p. It spends little on examples that will stay wrong."""
    return -2 * jnp.expm1(-jax.vmap(lambda one, label: loss_of(net, one, Targets(label)))(logits, labels) / 2).mean()


def counted_labels(net: Net, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Class indices, and the examples that have a position that counts."""
    labels = class_labels(net, x, y)
    counted = np.flatnonzero((labels != IGNORED).reshape(len(labels), -1).any(1))
    if (labels == INVALID).any() or not counted.size:
        raise ValueError("a label is not one of the network's classes, or no position of any sequence counts")
    return labels, counted


def random_batches(x: Any, labels: np.ndarray, counted: np.ndarray, size: int, seed: int) -> Iterator[tuple[Any, Any]]:
    """Batches without end, drawn with replacement from the examples that count."""
    rng = np.random.default_rng(seed)
    while True:
        rows = counted[rng.integers(len(counted), size=size)]
        yield x[rows], labels[rows]
