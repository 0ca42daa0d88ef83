"""The best approximation of a matrix by one of low rank."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import filtered_jit
from jaxbounds.linalg._matrices import as_matrices, over_batch, rescale
from jaxbounds.linalg._products import matmul
from jaxbounds.linalg._truncate._basis import Cut, any_in_batch, checked_cut, given_option, leading_basis
from jaxbounds.linalg._truncate._subspace import leading_terms

# Iterating beats a full decomposition for ranks up to this share of a side at least this long.
_ITERATED_SHARE = 16
_ITERATED_SIDE = 384


class Split(NamedTuple):
    """A matrix as head + tail, where head = left @ right has low rank.

    Attributes:
        head: The truncated matrix.
        tail: What was cut off.
        left: `[..., rows, k]`. For a rank given as a plain integer, k is that rank, or the shorter side if that is
            less. Otherwise k is the shorter side, and the columns past the rank are zero.
        right: `[..., k, columns]`. One of the two factors holds orthonormal singular vectors, and the other the scale.
        rank: The number of singular values kept; −1 where the other fields are NaN.
    """

    head: jax.Array
    tail: jax.Array
    left: jax.Array
    right: jax.Array
    rank: jax.Array


def truncate(
    w: ArrayLike, rank: ArrayLike | None = None, *, energy: ArrayLike | None = None, threshold: ArrayLike | None = None
) -> jax.Array:
    """Keeps the leading terms of W = Σ σᵢ·uᵢ·vᵢᵀ, which is the nearest matrix of that rank.

    Give one of `rank`, `energy` and `threshold`: one number, or one for each matrix. Each may be traced, and `vmap`
    over it decomposes W once. The result is about as accurate as an SVD's, and is usually found faster. The
    first derivative is exact unless the values on both sides of the cut are equal, and finite even then.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.
        rank: Keep this many terms.
        energy: Keep the fewest terms that hold this share of Σ σᵢ².
        threshold: Keep the terms whose σᵢ is above this.

    Returns:
        Matrices of the same shape: float64 for float64 input, otherwise float32. A matrix that holds NaN or infinity
        gives NaN, and so does a traced option that is out of range.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(linalg.truncate(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2).diagonal())
        [0. 3. 2.]

    References:
        Eckart and Young, The approximation of one matrix by another of lower rank, 1936.
    """
    return _head(*_checked(w, rank, energy, threshold))


def split(
    w: ArrayLike, rank: ArrayLike | None = None, *, energy: ArrayLike | None = None, threshold: ArrayLike | None = None
) -> Split:
    """Like `truncate`, but returns a `Split`: the head, the tail, the head's two factors and the rank.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> parts = linalg.split(jnp.diag(jnp.array([1.0, 3.0, 2.0])), energy=0.9)
        >>> print(parts.rank, parts.tail.diagonal())
        2 [1. 0. 0.]
    """
    return _split(*_checked(w, rank, energy, threshold))


def _checked(w: ArrayLike, *options: Any) -> tuple[jax.Array, Cut]:
    w, cut = as_matrices(w), checked_cut(*given_option(*options))
    if np.shape(cut.amount) not in ((), w.shape[:-2]):
        raise ValueError(
            f"{cut.kind} has shape {np.shape(cut.amount)}, but must be one number or one for each matrix, "
            f"{w.shape[:-2]}. For several cuts of one matrix use jax.vmap."
        )
    return w, cut


def split_at(w: jax.Array, cut: Cut) -> Split:
    if w.size == 0:
        return Split(w, w, w[..., :0], w[..., :0, :], jnp.zeros(w.shape[:-2], jnp.int32))
    wide = w.shape[-2] <= w.shape[-1]
    basis, rank = leading_basis(w if wide else w.mT, cut)
    left, right = (basis, matmul(basis.mT, w)) if wide else (matmul(w, basis), basis.mT)
    return assemble(w, left, right, rank)


def assemble(w: jax.Array, left: jax.Array, right: jax.Array, rank: jax.Array) -> Split:
    """The split with these factors. At full rank the head is `w` itself, with no rounding."""
    each = rank[..., None, None]
    head = jnp.where(each == min(w.shape[-2:]), w, jnp.where(each < 0, jnp.nan, matmul(left, right)))
    return Split(head, w - head, left, right, rank)


_split = filtered_jit(split_at)


@filtered_jit
def _head(w: jax.Array, cut: Cut) -> jax.Array:
    side = min(w.shape[-2:])
    count = cut.amount if isinstance(cut.amount, int) else side // _ITERATED_SHARE
    if cut.kind != "rank" or side < _ITERATED_SIDE or not 0 < count <= side // _ITERATED_SHARE:
        return split_at(w, cut).head
    return _iterated_head(w, jnp.broadcast_to(jnp.asarray(cut.amount, jnp.int32), w.shape[:-2]), count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _iterated_head(w: jax.Array, rank: jax.Array, count: int) -> jax.Array:
    """The head from `count` iterated vectors if they are enough and accurate, and otherwise by `split_at`."""
    wide = w.shape[-2] <= w.shape[-1]
    entries, scale = rescale(w if wide else w.mT)
    iterate = over_batch(jnp.vectorize(lambda one: leading_terms(one, count), signature="(m,d)->(m,k),(k,d),()"))
    sizes = (*entries.shape[:-1], count), (*rank.shape, count, entries.shape[-1])
    left, right, found = lax.cond(
        any_in_batch((rank < 0) | (rank > count) | jnp.isnan(scale)),
        lambda: (*(jnp.zeros(size, w.dtype) for size in sizes), jnp.full(rank.shape, -1, jnp.int32)),
        lambda: iterate(entries),
    )
    kept = lax.broadcasted_iota(jnp.int32, (*rank.shape, 1, count), rank.ndim + 1) < rank[..., None, None]

    def joined() -> jax.Array:
        basis = jnp.where(kept, left, 0)
        return scale[..., None, None] * (matmul(basis, right) if wide else matmul(right.mT, basis.mT))

    return lax.cond(any_in_batch((found < 0) | (found < rank)), lambda: split_at(w, Cut("rank", rank)).head, joined)


@_iterated_head.defjvp
def _iterated_head_jvp(count: int, primals: Any, tangents: Any) -> Any:
    # The derivative needs the dropped vectors too.
    return jax.jvp(lambda w: split_at(w, Cut("rank", primals[1])).head, primals[:1], tangents[:1])
