"""The top of a spectrum by a fixed number of matrix products, so that an accelerator never waits for its host.

Squaring a Gram matrix k times raises its eigenvalues to the power 2ᵏ, which leaves little but the largest.

About 14 squarings are made, and each power is divided by its trace. The estimate is the Rayleigh quotient of the last
power's longest column. A proved bound pays the whole allowance for rounding. Otherwise that is capped at 1.4e-3 of
‖W‖₂², which covers the worst case up to about 100 × 100.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxbounds.linalg._products import apply, matmul, unit

# Above this side, an H100's and a TPU v5e's rooflines favour Lanczos, whose steps cost n² and not n³.
_LARGEST_SQUARED = 1024
# The share of the squared norm that an unproved bound spends on rounding, at most.
_ROUNDING_BUDGET = 1.4e-3


def by_size(side: int, searching: Callable[[], Any], squaring: Callable[[], Any]) -> Any:
    """The result of whichever way is faster on the device that the program is compiled for."""
    return searching() if side > _LARGEST_SQUARED else lax.platform_dependent(cpu=searching, default=squaring)


def tolerance_for(dtype: DTypeLike) -> float:
    """The relative error of a squared norm."""
    return 2e-4 if jnp.finfo(dtype).bits <= 32 else 1e-8


def _powers(gram: jax.Array, tolerance: float) -> tuple[jax.Array, jax.Array]:
    """A high power, and the trace by which each power was divided before it was squared.

    The n − 1 other eigenvalues move the 2m-th root of a sum of 2m-th powers by a share of at most ln n / 2m.
    """

    def square(matrix: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        trace = jnp.trace(matrix, axis1=-2, axis2=-1)
        matrix *= jnp.where(trace > 0, 1 / trace, 0)[..., None, None]
        return matmul(matrix, matrix.mT), trace

    count = math.ceil(math.log2(max(math.log(gram.shape[-1]), 1) / (2.2 * tolerance)))
    return lax.scan(square, gram, length=count)


def top_by_squaring(gram: jax.Array, tolerance: float | None = None) -> tuple[jax.Array, jax.Array]:
    """The top eigenvalue of positive semidefinite matrices from below, for every spectrum, with its eigenvector."""
    power = _powers(gram, tolerance or tolerance_for(gram.dtype))[0]
    longest = jnp.argmax(jnp.diagonal(power, axis1=-2, axis2=-1), -1)
    vector = unit(jnp.take_along_axis(power, longest[..., None, None], -2)[..., 0, :])
    return jnp.sum(vector * apply(gram, vector), -1), vector


def ceiling_by_squaring(gram: jax.Array, depth: int, *, proved: bool) -> jax.Array:
    """An upper bound of ‖W‖₂², from a Gram matrix whose sums had this depth.

    A product X·Xᵀ with sums of depth d errs by at most d·u·‖X‖_F², which is d·u times its own trace. So if Y is the
    product over its trace c, then ‖X‖₂² ≤ c·(‖Y‖₂ + d·u). That is followed back from the last power to W.
    """
    side, roundoff = gram.shape[-1], float(jnp.finfo(gram.dtype).eps) / 2
    power, traces = _powers(gram, tolerance_for(gram.dtype))
    # The divisor covers terms of second order, and the rounding of the traces.
    unit_error = 1.01 * roundoff / max(1 - 4 * (depth + side) * roundoff, roundoff)
    errors = jnp.full(len(traces), (side + 2) * unit_error, gram.dtype).at[0].set((depth + 2) * unit_error)
    # Beside the proof, the same without its allowance.
    paid = jnp.arange(2, dtype=gram.dtype).reshape(2, *[1] * (gram.ndim - 2))

    def back(square: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return step[0][None] * (jnp.sqrt(square) + paid * step[1]), None

    # The last power is Y·Yᵀ, whose norm is at most its Frobenius norm. Twice that covers all of its rounding.
    last = jnp.broadcast_to(2 * jnp.sqrt(jnp.square(power).sum((-2, -1))), (2, *gram.shape[:-2]))
    plain, worst = lax.scan(back, last, (traces, errors), reverse=True)[0]
    # For converting W to floats, and for the roots and quotients above, each good to 8 units in the last place.
    scalars = 1 + (2 * math.sqrt(side) + 96) * roundoff
    return scalars * (worst if proved else jnp.minimum(worst, plain * (1 + _ROUNDING_BUDGET)))
