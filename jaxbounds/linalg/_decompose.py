"""Whole decompositions. A TPU gets Jacobi's method, since JAX's own can take minutes to compile there."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds.linalg._matrices import rescale
from jaxbounds.linalg._products import matmul, unit

_MOST_SWEEPS = 40


def svd_values(w: jax.Array) -> jax.Array:
    """The descending singular values of well-scaled matrices."""
    wide = w if w.shape[-2] <= w.shape[-1] else w.mT
    return lax.platform_dependent(
        tpu=lambda: _jacobi(wide, vectors=False)[1], default=lambda: jnp.linalg.svd(w, compute_uv=False)
    )


def svd_of_tall(w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """U, σ and Vᵀ of well-scaled tall matrices. On a TPU, a column of U is accurate only where σ is above rounding."""

    def by_jacobi() -> tuple[jax.Array, jax.Array, jax.Array]:
        right, values = _jacobi(w.mT, vectors=True)
        return unit(matmul(right, w.mT)).mT, values, right

    return lax.platform_dependent(tpu=by_jacobi, default=lambda: tuple(jnp.linalg.svd(w, full_matrices=False)))


def gram_eigenpairs(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The descending eigenvalues of positive semidefinite matrices, and their vectors as columns.

    A matrix that is not finite gives NaN at once.
    """
    entries, scale = rescale(matrix)

    def by_jacobi() -> tuple[jax.Array, jax.Array]:
        vectors, values = _jacobi(entries, vectors=True)
        return values, vectors.mT

    def by_eigh() -> tuple[jax.Array, jax.Array]:
        values, vectors = jnp.linalg.eigh(entries, symmetrize_input=False)
        return jnp.maximum(values[..., ::-1], 0), vectors[..., ::-1]

    values, vectors = lax.platform_dependent(tpu=by_jacobi, default=by_eigh)
    return values * scale[..., None], jnp.where(jnp.isnan(scale)[..., None, None], jnp.nan, vectors)


def _jacobi(w: jax.Array, *, vectors: bool) -> tuple[jax.Array, jax.Array]:
    """The left singular vectors of wide matrices as rows, if wanted, and the descending singular values.

    Pairs of rows are rotated until all are orthogonal (Hestenes 1958). Each round takes every row in one pair.
    """
    *batch, count, length = w.shape
    if length > 2 * count:
        w, length = jnp.linalg.qr(w.mT, mode="r").mT, count
    turns = jnp.broadcast_to(jnp.eye(count, count * vectors, dtype=w.dtype), (*batch, count, count * vectors))
    rows = jnp.pad(jnp.concatenate([w, turns], -1), [(0, 0)] * len(batch) + [(0, count % 2), (0, 0)])
    eps = float(jnp.finfo(w.dtype).eps)
    # Rows this short are rounding noise, and never settle.
    noise = eps**2 * jnp.square(w).sum(-1).max(-1, keepdims=True) / count
    Round = tuple[jax.Array, jax.Array, jax.Array]

    def rotate(_: int, state: Round) -> Round:
        upper, lower, moved = state
        ours, theirs = upper[..., :length], lower[..., :length]
        first, second, both = (jnp.sum(a * b, -1) for a, b in ((ours, ours), (theirs, theirs), (ours, theirs)))
        is_skew = (abs(both) > 4 * eps * jnp.sqrt(first) * jnp.sqrt(second)) & (jnp.minimum(first, second) > noise)
        gap = (second - first) / 2
        tangent = jnp.where(is_skew, both / jnp.where(gap < 0, -1, 1).astype(w.dtype), 0)
        tangent /= jnp.where(is_skew, abs(gap) + jnp.hypot(gap, both), 1)
        secant = jnp.sqrt(1 + tangent**2)
        # As a change to each row, so that the error of a small rotation is as small.
        sine, shrink = (tangent / secant)[..., None], (tangent**2 / (secant * (1 + secant)))[..., None]
        upper, lower = upper - (shrink * upper + sine * lower), lower + (sine * upper - shrink * lower)
        return *_next_pairs(upper, lower), moved | is_skew.any()

    def sweep(state: tuple[Round, jax.Array]) -> tuple[Round, jax.Array]:
        (upper, lower, _), number = state
        return lax.fori_loop(0, rows.shape[-2] - 1, rotate, (upper, lower, jnp.bool(False))), number + 1

    upper, lower = jnp.split(rows, 2, -2)
    start = (upper, lower, jnp.bool(True)), jnp.int32(0)
    (upper, lower, _), _ = lax.while_loop(lambda state: state[0][2] & (state[1] < _MOST_SWEEPS), sweep, start)
    # A whole sweep brings each row back to its place.
    rows = jnp.concatenate([upper, lower], -2)[..., :count, :]
    values = jnp.sqrt(jnp.square(rows[..., :length]).sum(-1))
    order = jnp.argsort(values, -1, descending=True)
    return jnp.take_along_axis(rows[..., length:], order[..., None], -2), jnp.take_along_axis(values, order, -1)


def _next_pairs(upper: jax.Array, lower: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As in a round-robin tournament: the first row stays, and the others move round by one place."""
    if upper.shape[-2] == 1:
        return upper, lower
    moved_up = jnp.concatenate([upper[..., :1, :], lower[..., :1, :], upper[..., 1:-1, :]], -2)
    return moved_up, jnp.concatenate([lower[..., 1:, :], upper[..., -1:, :]], -2)
