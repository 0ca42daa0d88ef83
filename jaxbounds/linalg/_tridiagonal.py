"""The symmetric tridiagonal matrices that Lanczos builds, handled by scalar recurrences rather than LAPACK."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Tridiagonal(NamedTuple):
    """The first `size` rows of two buffers of shape `[capacity, *batch]`; `coupling[j]` joins rows j and j + 1."""

    diagonal: jax.Array
    coupling: jax.Array
    size: jax.Array


# Operators of many shapes give the same buffers, so `jit` saves tracing these again for each.
@functools.partial(jax.jit, inline=True)
def largest_eigenvalue(matrix: Tridiagonal) -> jax.Array:
    """The top eigenvalue of a tridiagonal matrix, to rounding. Unused entries of the diagonal must not exceed it."""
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

    def extend(j: jax.Array, state: jax.Array) -> jax.Array:
        behind, value, total = state
        coupling = _row(matrix.coupling, j)[None]
        following = ((shift - _row(matrix.diagonal, j)[None]) * value - behind) / coupling
        return jnp.stack([coupling * value, following, total + following**2])

    one = jnp.ones_like(shift)
    total = lax.fori_loop(0, matrix.size, extend, jnp.stack([0 * one, one, one]))[2]
    # The sum overflows, or divides by zero, once the Krylov space is exhausted: then nothing is hidden.
    return jnp.where(jnp.isfinite(total), 1 / total, 0)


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
