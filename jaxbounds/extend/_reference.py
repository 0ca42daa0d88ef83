"""The door through which every bound's reference comes in. It refuses one that has plainly seen the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Bound, Params, Status, UnsupportedError, any_in_jax, as_array, as_numpy, describe, xp
from jaxbounds.margins import IGNORED, Sample, checked_data, checked_range, count_errors
from jaxbounds.network import Kernels, Net, bind, figures

# A copy may have been saved in bfloat16, or in float16, which has this absolute step.
_ROUNDING, _LEAST_STEP = 2.0**-7, 2.0**-24
# To save this many errors, in units of the root of their number, is no luck.
_TELLING = 2
_GLANCE = 64


def is_own_reference(weights: Kernels, reference: Kernels | None) -> Any:
    """Whether the two have the same values. Batch statistics do not tell, since they move with no training."""
    if reference is None or reference.leaves is None or weights.leaves is None:
        return np.False_
    graph = weights.net._graph
    leaves = zip(graph.layout.used, weights.leaves.arrays, reference.leaves.arrays, strict=True)
    pairs = [(a, b) for path, a, b in leaves if jnp.issubdtype(a.dtype, jnp.floating) and path not in graph.statistics]
    if not any_in_jax(weights.kernels):
        pairs = [(as_numpy(ours), as_numpy(theirs)) for ours, theirs in pairs]
        if not all(_are_close(ours.flat[:_GLANCE], theirs.flat[:_GLANCE]) for ours, theirs in pairs):
            return np.False_
    return figures(_are_close, pairs, cheap=True).all() if pairs else np.False_


def _are_close(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return (
        abs(ours - theirs) <= _ROUNDING * abs(ours) + xp.minimum(_LEAST_STEP, abs(ours).max(initial=0) / 2**12)
    ).all()


def _constant_error(labels: jax.Array, classes: int) -> jax.Array:
    """That of always predicting the commonest class."""
    labels = labels.reshape(len(labels), -1)
    counted = (labels != IGNORED).astype(np.float32)
    shares = (counted / xp.maximum(counted.sum(1, keepdims=True), 1)).ravel()
    length = {"length": max(classes, 2)} if any_in_jax([labels]) else {}
    return 1 - xp.bincount(xp.maximum(labels, 0).ravel(), shares, **length).max() / shares.sum()


def _beats(chance: Any, risk: Any, limit: Any, draws: Any) -> Any:
    """Untrained weights can be a little better than a constant, so it takes half its errors, or a bound below it."""
    is_telling = xp.asarray(draws, np.float32) * (chance - risk) ** 2 > _TELLING**2 * chance
    return (limit < chance) | ((2 * risk <= chance) & is_telling)


def has_seen(weights: Kernels, reference: Kernels | None, sample: Sample, limit: Any) -> Any:
    """Whether the reference equals weights that have learned the sample's labels. `limit` is the bound on them.

    A frozen layer is its own reference, and so is not paid for. That matters once the bound is below chance.
    """
    is_own = is_own_reference(weights, reference)
    has_frozen = reference is not None and reference.origin == "tree" and bool(weights.net._graph.frozen_layers)
    if sample._labels is None or not (any_in_jax([is_own]) or is_own or has_frozen):
        return np.False_
    error, limit = (xp.asarray(number, np.float32) for number in (sample.error, limit))
    chance = _constant_error(sample._labels, sample._logits)
    return (is_own & _beats(chance, error, limit, sample.draws)) | (has_frozen & (limit < chance))


def require_unseen(net: Net, params: Params, reference: Any, bound: Bound, x: Any, y: Any, **of_loss: Any) -> None:
    """`has_seen` for a bound that counts errors on the host. `of_loss` are the `loss` and its `loss_range`."""
    if reference is None or bound.status or not is_own_reference(bind(net, params), bind(net, reference)):
        return
    if of_loss.get("loss") is None:
        (low, high), chance = (0.0, 1.0), _constant_error(checked_data(net, x, y)[1].indices, 0)
    else:
        # No best constant is known for a user's loss. What the net loses on other examples' targets stands in.
        shuffled = np.random.default_rng(0).permutation(as_numpy(as_array(y)))
        total, draws, _ = count_errors(net, params, x, shuffled, **of_loss)
        (low, high), chance = checked_range(of_loss["loss_range"]), total / draws  # type: ignore[assignment]
    risk, limit = ((float(number) - low) / (high - low) for number in (bound.empirical_risk, bound.value))
    if _beats(chance, risk, limit, int(bound.terms["examples"])):
        raise seen_error(bound.claim.name)


def seen_error(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name}: {describe(Status.SEEN_REFERENCE)}")
