"""Orders a matrix's directions by their effect on the loss. docs/truncation.md has the method."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds._base import filtered_jit, log_norm
from jaxbounds.edits._moments import Moments
from jaxbounds.linalg import Cut, leading_basis, matmul

# Shares of each diagonal entry, and of the typical one, that are added to it. Gradients are the noisier estimate.
_INPUT_DAMPING, _GRADIENT_DAMPING = 1e-3, 0.1
# So that rounding cannot keep a matrix from having a Cholesky factor.
_LEAST_DAMPING = 1e-4


def _diagonal(moments: jax.Array) -> jax.Array:
    return moments if moments.ndim == 2 else jnp.diagonal(moments, axis1=-2, axis2=-1)


def _merged(uses: Sequence[Moments]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One product of moments in place of a sum of them: each use counts by the size of its other factor."""
    inputs, gradients, squares, totals = [], [], [], []
    for use in uses:
        size = _diagonal(use.inputs).sum()
        weight = size / jnp.maximum(use.rows, 1)
        totals.append(weight * use.squares.sum())
        inputs.append(use.inputs / jnp.where(size > 0, size, 1))
        gradients.append(use.gradients * weight)
        squares.append(use.squares * weight)
    total = jnp.stack(totals).sum()
    shares = jnp.where(total > 0, jnp.stack(totals) / jnp.where(total > 0, total, 1), 1 / len(uses))
    return sum(map(jnp.multiply, inputs, shares)), sum(gradients), sum(squares)  # type: ignore[return-value]


def _damping(diagonal: jax.Array, share: float) -> jax.Array:
    typical = jnp.median(diagonal, -1, keepdims=True)
    typical = jnp.where(typical > 0, typical, diagonal.mean(-1, keepdims=True))
    return share * (diagonal + jnp.maximum(typical, 1e-30))


def _root(moments: jax.Array, added: jax.Array) -> jax.Array:
    """The Cholesky factor, found at a unit diagonal, so that one huge channel costs the others no accuracy."""
    diagonal = jnp.maximum(_diagonal(moments) + added, 1e-36)
    scales, identity = jnp.sqrt(diagonal)[..., None], jnp.eye(moments.shape[-1], dtype=bool)[None]
    unit = jnp.where(identity, 1, moments / scales / scales.mT * (1 - _LEAST_DAMPING))
    return scales * lax.map(jnp.linalg.cholesky, unit)


def _undone(root: jax.Array, basis: jax.Array) -> jax.Array:
    """root⁻ᵀ·basis."""
    return lax.map(
        lambda pair: lax.linalg.triangular_solve(*pair, left_side=True, lower=True, transpose_a=True), (root, basis)
    )


@filtered_jit
def factors_by_loss(matrix: jax.Array, uses: Sequence[Moments], cut: Cut) -> tuple[jax.Array, ...]:
    """The left and right factor, the rank, and ln of each term's root of the loss that it spares."""
    (inputs, gradients, squares), w = _merged(uses), matrix.reshape(-1, *matrix.shape[-2:])
    damping, is_table = _damping(squares, _GRADIENT_DAMPING), inputs.ndim == 2
    if is_table:
        # Most rows of a table were never looked up, and are not for that reason unimportant.
        whitened = jnp.sqrt(inputs + _damping(inputs, _GRADIENT_DAMPING))[..., None] * w
    else:
        before = _root(inputs, _damping(_diagonal(inputs), _INPUT_DAMPING))
        whitened = matmul(before.mT, w)
    if is_table or w.shape[-2] >= w.shape[-1]:
        after = _root(gradients, damping)
        weighted = matmul(whitened, after).mT
        # A table with fewer rows than outputs gives a tall matrix here.
        weighted = jnp.pad(weighted, ((0, 0), (0, 0), (0, max(0, w.shape[-1] - w.shape[-2]))))
        basis, rank = leading_basis(weighted, cut, steep=True)
        left, right = matmul(w, matmul(after, basis)), _undone(after, basis).mT
    else:
        fixed = lax.stop_gradient(w)
        weighted = matmul(before.mT, _root(gradients + matmul(fixed * damping[:, None], fixed.mT), 0 * damping[:, :1]))
        basis, rank = leading_basis(weighted, cut, steep=True)
        left, right = _undone(before, basis), matmul(basis.mT, whitened)
    side, sizes = min(w.shape[-2:]), log_norm(matmul(basis.mT, weighted), -1)
    found = left[..., :side], right[:, :side], jnp.minimum(rank, side), sizes[:, :side]
    return found if matrix.ndim == 3 else tuple(part[0] for part in found)
