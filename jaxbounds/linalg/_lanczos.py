"""The top eigenpair of a positive semidefinite operator, by Lanczos in a few vectors of memory.

No basis is stored. Lost orthogonality only repeats eigenvalues that have already converged, so the top value needs
none, and its vector comes from a second pass that the compiler drops when nobody asks for it.

The iteration stops when the Lanczos polynomials show that an eigenvalue beyond the tolerance would have to be nearly
orthogonal to the start vector, or after 512 steps. For the worst spectrum, that misleads about one start in a hundred.
Of 20,000 starts in dimension 128, none missed the norm by 1e-4 on Gaussian or on low-rank spectra; 55 missed a top
singular value placed 1.5e-4 above the second.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxbounds.linalg._powers import tolerance_for
from jaxbounds.linalg._products import unit
from jaxbounds.linalg._tridiagonal import Tridiagonal, hidden_weight, host_hidden_weight, largest_eigenvalue

Matvec = Callable[[jax.Array], jax.Array]

_STEPS_PER_CHECK = 8
# There each check makes the device wait for its host.
_STEPS_PER_CHECK_ON_ACCELERATORS = 32
_SIZE_TO_CHECK_EVERY_STEP = 2**14
_MAX_STEPS = 512
# The chance, over start vectors and for the worst spectrum, of stopping outside the tolerance.
_RISK = 0.01
# How little may lie beyond the tolerance, next to the weight of the value found. It keeps a value that the start
# vector barely touches from being accepted while it is still rising.
_SETTLED = 0.01


class Recurrence(NamedTuple):
    previous: jax.Array
    current: jax.Array
    coupling: jax.Array


def top_eigenpair(
    matvec: Matvec, size: int, dtype: DTypeLike, *, tolerance: float | None = None, seed: jax.Array | int = 0
) -> tuple[jax.Array, jax.Array]:
    """Estimates the largest eigenvalue from below, with its unit eigenvector. Not differentiable.

    Args:
        matvec: A real symmetric positive semidefinite operator on vectors of shape `[size]`, scaled so that the
            square of its norm neither overflows nor underflows.
        size: The operator's dimension.
        dtype: float32 or float64.
        tolerance: The eigenvalue's relative error: by default 2e-4 in float32 and 1e-8 in float64.
        seed: Chooses the start vector. Seeds of shape `batch` solve that many problems in step, and `matvec` then
            acts on `[*batch, size]`.

    Returns:
        The eigenvalue and the eigenvector. An operator that yields NaN gives NaN.
    """
    start = _start_vector(jnp.asarray(seed, jnp.uint32), size, dtype)
    # Both passes then share one trace of it.
    matvec = jax.jit(matvec, inline=True)
    value, rounds = _eigenvalue(matvec, start, tolerance_for(dtype) if tolerance is None else tolerance)
    return value, _eigenvector(matvec, start, value, rounds)


def host_top_eigenvalue(
    matvec: Callable[[np.ndarray], np.ndarray], size: int, weights: np.ndarray, tolerance: float | None = None
) -> float:
    """The value of `top_eigenpair`, by the same rule in NumPy. The operator's `weights` give the type and the seed."""
    reach = 1 + (tolerance or tolerance_for(weights.dtype))
    response = weights @ np.sin(np.arange(1, weights.shape[-1] + 1, dtype=weights.dtype))
    start = np.random.default_rng(zlib.crc32(response.tobytes())).uniform(-1, 1, size).astype(weights.dtype)
    previous, current = np.zeros_like(start), start / np.linalg.norm(start)
    diagonals, couplings, coupling = [], [], 0.0
    for step in range(1, _most_steps(size) + 1):
        residual = matvec(current)
        residual -= coupling * previous
        diagonals.append(float(residual @ current))
        residual -= diagonals[-1] * current
        couplings.append(coupling := math.sqrt(residual @ residual))
        if step % _STEPS_PER_CHECK == 0 or size >= _SIZE_TO_CHECK_EVERY_STEP or coupling == 0:
            value = float(np.linalg.eigvalsh(np.diag(diagonals) + np.diag(couplings[:-1], -1))[-1])
            found, hidden = (host_hidden_weight(diagonals, couplings, shift) for shift in (value, value * reach))
            if hidden <= min(_RISK**2 / size, _SETTLED * found):
                break
        previous, current = current, residual / coupling
    return value


def _round(step: Callable[[Any], Any], state: Any) -> Any:
    """The steps between two checks."""
    step = jax.jit(step, inline=True)
    return lax.platform_dependent(
        cpu=lambda: lax.fori_loop(0, _STEPS_PER_CHECK, lambda _, state: step(state), state),
        default=lambda: lax.fori_loop(0, _STEPS_PER_CHECK_ON_ACCELERATORS, lambda _, state: step(state), state),
    )


def _most_steps(size: int) -> int:
    return min(_MAX_STEPS, 4 * size + -4 * size % _STEPS_PER_CHECK_ON_ACCELERATORS)


def scramble(bits: Any) -> Any:
    """A hash of uint32 values (MurmurHash3's finalizer), far cheaper to compile than `jax.random`."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _start_vector(seed: jax.Array, size: int, dtype: DTypeLike) -> jax.Array:
    counter = lax.broadcasted_iota(jnp.uint32, (*seed.shape, size), seed.ndim)
    bits = scramble(scramble(counter + 1) + seed[..., None])
    return unit(lax.bitcast_convert_type(bits | 1, jnp.int32).astype(dtype))


def _inner(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.sum(left * right, axis=-1)


def _divide(vector: jax.Array, length: jax.Array) -> jax.Array:
    return vector * jnp.where(length == 0, 0, 1 / length)[..., None]


def begin(start: jax.Array) -> Recurrence:
    return Recurrence(jnp.zeros_like(start), start, jnp.zeros_like(start[..., 0]))


def advance(matvec: Matvec, state: Recurrence) -> tuple[Recurrence, jax.Array]:
    """One Lanczos step: the next state, and the tridiagonal matrix's new diagonal entry."""
    residual = matvec(state.current) - state.coupling[..., None] * state.previous
    diagonal = _inner(residual, state.current)
    residual -= diagonal[..., None] * state.current
    coupling = jnp.sqrt(_inner(residual, residual))
    return Recurrence(state.current, _divide(residual, coupling), coupling), diagonal


def in_doubt(matrix: Tridiagonal, value: jax.Array, beyond: jax.Array, size: int) -> jax.Array:
    """Whether an eigenvalue above `beyond` could still hide, unless it is nearly orthogonal to the start vector.

    A small residual would show only that some eigenvalue is near `value`, not that it is the largest.
    """
    found, hidden = hidden_weight(matrix, jnp.stack([value, beyond]))
    return jnp.any(hidden > jnp.minimum(_RISK**2 / size, _SETTLED * found))


def _eigenvalue(matvec: Matvec, start: jax.Array, tolerance: float) -> tuple[jax.Array, jax.Array]:
    *batch, size = start.shape
    capacity = _most_steps(size)
    Progress = tuple[Recurrence, Tridiagonal]
    Search = tuple[Progress, jax.Array, jax.Array, jax.Array]

    def step(progress: Progress) -> Progress:
        state, matrix = progress
        state, diagonal = advance(matvec, state)
        return state, Tridiagonal(
            lax.dynamic_update_index_in_dim(matrix.diagonal, diagonal, matrix.size, 0, allow_negative_indices=False),
            lax.dynamic_update_index_in_dim(
                matrix.coupling, state.coupling, matrix.size, 0, allow_negative_indices=False
            ),
            matrix.size + 1,
        )

    def extend(search: Search) -> Search:
        state, matrix = _round(step, search[0])
        value = largest_eigenvalue(matrix)
        return (state, matrix), value, in_doubt(matrix, value, value * (1 + tolerance), size), search[3] + 1

    def unsettled(search: Search) -> jax.Array:
        (_, matrix), _, doubt, _ = search
        return doubt & (matrix.size < capacity)

    empty = jnp.zeros((capacity, *batch), start.dtype)
    one = jnp.ones(batch, start.dtype)
    progress = begin(start), Tridiagonal(empty, empty, jnp.int32(0))
    (state, _), value, _, rounds = lax.while_loop(unsettled, extend, (progress, one, jnp.array(True), jnp.int32(0)))
    return jnp.where(jnp.isnan(state.coupling), jnp.nan, value), rounds


def _eigenvector(matvec: Matvec, start: jax.Array, value: jax.Array, rounds: jax.Array) -> jax.Array:
    """One inverse iteration: solves (shift·I − A)·x = start in the same Krylov space, as conjugate gradients would."""
    eps = jnp.finfo(start.dtype).eps
    scale = jnp.where(value == 0, 1, value)
    Solve = tuple[Recurrence, jax.Array, jax.Array, jax.Array, jax.Array]

    def step(solve: Solve) -> Solve:
        state, ratio, weight, direction, solution = solve
        following, diagonal = advance(matvec, state)
        pivot = (scale * (1 + 4 * eps) - diagonal - state.coupling * ratio) / scale
        # A pivot at rounding level means that the shift has been reached, so this term is the last.
        reached = pivot < eps
        pivot = jnp.maximum(pivot, eps)
        direction = state.current + ratio[..., None] * direction
        solution += (weight / pivot)[..., None] * direction
        ratio = jnp.where(reached, 0, following.coupling / scale / pivot)
        return following, ratio, weight * ratio, direction, solution

    zero = jnp.zeros_like(start)
    solve = begin(start), jnp.zeros_like(value), jnp.ones_like(value), zero, zero
    return unit(lax.fori_loop(0, rounds, lambda _, solve: _round(step, solve), solve)[-1])
