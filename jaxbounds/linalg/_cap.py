"""Brings matrices' norms down to a limit by products alone. docs/training.md derives it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import device_error
from jaxbounds.linalg._matrices import rescale, schedule
from jaxbounds.linalg._products import gram, matmul
from jaxbounds.linalg._spectral_norm_upper import rounding_allowance

# A matrix that is at most this many times its limit is filtered with the power 2, 4, 8 or 16 of its Gram matrix.
# A lower power gains more in a round, and is taken only where it cannot move the values below half the limit.
_REACHES = (20, 4, 1.5, 1 + 1 / 32)
_CHEBYSHEV_SQUARINGS = 3
# Room for the rounding of the squarings and of the filter.
_ROOM = 5e-5
# Each round far from the limit divides the norm by 1.5, so these cross all of float32's range.
_MOST_ROUNDS = 512


@jax.jit
def capped(w: jax.Array, limits: jax.Array) -> jax.Array:
    """Matrices whose norms are at most their limits. One that is well within its limit, or not finite, stays."""
    return schedule(_capped, w, limits)


def _capped(w: jax.Array, limits: jax.Array) -> jax.Array:
    State = tuple[jax.Array, jax.Array, jax.Array]
    room = _ROOM + rounding_allowance(w.shape[-2], w.shape[-1], w.dtype) / 2
    aims = limits * (1 - room - device_error().astype(w.dtype))

    def lower(state: State) -> State:
        w, is_open, rounds = state
        entries, scale = rescale(w)
        powers, ceilings, square = _powers(gram(entries))
        excess = jnp.where(is_open, scale / aims * jnp.sqrt(square), 0)
        squarings = sum((excess <= reach).astype(jnp.int32) for reach in _REACHES)[None]  # type: ignore[index]
        # With a larger share, the filter would no longer rise with σ.
        needed, most = 1 - 1 / excess, 1 / ((2 << squarings[0]) + 1).astype(w.dtype)
        share = jnp.minimum(needed, most) / jnp.take_along_axis(ceilings, squarings, 0)[0]
        mixer = share[..., None, None] * jnp.take_along_axis(powers, squarings[..., None, None], 0)[0]
        change = matmul(mixer, entries) if w.shape[-2] <= w.shape[-1] else matmul(entries, mixer)
        lowered = jnp.where((excess > 1)[..., None, None], w - scale[..., None, None] * change, w)
        return lowered, (excess > 1) & (needed > most), rounds + 1

    start = w, jnp.ones(limits.shape, bool), jnp.int32(0)
    w, is_open, _ = lax.while_loop(lambda state: state[1].any() & (state[2] < _MOST_ROUNDS), lower, start)
    return jnp.where((is_open | ~(limits > 0))[..., None, None], jnp.nan, w)


def _length(matrix: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(matrix).sum((-2, -1)))


def _powers(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """G, G², G⁴, … over their Frobenius norms; an upper bound of each one's top eigenvalue; and one of G's own."""
    powers, lengths = list[jax.Array](), list[jax.Array]()
    for _ in range(len(_REACHES) + 1):
        matrix = matmul(powers[-1], powers[-1]) if powers else matrix
        lengths.append(_length(matrix))
        powers.append(matrix * jnp.where(lengths[-1] > 0, 1 / lengths[-1], 0)[..., None, None])
    ceilings = [_top_ceiling(powers[-1])]
    for length in lengths[:0:-1]:
        ceilings.insert(0, jnp.sqrt(ceilings[0] * length))
    return jnp.stack(powers), jnp.stack(ceilings), ceilings[0] * lengths[0]


def _top_ceiling(matrix: jax.Array) -> jax.Array:
    """Bounds the top eigenvalue of a positive semidefinite matrix whose Frobenius norm is 1.

    A Chebyshev polynomial stays within ±1 up to a guess from below, and rises far faster than a power beyond it. The
    Frobenius norm of that polynomial of the matrix is at least its value at the top, which is then inverted.
    """
    guess = 1 / jnp.maximum(jnp.trace(matrix, axis1=-2, axis2=-1), 1)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    first = 2 / guess[..., None, None] * matrix - identity
    # Unrolled, the CPU's compiler would fuse the products and compute each many times.
    value = lax.fori_loop(0, _CHEBYSHEV_SQUARINGS, lambda _, value: 2 * matmul(value, value) - identity, first)
    # Scaled, since its squares can pass float32's range.
    top = 2.0**20 * _length(value * np.asarray(2.0**-20, value.dtype))
    for _ in range(_CHEBYSHEV_SQUARINGS):
        top = jnp.sqrt((top + 1) / 2)
    return jnp.minimum(guess * (top + 1) / 2, 1)
