"""The spectrum of a symmetric operator of either sign, whose every product is costly, as a Hessian's is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds._base import unit_scaled
from jaxbounds.linalg._lanczos import Matvec, Recurrence, advance, begin, in_doubt
from jaxbounds.linalg._matrices import over_batch
from jaxbounds.linalg._products import unit
from jaxbounds.linalg._tridiagonal import Tridiagonal, largest_eigenvalue


class Extreme(NamedTuple):
    """The largest eigenvalue from below. `reach` is how much higher it may be; `norm` is near the operator's."""

    value: jax.Array
    reach: jax.Array
    norm: jax.Array
    steps: jax.Array
    converged: jax.Array


def _scaled_step(matvec: Matvec, state: Recurrence, scale: jax.Array) -> tuple[Recurrence, jax.Array, jax.Array]:
    """One step on the operator over a scale, which the first product sets, so that no square leaves the range."""
    product = matvec(state.current)
    scale = jnp.where(scale == 0, unit_scaled(product)[0][0], scale)
    return *advance(lambda _: product / scale, state), scale


def top_of_spectrum(matvec: Matvec, start: jax.Array, tolerance: Any, most_steps: int) -> Extreme:
    """The algebraically largest eigenvalue, to a share `tolerance` of itself or a tenth of that of the norm."""

    def extend(search: Any) -> Any:
        state, matrix, scale, _ = search
        state, diagonal, scale = _scaled_step(matvec, state, scale)
        at = matrix.size
        matrix = Tridiagonal(matrix.diagonal.at[at].set(diagonal), matrix.coupling.at[at].set(state.coupling), at + 1)
        filled = jnp.arange(most_steps, dtype=at.dtype) <= at
        value, norm = largest_eigenvalue(matrix), jnp.where(filled, jnp.abs(matrix.diagonal) + matrix.coupling, 0).max()
        reach = jnp.maximum(tolerance * jnp.maximum(jnp.abs(value), norm / 10), 8 * jnp.finfo(start.dtype).eps * norm)
        settled = ~in_doubt(matrix, value, value + reach, start.size)
        value = jnp.where(jnp.isnan(state.coupling), jnp.nan, value)
        return state, matrix, scale, Extreme(value * scale, reach * scale, norm * scale, at + 1, settled)

    def unsettled(search: Any) -> jax.Array:
        return ~search[-1].converged & (search[-1].steps < most_steps)

    zero, empty = jnp.zeros((), start.dtype), jnp.zeros(most_steps, start.dtype)
    nothing = Extreme(zero, zero, zero, jnp.int32(0), jnp.bool(False))
    first = begin(unit(start)), Tridiagonal(empty - jnp.inf, empty, jnp.int32(0)), zero, nothing
    return lax.while_loop(unsettled, extend, first)[-1]


def quadrature(matvec: Matvec, start: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
    """Nodes and weights whose first 2·steps moments are those of the spectrum as `start` sees it."""

    def step(carry: Any, _: None) -> Any:
        state, diagonal, scale = _scaled_step(matvec, *carry)
        return (state, scale), (diagonal, state.coupling)

    (_, scale), (diagonal, coupling) = lax.scan(step, (begin(unit(start)), jnp.zeros((), start.dtype)), length=steps)
    matrix = jnp.diag(diagonal) + jnp.diag(coupling[:-1], 1) + jnp.diag(coupling[:-1], -1)
    nodes, vectors = over_batch(_eigenpairs)(jnp.where(jnp.isfinite(matrix).all(), matrix, 0))
    return jnp.where(jnp.isfinite(matrix).all(), scale * nodes, jnp.nan), vectors[0] ** 2


def _eigenpairs(matrix: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jnp.linalg.eigh(matrix))
