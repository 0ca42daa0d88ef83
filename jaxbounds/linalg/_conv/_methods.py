"""Chooses the method for a convolution's geometry, and gives it scaling, batching and a derivative.

The estimate, for the convolution A as a linear map from its whole input to its whole output:

- Circular, with a stride that divides the grid. There is a matrix for each frequency, in which the offsets within a
  stride count as further channels. Opposite frequencies have the same norm, so only half are visited. A short Lanczos
  run on each drops those that cannot hold the maximum, and a longer one settles the rest.
- Windows that do not overlap, such as 1×1 kernels and patch embeddings. The norm of the kernel as a matrix.
- Anything else. Lanczos on AᵀA. A zero-padded axis longer than about 100 kernels is first cut to that length, which
  moves the norm by about 1e-4 at most.

The gradient is u·vᵀ for the top singular pair, summed over the positions that share a tap.

The upper bound takes the matrices of `_plan`. A single one goes to `spectral_norm_upper`, and many to `_squaring`;
neither uses an SVD, `eigh` or QR. An accelerator drops no matrix early: it squares them all a fixed number of times,
for the estimate too. The bound allows for the worst case of rounding where taps are summed into a matrix, since they
may cancel, and for the largest norm that subnormal weights, which devices read as zero, could have.

On the host the estimate is Lanczos on the smaller of AᵀA and AAᵀ, for circular padding too, unless the matrices of its
frequencies are vectors. It starts from another vector than the compiled one; the two usually agree to 1e-6, and on
large images, where the top values crowd, to about 1e-4. The host's upper bound takes the compiled one's steps. If it is
to be proved, it squares in float64, where the allowance never reaches its cap.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import xp
from jaxbounds.linalg._conv._blocks import Blocks, all_singular_values, bound_largest, estimate_largest
from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._conv._operator import TOLERANCE, shortened, stretch, top_input
from jaxbounds.linalg._conv._plan import AxisPlan, bounding_plan, norm_plan, spectrum_plan
from jaxbounds.linalg._conv._sparse import host_top_square
from jaxbounds.linalg._host import host_rescale
from jaxbounds.linalg._matrices import as_matrices, magnitude_bits, over_batch, rescale

_MOST_ENTRIES_FOR_AN_SVD = 2**27

# A well-scaled kernel's norm, and a differentiable function of the kernel that gives the norm at the same place.
Found = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


@functools.partial(jax.jit, static_argnames="geometry")
def operator_norm(kernel: ArrayLike, geometry: ConvGeometry) -> jax.Array:
    """`conv_norm` of kernels of shape `[..., *taps, in / groups, out]`."""
    return _norms(_as_kernels(kernel, geometry), geometry, _estimating)


@functools.partial(jax.jit, static_argnames=("geometry", "proved", "quick"))
def operator_norm_upper(
    kernel: ArrayLike, geometry: ConvGeometry, *, proved: bool = False, quick: bool = False
) -> jax.Array:
    """`conv_norm_upper` of kernels of shape `[..., *taps, in / groups, out]`. A `quick` one may be looser."""
    kernel = _as_kernels(kernel, geometry)
    axes = range(-len(geometry.kernel_shape) - 2, 0)
    nonzero = jnp.any(magnitude_bits(lax.stop_gradient(kernel)) > 0, axis=tuple(axes))
    bounding = functools.partial(_bounding, proved=proved, quick=quick)
    return _norms(kernel, geometry, bounding) + _unseen(kernel, geometry) * nonzero.astype(kernel.dtype)


def host_conv_norm(kernel: np.ndarray, geometry: ConvGeometry, *, upper: bool = False, proved: bool = False) -> float:
    """`operator_norm`, or `operator_norm_upper`, of one concrete kernel, in NumPy."""
    entries, scale = host_rescale(_without_idle_taps(kernel, geometry))
    if not scale > 0:
        return scale
    if upper:
        return scale * _host_bound(entries, geometry, proved) + _unseen(kernel, geometry)
    if plan := norm_plan(geometry):
        blocks = Blocks(entries, plan, geometry.groups)
        # Otherwise a search of each block would take longer than one of the whole operator.
        if len(blocks.frequencies) == 1 or min(blocks.rows, blocks.columns) == 1:
            return scale * float(estimate_largest(blocks)[0])
    return scale * math.sqrt(host_top_square(entries, shortened(geometry), TOLERANCE))


@np.errstate(divide="ignore")
def _host_bound(kernel: np.ndarray, geometry: ConvGeometry, proved: bool) -> float:
    plan = bounding_plan(geometry, kernel.shape[-2:])
    # In float64 the usual allowances cover the worst case of rounding.
    blocks = Blocks(kernel.astype(np.float64) if proved else kernel, plan, geometry.groups)
    # The caller may round the result to the kernel's own type.
    return float(bound_largest(blocks, proved=False)[0]) * (1 + proved * float(np.finfo(kernel.dtype).eps))


@functools.partial(jax.jit, static_argnames="geometry")
def operator_spectrum(kernel: ArrayLike, geometry: ConvGeometry) -> jax.Array:
    kernel = _as_kernels(kernel, geometry)
    shape = kernel.shape[-len(geometry.kernel_shape) - 2 :]
    inputs = math.prod(geometry.input_shape) * shape[-2] * geometry.groups
    count = min(inputs, math.prod(geometry.output_shape) * shape[-1])

    def of_one(kernel: jax.Array) -> jax.Array:
        blocks = Blocks(kernel, spectrum_plan(geometry), geometry.groups)
        if blocks.entries > _MOST_ENTRIES_FOR_AN_SVD:
            raise ValueError(
                f"With strides {geometry.strides} on an input of {geometry.input_shape}, the spectrum needs the SVD of "
                f"a {blocks.rows} × {blocks.columns} matrix. Use an input that the strides divide, or conv_norm."
            )
        values = jnp.sort(all_singular_values(blocks), descending=True)
        # Inputs that no tap reads have no rows in the blocks.
        values = jnp.pad(values, (0, count - len(values)))
        return jnp.where(jnp.all(jnp.isfinite(kernel)), values, jnp.nan)

    return lax.map(of_one, kernel.reshape(-1, *shape)).reshape(*kernel.shape[: -len(shape)], count)


def _unseen(kernel: Any, geometry: ConvGeometry) -> float:
    """Devices read subnormal entries as zero. This is the largest norm that these could have."""
    entries = math.prod(kernel.shape[-2:]) * math.prod(geometry.output_shape)
    return 2 * int(geometry.live_taps().sum()) * math.sqrt(entries) * float(jnp.finfo(kernel.dtype).tiny)


def _without_idle_taps(kernel: Any, geometry: ConvGeometry) -> Any:
    """A tap that meets only padding must not set the scale."""
    live = geometry.live_taps()
    live = live.reshape((1,) * (kernel.ndim - live.ndim - 2) + live.shape + (1, 1))
    return kernel if live.all() else xp.where(live | ~xp.isfinite(kernel), kernel, 0)


def _estimating(kernel: jax.Array, geometry: ConvGeometry) -> Found:
    if plan := norm_plan(geometry):
        return _on_blocks(estimate_largest, kernel, plan, geometry.groups)
    geometry = shortened(geometry)
    norm, x = top_input(kernel, geometry)
    return norm, lambda kernel: stretch(kernel, geometry, x)


def _bounding(kernel: jax.Array, geometry: ConvGeometry, *, proved: bool, quick: bool) -> Found:
    plan = bounding_plan(geometry, kernel.shape[-2:], quick)
    return _on_blocks(functools.partial(bound_largest, proved=proved), kernel, plan, geometry.groups)


def _on_blocks(search: Callable[[Blocks], Any], kernel: jax.Array, plan: Sequence[AxisPlan], groups: int) -> Found:
    norm, index = search(Blocks(kernel, plan, groups))
    return norm, lambda kernel: Blocks(kernel, plan, groups).norm_at(index)


def _as_kernels(kernel: ArrayLike, geometry: ConvGeometry) -> jax.Array:
    kernel = jnp.asarray(kernel)
    if kernel.shape[-len(geometry.kernel_shape) - 2 : -2] != geometry.kernel_shape:
        raise ValueError(f"Expected a kernel of shape [..., *{geometry.kernel_shape}, in, out], got {kernel.shape}.")
    if jnp.iscomplexobj(kernel):
        raise ValueError(f"Expected a real kernel, got {kernel.dtype}. Write the complex parts as separate channels.")
    if 0 in kernel.shape[-2:] or kernel.shape[-1] % geometry.groups:
        raise ValueError(
            f"A kernel of shape {kernel.shape} needs input channels, and a number of output channels (its last axis) "
            f"that is a positive multiple of feature_group_count, {geometry.groups}."
        )
    return as_matrices(kernel)


def _norms(kernel: jax.Array, geometry: ConvGeometry, method: Callable[[jax.Array, ConvGeometry], Found]) -> jax.Array:
    """Runs a method on each kernel, scaled to entries near 1, with the derivative at the place that it found."""
    rank = len(geometry.kernel_shape)
    batch, shape = kernel.shape[: -rank - 2], kernel.shape[-rank - 2 :]
    flat = (math.prod(shape[:-1]), shape[-1])
    matrices = _without_idle_taps(kernel, geometry).reshape(*batch, *flat)
    if not geometry.live_taps().any():
        return 0 * rescale(lax.stop_gradient(matrices)).scale

    @functools.partial(jnp.vectorize, signature="(m,n)->()")
    def value(matrix: jax.Array) -> jax.Array:
        entries, scale = rescale(matrix)
        return scale * method(entries.reshape(shape), geometry)[0]

    @functools.partial(jnp.vectorize, signature="(m,n)->(),(m,n)")
    def value_and_gradient(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        entries, scale = rescale(matrix)
        norm, norm_there = method(entries.reshape(shape), geometry)
        gradient = jax.grad(norm_there)(entries.reshape(shape)).reshape(flat)
        return scale * norm, jnp.where(jnp.isnan(scale), jnp.nan, gradient)

    norms = jax.custom_jvp(lambda matrices: over_batch(value)(matrices))

    @norms.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        fixed = lax.stop_gradient(primals[0])
        norm, gradient = over_batch(value_and_gradient)(fixed)
        # Zero, but it keeps the value differentiable for an enclosing derivative.
        norm += jnp.sum(gradient * (primals[0] - fixed), axis=(-2, -1))
        return norm, jnp.sum(gradient * tangents[0], axis=(-2, -1))

    return norms(matrices)
