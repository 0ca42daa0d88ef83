"""Products of batches of matrices, at full precision."""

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


def finite_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`eigh`, with NaN at once for a matrix that is not finite, on which a TPU's would never end."""
    is_finite = jnp.isfinite(matrix).all((-2, -1), keepdims=True)
    largest = jnp.where(is_finite, abs(matrix).max((-2, -1), keepdims=True), 0)
    scale = jnp.where(largest > 0, largest, 1)
    values, vectors = jnp.linalg.eigh(jnp.where(is_finite, matrix / scale, 0))
    return jnp.where(is_finite[..., 0], values * scale[..., 0], jnp.nan), jnp.where(is_finite, vectors, jnp.nan)


def gram(w: jax.Array) -> jax.Array:
    """The smaller of W·Wᵀ and Wᵀ·W."""
    wide = w.shape[-2] <= w.shape[-1]
    subscripts, axis = ("...ik,...jk->...ij", w.ndim - 1) if wide else ("...ki,...kj->...ij", w.ndim - 2)
    pieces = (w.shape[axis] - 1) // LONGEST_SUM

    def product(piece: jax.Array) -> jax.Array:
        return einsum(subscripts, piece, piece)

    def add_piece(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + product(lax.dynamic_slice_in_dim(w, index * LONGEST_SUM, LONGEST_SUM, axis))

    last = product(lax.slice_in_dim(w, pieces * LONGEST_SUM, None, axis=axis))
    return lax.fori_loop(0, pieces, add_piece, last) if pieces else last


def gram_roundings(length: int) -> int:
    """The most roundings that `gram` applies to one term of a sum of this length."""
    return min(length, LONGEST_SUM) + (length - 1) // LONGEST_SUM


def apply(w: jax.Array, x: jax.Array) -> jax.Array:
    """W·x for each matrix."""
    if _is_halved(w):
        return apply(_halves(w), jnp.stack([x, x], axis=-2)).reshape(w.shape[:-1])
    return einsum("...ij,...j->...i", w, x)


def apply_transposed(w: jax.Array, x: jax.Array) -> jax.Array:
    """Wᵀ·x for each matrix."""
    if _is_halved(w):
        return jnp.sum(apply_transposed(_halves(w), x.reshape(*x.shape[:-1], 2, -1)), axis=-2)
    return einsum("...i,...ij->...j", x, w)


def _is_halved(w: jax.Array) -> bool:
    """XLA's CPU backend gives a lone matrix-vector product one thread, but shares out a batch of two halves."""
    return w.size == w.shape[-2] * w.shape[-1] >= _HALVED_ENTRIES and w.shape[-2] % 2 == 0


def _halves(w: jax.Array) -> jax.Array:
    return w.reshape(*w.shape[:-2], 2, -1, w.shape[-1])
