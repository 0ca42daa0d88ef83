"""What every matrix function does first: check the input, scale it, and spread a batch over the device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jaxbounds._base import Folded, fold


class Scaled(NamedTuple):
    """Matrices written as `scale · entries`, exactly, with entries below 4 in magnitude.

    A matrix holding NaN or infinity has zero entries and a NaN scale, so no iteration ever sees a bad value.
    """

    entries: jax.Array
    scale: jax.Array


def as_matrices(w: ArrayLike) -> jax.Array:
    """Checks that `w` is a real matrix or a batch of them, and converts it to float32 unless it is float64."""
    w = jnp.asarray(w)
    if w.ndim < 2:
        raise ValueError(
            f"Expected a matrix, or a batch of shape [..., rows, columns], but got shape {w.shape}. "
            "Give a vector a second axis with w[:, None]."
        )
    if jnp.iscomplexobj(w):
        raise ValueError(
            f"Expected real matrices, but got {w.dtype}. The real matrix "
            "jnp.block([[w.real, -w.imag], [w.imag, w.real]]) has the same singular values, each twice."
        )
    return w.astype(jnp.float64 if w.dtype == jnp.float64 else jnp.float32)


def magnitude_bits(w: jax.Array) -> jax.Array:
    """|w| as integers in the same order. Unlike floats, they tell subnormal numbers from zero on every device."""
    integer = jnp.dtype(f"int{8 * w.dtype.itemsize}")
    return lax.bitcast_convert_type(w, integer) & jnp.iinfo(integer).max


def rescale(w: jax.Array) -> Scaled:
    """Divides each matrix by a power of two near its largest entry, so that squares stay in range."""
    info = jnp.finfo(w.dtype)
    exponent = jnp.max(magnitude_bits(w), axis=(-2, -1), initial=0) >> info.nmant
    finite = exponent < 2**info.nexp - 1
    # Both the scale and its reciprocal must be normal numbers.
    exponent = jnp.clip(exponent, 1, 2**info.nexp - 3)
    # From the bits, since not every device divides exactly.
    scale, reciprocal = (
        lax.bitcast_convert_type(e << info.nmant, w.dtype) for e in (exponent, 2**info.nexp - 2 - exponent)
    )
    entries = jnp.where(finite[..., None, None], w * reciprocal[..., None, None], 0)
    return Scaled(entries, jnp.where(finite, scale, jnp.nan))


def over_batch(function: Callable[[jax.Array], Any], *, group_bytes: int = 0) -> Callable[[jax.Array], Any]:
    """Runs a function of `[..., rows, columns]` by `schedule`. Axes added by `vmap` join the batch."""

    @custom_vmap
    def scheduled(w: jax.Array) -> Any:
        return schedule(function, w, group_bytes=group_bytes)

    @scheduled.def_vmap
    def _(axis_size: int, in_batched: list[bool], w: jax.Array) -> tuple[Any, Any]:
        result = scheduled(w)
        return result, jax.tree.map(lambda _: in_batched[0], result)

    return scheduled


def schedule(function: Callable[..., Any], w: jax.Array, *others: jax.Array, group_bytes: int = 0) -> Any:
    """Computes `function(w, *others)`, whose arguments and results all lead with the batch axes of `w`.

    A CPU takes as many matrices at a time as fit in `group_bytes`, and by default one. Functions that call LAPACK
    must keep that default: a batched call waits for XLA's thread pool from inside it, and several at once deadlock.
    """
    limit = max(1, group_bytes // max(1, math.prod(w.shape[-2:]) * w.dtype.itemsize))
    if w.ndim == 2 or w.size == 0 or 1 < math.prod(w.shape[:-2]) <= limit:
        return function(w, *others)
    if math.prod(w.shape[:-2]) == 1:
        single = function(*(array.reshape(array.shape[w.ndim - 2 :]) for array in (w, *others)))
        return jax.tree.map(lambda leaf: leaf.reshape(w.shape[:-2] + leaf.shape), single)
    return lax.platform_dependent(w, *others, cpu=lambda *arrays: _in_groups(function, arrays, limit), default=function)


def _in_groups(function: Callable[..., Any], arrays: tuple[jax.Array, ...], limit: int) -> Any:
    batch = arrays[0].shape[:-2]
    flat = [array.reshape(-1, *array.shape[len(batch) :]) for array in arrays]
    if limit == 1:
        results = lax.map(lambda items: function(*items), flat)
    else:
        results = fold(lambda group, _: Folded(function(*group)), flat, limit, traced=True).rows
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)
