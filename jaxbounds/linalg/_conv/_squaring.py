"""An upper bound on the largest norm among many complex matrices, by repeated squaring.

‖X‖₂² = ‖XᴴX‖₂ ≤ ‖XᴴX‖_F, and each further squaring at least halves the excess. A matrix is dropped once its bound is
below the largest so far, which for most takes a product or two: much less than a Cholesky check of each.

Each squaring allows for the worst case of rounding: n·u·‖X‖_F² up to a small constant, for sums of length n and unit
roundoff u. That is capped at 2% of ‖X‖₂², which only float32 matrices with several hundred large singular values reach.
There the bound assumes that rounding errors do not all align, unless `proved=True` is passed.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxbounds._base import any_in_jax, device_error, xp
from jaxbounds.linalg._loops import while_loop
from jaxbounds.linalg._products import matmul

_TOLERANCE = 3e-4
_MOST_SQUARINGS = 16
# Of a squared norm, in one product. Only float32 matrices several hundred wide have a worst case above it.
_LARGEST_ALLOWANCE = 0.02
# For the roundings of the logarithms and their sum. A device whose logarithm is inexact pays more.
_LOG_ROUNDINGS = 512


class _Powers(NamedTuple):
    """For each matrix, log ‖original‖₂ ≤ log_scale + weight · log ‖matrix‖₂, and ‖matrix‖_F = 1."""

    matrix: jax.Array
    log_scale: jax.Array
    weight: jax.Array


def norm_ceilings(blocks: jax.Array, known: jax.Array) -> jax.Array:
    """Upper bounds on the norms of (count, parts, rows, columns), tight only for a largest one above `known`.

    `parts` holds the real part, and perhaps the imaginary part.
    """
    eps = float(np.finfo(blocks.dtype).eps)
    matrix, length = _normalized(blocks if blocks.shape[-2] >= blocks.shape[-1] else blocks.mT)
    first = _squared(_Powers(matrix, xp.log(length), xp.ones_like(known)))
    Search = tuple[_Powers, jax.Array]

    def log_ceilings(powers: _Powers) -> jax.Array:
        # The Frobenius norm is 1 only up to the rounding of its sum.
        return powers.log_scale + powers.weight * powers.matrix[0].size * eps / 2

    def unsettled(search: Search) -> jax.Array:
        powers, target = search
        return (xp.max(log_ceilings(powers)) > target + _TOLERANCE) & (powers.weight > 2.0**-_MOST_SQUARINGS)

    def advance(search: Search) -> Search:
        powers, target = search
        following = _squared(powers)
        # A ceiling can fall by no more in all later steps than it did in this one.
        return following, xp.maximum(target, xp.max(2 * following.log_scale - powers.log_scale))

    # Aiming below `known` keeps the tolerance from adding up over a sequence of calls.
    last, _ = while_loop(unsettled, advance, (first, xp.log(known) - _TOLERANCE))
    # The logarithms are of the first length, and of later ones between 1/side and 1 whose weights add up to 1 at most.
    sizes = 2 * xp.abs(xp.log(length)) + math.log(min(blocks.shape[-2:])) + 2
    allowance = _LOG_ROUNDINGS * eps + (device_error().astype(blocks.dtype) * sizes if any_in_jax([blocks]) else 0)
    return xp.where(length > np.finfo(blocks.dtype).tiny, xp.exp(log_ceilings(last) + allowance), 0)


def _normalized(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    flat = matrix.reshape(len(matrix), -1)
    length = xp.sqrt((matrix**2).sum((1, 2, 3)) if any_in_jax([matrix]) else np.vecdot(flat, flat))
    divisor = xp.where(length > 0, length, 1)
    return matrix / divisor[:, None, None, None], xp.maximum(length, np.finfo(matrix.dtype).tiny)


def _squared(powers: _Powers) -> _Powers:
    count, parts, rows, columns = powers.matrix.shape
    stacked = powers.matrix.reshape(count, parts * rows, columns)
    gram = [matmul(stacked.mT, stacked)]
    if parts == 2:
        cross = matmul(powers.matrix[:, 0].mT, powers.matrix[:, 1])
        gram.append(cross - cross.mT)
    matrix, length = _normalized(xp.stack(gram, axis=1))

    # The product is off by at most `error`·‖X‖_F², and ‖X‖₂ ≥ ‖XᴴX‖_F / ‖X‖_F makes that relative to ‖X‖₂².
    error = (1.25 * parts * rows + 8) * float(np.finfo(matrix.dtype).eps) / 2
    allowance = xp.minimum(error / xp.maximum(length - error, error) ** 2, _LARGEST_ALLOWANCE)
    weight = powers.weight / 2
    return _Powers(matrix, powers.log_scale + weight * xp.log(length / (1 - allowance)), weight)
