"""Products of batches of matrices, at full precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import any_in_jax

_HALVED_ENTRIES = 2**18
# Rounding error grows with the length of a sum, so longer ones are added up in pieces.
LONGEST_SUM = 4096


def matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST) if any_in_jax([a, b]) else a @ b


def einsum(subscripts: str, a: Any, b: Any) -> Any:
    if any_in_jax([a, b]):
        return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)
    return np.einsum(subscripts, a, b, optimize=True)


def gram(w: jax.Array) -> jax.Array:
    """The smaller of W·Wᵀ and Wᵀ·W."""
    wide = w.shape[-2] <= w.shape[-1]
    subscripts, axis = ("...ik,...jk->...ij", w.ndim - 1) if wide else ("...ki,...kj->...ij", w.ndim - 2)
    if w.shape[axis] <= LONGEST_SUM:
        return einsum(subscripts, w, w)
    # Each piece takes a part of every device's share of the long axis, so that none is moved.
    devices = math.gcd(max(1, jax.typeof(w).sharding.mesh.size), w.shape[axis], LONGEST_SUM)
    pieces, run = (w.shape[axis] - 1) // LONGEST_SUM, LONGEST_SUM // devices
    w = w.reshape(*w.shape[:axis], devices, -1, *w.shape[axis + 1 :])

    def product(piece: jax.Array) -> jax.Array:
        piece = piece.reshape(*piece.shape[:axis], -1, *piece.shape[axis + 2 :])
        return einsum(subscripts, piece, piece)

    def add_piece(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + product(lax.dynamic_slice_in_dim(w, index * run, run, axis + 1))

    return lax.fori_loop(0, pieces, add_piece, product(lax.slice_in_dim(w, pieces * run, None, axis=axis + 1)))


def gram_roundings(length: int) -> int:
    """The most roundings that `gram` applies to one term of a sum of this length."""
    return min(length, LONGEST_SUM) + (length - 1) // LONGEST_SUM


def unit(vector: jax.Array) -> jax.Array:
    """Scales the last axis to length 1, and leaves zero as it is."""
    length = jnp.sqrt(jnp.sum(vector * vector, -1, keepdims=True))
    return vector * jnp.where(length == 0, 0, 1 / length)


def apply(w: jax.Array, x: jax.Array) -> jax.Array:
    """W·x for each matrix."""
    product = functools.partial(einsum, "...ij,...j->...i")
    return _or_halved(product, lambda halves: product(halves, jnp.stack([x, x], axis=-2)).reshape(w.shape[:-1]), w, x)


def apply_transposed(w: jax.Array, x: jax.Array) -> jax.Array:
    """Wᵀ·x for each matrix."""

    def product(w: jax.Array, x: jax.Array) -> jax.Array:
        return einsum("...i,...ij->...j", x, w)

    return _or_halved(product, lambda halves: product(halves, x.reshape(*x.shape[:-1], 2, -1)).sum(-2), w, x)


def _or_halved(product: Callable[..., Any], of_halves: Callable[..., Any], w: jax.Array, x: jax.Array) -> jax.Array:
    """XLA's CPU backend gives a lone matrix-vector product one thread, but shares out a batch of two halves."""
    is_lone = w.size == w.shape[-2] * w.shape[-1] >= _HALVED_ENTRIES and w.shape[-2] % 2 == 0
    if not is_lone or jax.typeof(w).sharding.mesh.size > 1:
        return product(w, x)
    return lax.platform_dependent(
        cpu=lambda: of_halves(w.reshape(*w.shape[:-2], 2, -1, w.shape[-1])), default=lambda: product(w, x)
    )
