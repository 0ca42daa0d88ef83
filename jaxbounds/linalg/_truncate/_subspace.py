"""A few leading singular vectors, by Chebyshev-filtered subspace iteration (Zhou and Saad, 2006).

The loop calls no LAPACK routine: on a CPU its threads keep spinning afterwards, and halve the speed of the products.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds.linalg._decompose import gram_eigenpairs
from jaxbounds.linalg._matrices import rescale
from jaxbounds.linalg._products import gram, matmul, unit
from jaxbounds.linalg._truncate._basis import MOST_LOSS

_MOST_STAGES = 6
_MOST_ROUNDS = 12
_MOST_DEGREE = 14
# How far one filter may favour the first vector over the last wanted one, before rounding swamps the latter.
_LOG_MOST_GROWTH = math.log(1e5)

State = tuple[jax.Array, jax.Array, jax.Array]


def _orthonormal_rows(block: jax.Array) -> jax.Array:
    """Gram-Schmidt, twice for each row. A row that depends on the earlier ones becomes noise, or stays zero."""

    def add_row(index: jax.Array, done: jax.Array) -> jax.Array:
        row = block[index]
        for _ in range(2):
            row = unit(row - matmul(matmul(done, row), done))
        return lax.dynamic_update_index_in_dim(done, row, index, 0)

    return lax.fori_loop(0, len(block), add_row, jnp.zeros_like(block))


def leading_terms(w: jax.Array, count: int) -> State:
    """The first terms σ·u·vᵀ of one wide, scaled matrix, as columns u and rows σ·vᵀ, and how many were found.

    The Gram matrix resolves only the terms near the largest. So each stage takes those, and the next works on the rest.
    """
    places = jnp.arange(count, dtype=jnp.int32)

    def stage(state: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        (left, right, found), number = state
        rest = w - matmul(left, right)
        vectors, resolved = _leading_vectors(rescale(rest).entries, count)
        is_new = (places >= found) & (places < found + resolved)
        vectors = jnp.where(is_new[None], jnp.roll(vectors, found, 1), 0)
        terms = left + vectors, right + matmul(vectors.T, rest), found + resolved
        return terms, jnp.where(resolved > 0, number + 1, _MOST_STAGES)

    nothing = jnp.zeros((len(w), count), w.dtype), jnp.zeros((count, w.shape[1]), w.dtype), jnp.int32(0)
    left, right, found = lax.while_loop(
        lambda state: (state[0][2] < count) & (state[1] < _MOST_STAGES), stage, (nothing, jnp.int32(0))
    )[0]
    return left, right, jnp.minimum(found, count)


def _leading_vectors(w: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The first left singular vectors, and how many the Gram matrix resolves: 0 if those have not converged."""
    matrix = gram(w)
    start = np.random.default_rng(0).standard_normal((count + max(count, 16), len(w))).astype(w.dtype)
    tolerance = 16 * jnp.finfo(w.dtype).eps

    def orthonormalised(block: jax.Array, rounds: jax.Array) -> State:
        basis = _orthonormal_rows(block / jnp.maximum(jnp.abs(block).max(), 1))
        return basis, matmul(basis, matrix), rounds

    def is_open(state: State) -> jax.Array:
        basis, moved, rounds = state
        inside = matmul(moved[:count], basis.T)
        outside = jnp.linalg.norm(moved[:count] - matmul(inside, basis), axis=1)
        outside = jnp.where(jnp.diagonal(inside) * 2 * MOST_LOSS**2 >= inside.max(), outside, 0)
        return (outside.max() > tolerance * inside.max()) & (rounds < _MOST_ROUNDS)

    def improve(state: State) -> State:
        basis, moved, rounds = state
        squares = jnp.sort(jnp.sum(basis * moved, 1), descending=True)
        # The polynomial stays within ±1 on [0, edge], and grows as fast as any can beyond it.
        edge = jnp.maximum(squares[-1], squares[0] / 4096)
        growth = jnp.arccosh(jnp.maximum(2 * squares / edge - 1, 1))
        degree = jnp.clip(_LOG_MOST_GROWTH / (growth[0] - growth[count - 1] + 1e-3), 1, _MOST_DEGREE)
        degree = jnp.minimum(degree, 40 / (growth[0] + 1e-3)).astype(jnp.int32)
        # The first estimates come from random vectors, and understate the growth.
        degree = jnp.where(rounds == 0, jnp.minimum(degree, 4), degree)

        def step(_: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return pair[1], matmul(pair[1], matrix) * (4 / edge) - 2 * pair[1] - pair[0]

        return orthonormalised(lax.fori_loop(1, degree, step, (basis, moved * (2 / edge) - basis))[1], rounds + 1)

    basis, moved, _ = lax.while_loop(
        is_open, improve, orthonormalised(matmul(jnp.asarray(start), matrix), jnp.int32(0))
    )
    small = matmul(moved, basis.T)
    squares, turn = gram_eigenpairs((small + small.T) / 2)
    squares, turn = squares[:count], turn[:, :count]
    vectors = matmul(basis.T, turn)
    residuals = jnp.linalg.norm(matmul(moved.T, turn) - vectors * squares[None], axis=0)
    skews = jnp.abs(jnp.triu(matmul(vectors.T, vectors)) - jnp.eye(count, dtype=w.dtype)).max(0)
    accurate = (residuals <= 3 * tolerance * squares[0]) & (skews <= 3 * tolerance)
    resolved = squares * MOST_LOSS**2 >= squares[0]
    return vectors, jnp.where((accurate | ~resolved).all(), resolved.sum(dtype=jnp.int32), 0)
