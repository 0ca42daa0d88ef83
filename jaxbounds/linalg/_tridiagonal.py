"""The symmetric tridiagonal matrices that Lanczos builds, without LAPACK.

A CPU runs scalar recurrences as long as the matrix. An accelerator would wait for its host at each of their steps, and
takes a fixed number of steps on whole arrays.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds.linalg._powers import top_by_squaring


class Tridiagonal(NamedTuple):
    """The first `size` rows of two buffers of shape `[capacity, *batch]`; `coupling[j]` joins rows j and j + 1."""

    diagonal: jax.Array
    coupling: jax.Array
    size: jax.Array


# Operators of many shapes give the same buffers, so `jit` saves tracing these again for each.
@functools.partial(jax.jit, inline=True)
def largest_eigenvalue(matrix: Tridiagonal) -> jax.Array:
    """The top eigenvalue of a tridiagonal matrix, to rounding. Unused entries of the diagonal must not exceed it."""
    return lax.platform_dependent(matrix, cpu=_by_bisection, default=_by_squaring)


def _by_squaring(matrix: Tridiagonal) -> jax.Array:
    diagonal, coupling = (jnp.moveaxis(buffer, 0, -1)[..., None] for buffer in matrix[:2])
    shape = *diagonal.shape[:-1], len(matrix.diagonal)
    row, column = (lax.broadcasted_iota(jnp.int32, shape, len(shape) - back) for back in (2, 1))
    used = (row < matrix.size) & (column < matrix.size)
    # Below every eigenvalue, so that what is squared has none that is negative.
    floor = jnp.where(used, diagonal, jnp.inf).min((-2, -1), keepdims=True) - 2 * coupling.max(-2, keepdims=True)
    upper = jnp.where(column == row + 1, coupling, 0)
    dense = jnp.where(used, jnp.where(row == column, diagonal - floor, upper + upper.mT), 0)
    return top_by_squaring(dense, 8 * float(jnp.finfo(dense.dtype).eps))[0] + floor[..., 0, 0]


def _by_bisection(matrix: Tridiagonal) -> jax.Array:
    dtype = matrix.diagonal.dtype
    # Each pass tries several shifts to fill the vector lanes, unless the batch fills them already.
    bits = 1 if matrix.diagonal[0].size >= 32 else 3
    sections = 2**bits
    fractions = jnp.arange(1, sections + (bits > 1), dtype=dtype) / sections
    fractions = fractions.reshape(-1, *[1] * (matrix.diagonal.ndim - 1))

    def narrow(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, width = bracket
        shifts = low[None] + width[None] * fractions
        below = ~_exceeds_spectrum(matrix, shifts)
        return jnp.max(jnp.where(below, shifts, low[None]), axis=0), width / sections

    bracket = jnp.max(matrix.diagonal, axis=0), 2 * jnp.max(matrix.coupling, axis=0)
    rounds = math.ceil((jnp.finfo(dtype).nmant + 1) / bits)
    return lax.fori_loop(0, rounds, narrow, bracket)[0]


def _exceeds_spectrum(matrix: Tridiagonal, shifts: jax.Array) -> jax.Array:
    """Whether shift·I − T is positive definite, which it is when all its pivots are positive."""

    diagonal, coupling = matrix.diagonal[:, None], matrix.coupling[:, None]

    # A pivot that reaches zero stays there, or turns to NaN.
    def eliminate(j: jax.Array, pivot: jax.Array) -> jax.Array:
        return jnp.maximum(shifts - _row(diagonal, j) - _row(coupling, j - 1) ** 2 / pivot, 0)

    return lax.fori_loop(1, matrix.size, eliminate, jnp.maximum(shifts - diagonal[0], 0)) > 0


@functools.partial(jax.jit, inline=True)
def hidden_weight(matrix: Tridiagonal, shift: jax.Array) -> jax.Array:
    """The most squared length that the start vector can have in eigenvectors with eigenvalues above `shift`.

    This is the Christoffel function 1 / Σ pⱼ(shift)² of the Lanczos polynomials; `shift` must not be below T's top
    eigenvalue, and has the shape `[shifts, *batch]`.
    """
    total = lax.platform_dependent(matrix, shift, cpu=_squares_in_turn, default=_squares_by_doubling)
    # The sum overflows, or divides by zero, once the Krylov space is exhausted: then nothing is hidden.
    return jnp.where(jnp.isfinite(total), 1 / total, 0)


def _squares_by_doubling(matrix: Tridiagonal, shift: jax.Array) -> jax.Array:
    """A step of the recurrence is a 2 × 2 matrix, and all the products of the first j take log₂ passes."""
    diagonal, coupling = matrix.diagonal[:, None], matrix.coupling[:, None]
    slope = (shift[None] - diagonal) / coupling
    place = lax.broadcasted_iota(jnp.int32, slope.shape, 0)
    steps = jnp.stack(jnp.broadcast_arrays(jnp.zeros_like(slope), coupling, -1 / coupling, slope))
    steps = steps.reshape(2, 2, *slope.shape)

    def double(products: jax.Array, reach: jax.Array) -> tuple[jax.Array, None]:
        longer = (products[:, :, None] * jnp.roll(products, reach, 2)[None]).sum(1)
        return jnp.where(place[None, None] >= reach, longer, products), None

    values = lax.scan(double, steps, 1 << jnp.arange((len(diagonal) - 1).bit_length(), dtype=jnp.int32))[0][1, 1]
    return 1 + jnp.where(place < matrix.size, values**2, 0).sum(0)


def _squares_in_turn(matrix: Tridiagonal, shift: jax.Array) -> jax.Array:
    def extend(j: jax.Array, state: jax.Array) -> jax.Array:
        behind, value, total = state
        coupling = _row(matrix.coupling, j)[None]
        following = ((shift - _row(matrix.diagonal, j)[None]) * value - behind) / coupling
        return jnp.stack([coupling * value, following, total + following**2])

    one = jnp.ones_like(shift)
    return lax.fori_loop(0, matrix.size, extend, jnp.stack([0 * one, one, one]))[2]


def host_hidden_weight(diagonals: list[float], couplings: list[float], shift: float) -> float:
    """`hidden_weight` of Python floats."""
    behind, value, total = 0.0, 1.0, 1.0
    for diagonal, coupling in zip(diagonals, couplings, strict=True):
        behind, value = coupling * value, ((shift - diagonal) * value - behind) / coupling if coupling else math.inf
        total += value * value
    return 1 / total if math.isfinite(total) else 0


def _row(buffer: jax.Array, index: jax.Array) -> jax.Array:
    """`buffer[index]`, without the arithmetic for negative indices."""
    return lax.dynamic_index_in_dim(buffer, index, keepdims=False, allow_negative_indices=False)
