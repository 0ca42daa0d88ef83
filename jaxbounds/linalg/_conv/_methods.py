"""Chooses the method for a convolution's geometry, and gives it scaling, batching and a derivative."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds.linalg._conv._blocks import Blocks, all_singular_values, bound_largest, estimate_largest
from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._conv._operator import shortened, stretch, top_input
from jaxbounds.linalg._conv._plan import bounding_plan, norm_plan, spectrum_plan
from jaxbounds.linalg._matrices import as_matrices, magnitude_bits, over_batch, rescale

_MOST_ENTRIES_FOR_AN_SVD = 2**27


class _Method(NamedTuple):
    """A way to get one well-scaled kernel's norm."""

    # kernel → the norm, and where it is attained.
    search: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    # (kernel, that place) → the norm there, differentiably.
    norm_at: Callable[[jax.Array, jax.Array], jax.Array]


@functools.partial(jax.jit, static_argnames="geometry")
def operator_norm(kernel: ArrayLike, geometry: ConvGeometry) -> jax.Array:
    """`conv_norm` of kernels of shape `[..., *taps, in / groups, out]`."""
    return _norms(_as_kernels(kernel, geometry), geometry, _estimating)


@functools.partial(jax.jit, static_argnames=("geometry", "proved"))
def operator_norm_upper(kernel: ArrayLike, geometry: ConvGeometry, *, proved: bool = False) -> jax.Array:
    """`conv_norm_upper` of kernels of shape `[..., *taps, in / groups, out]`."""
    kernel = _as_kernels(kernel, geometry)
    # Devices read subnormal entries as zero, so add the largest norm that these could have.
    axes = range(-len(geometry.kernel_shape) - 2, 0)
    nonzero = jnp.any(magnitude_bits(lax.stop_gradient(kernel)) > 0, axis=tuple(axes))
    entries = math.prod(kernel.shape[-2:]) * math.prod(geometry.output_shape)
    unseen = 2 * int(geometry.live_taps().sum()) * math.sqrt(entries) * float(jnp.finfo(kernel.dtype).tiny)
    bounding = functools.partial(_bounding, proved=proved)
    return _norms(kernel, geometry, bounding) + unseen * nonzero.astype(kernel.dtype)


def host_conv_norm(kernel: np.ndarray, geometry: ConvGeometry, *, upper: bool = False, proved: bool = False) -> float:
    """`operator_norm`, or `operator_norm_upper`, of one concrete kernel."""
    return float(operator_norm_upper(kernel, geometry, proved=proved) if upper else operator_norm(kernel, geometry))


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


def _estimating(geometry: ConvGeometry, channels: tuple[int, int]) -> _Method:
    plan = norm_plan(geometry)
    if plan is None:
        geometry = shortened(geometry)
        return _Method(lambda kernel: top_input(kernel, geometry), lambda kernel, x: stretch(kernel, geometry, x))
    blocks = functools.partial(Blocks, plan=plan, groups=geometry.groups)
    return _Method(lambda kernel: estimate_largest(blocks(kernel)), lambda kernel, at: blocks(kernel).norm_at(at))


def _bounding(geometry: ConvGeometry, channels: tuple[int, int], *, proved: bool) -> _Method:
    blocks = functools.partial(Blocks, plan=bounding_plan(geometry, channels), groups=geometry.groups)
    return _Method(lambda kernel: bound_largest(blocks(kernel), proved), lambda kernel, at: blocks(kernel).norm_at(at))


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


def _norms(
    kernel: jax.Array, geometry: ConvGeometry, choose: Callable[[ConvGeometry, tuple[int, int]], _Method]
) -> jax.Array:
    """Runs a method on each kernel, scaled to entries near 1, with the derivative at the place that it found."""
    rank = len(geometry.kernel_shape)
    batch, shape = kernel.shape[: -rank - 2], kernel.shape[-rank - 2 :]
    flat = (math.prod(shape[:-1]), shape[-1])
    # A tap that meets only padding must not set the scale.
    live = geometry.live_taps()
    if not live.all():
        kernel = jnp.where(jnp.broadcast_to(live[..., None, None], kernel.shape) | ~jnp.isfinite(kernel), kernel, 0)
    matrices = kernel.reshape(*batch, *flat)
    if not live.any():
        return 0 * rescale(lax.stop_gradient(matrices)).scale
    method = choose(geometry, (shape[-2], shape[-1] // geometry.groups))

    @functools.partial(jnp.vectorize, signature="(m,n)->()")
    def value(matrix: jax.Array) -> jax.Array:
        entries, scale = rescale(matrix)
        return scale * method.search(entries.reshape(shape))[0]

    @functools.partial(jnp.vectorize, signature="(m,n)->(),(m,n)")
    def value_and_gradient(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        entries, scale = rescale(matrix)
        norm, place = method.search(entries.reshape(shape))
        gradient = jax.grad(method.norm_at)(entries.reshape(shape), place).reshape(flat)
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
