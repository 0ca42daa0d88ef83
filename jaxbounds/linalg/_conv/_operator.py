"""A convolution's norm by Lanczos on the operator itself, for geometries that do not split into blocks."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._lanczos import Matvec, top_eigenpair
from jaxbounds.linalg._products import einsum, matmul, unit
from jaxbounds.linalg._spectral_norm import matrix_seed

# Of the squared norm. It is met for the worst spectrum; real errors are some ten times smaller.
TOLERANCE = 2e-3
_MOST_PATCH_ENTRIES = 2**25
# A zero-padded axis this many kernels long has the norm of an endless one, to (π/100)²/8.
_KERNELS_IN_A_LONG_AXIS = 100


def shortened(geometry: ConvGeometry) -> ConvGeometry:
    """A geometry with nearly the same norm, in which very long zero-padded axes are cut short."""
    sizes = list(geometry.input_shape)
    for axis, size in enumerate(sizes):
        if geometry.pad_mode(axis) is None and geometry.input_dilation[axis] == 1 and min(geometry.padding[axis]) >= 0:
            reach, stride = (geometry.kernel_shape[axis] - 1) * geometry.kernel_dilation[axis], geometry.strides[axis]
            enough = (_KERNELS_IN_A_LONG_AXIS + 2) * reach + 2 * stride
            sizes[axis] -= max(0, size - enough) // stride * stride
    return dataclasses.replace(geometry, input_shape=tuple(sizes))


def top_input(kernel: jax.Array, geometry: ConvGeometry) -> tuple[jax.Array, jax.Array]:
    """The norm, from below, and the unit input that is stretched most."""
    channels = kernel.shape[-2] * geometry.groups
    shape = (1, *geometry.input_shape, channels)
    seed = matrix_seed(kernel.reshape(-1, kernel.shape[-1]))
    matvec = _by_convolution(kernel, geometry)
    if math.prod(geometry.output_shape) * math.prod(geometry.kernel_shape) * channels <= _MOST_PATCH_ENTRIES:
        matvec = functools.partial(lax.platform_dependent, cpu=_by_patches(kernel, geometry), default=matvec)
    square, x = top_eigenpair(matvec, math.prod(shape), kernel.dtype, tolerance=TOLERANCE, seed=seed)
    return jnp.sqrt(square), x.reshape(shape)


def stretch(kernel: jax.Array, geometry: ConvGeometry, x: jax.Array) -> jax.Array:
    """‖kernel ∗ x‖, written so that its derivative is finite at zero."""
    y = geometry.apply(kernel, x).ravel()
    return jnp.sum(y * unit(lax.stop_gradient(y)))


def _by_convolution(kernel: jax.Array, geometry: ConvGeometry) -> Matvec:
    """AᵀA, by the device's own convolution."""

    def matvec(x: jax.Array) -> jax.Array:
        y, adjoint = jax.vjp(lambda x: geometry.apply(kernel, x.reshape(1, *geometry.input_shape, -1)), x)
        return adjoint(y)[0]

    return matvec


def _by_patches(kernel: jax.Array, geometry: ConvGeometry) -> Matvec:
    """AᵀA, by matrix products on gathered patches: on a CPU, two to three times as fast as XLA's convolutions."""
    inputs, groups = kernel.shape[-2], geometry.groups
    weights = jnp.moveaxis(kernel.reshape(-1, groups, kernel.shape[-1] // groups), 1, 0)
    # The barrier keeps this work out of the loop.
    transposed, table = lax.optimization_barrier((weights.mT, _patch_table(geometry)))
    positions = math.prod(geometry.output_shape)

    def gather(x: jax.Array) -> jax.Array:
        rows = jnp.pad(x.reshape(-1, groups, inputs), ((0, 1), (0, 0), (0, 0)))
        patches = rows.at[table].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.moveaxis(patches, 2, 0).reshape(groups, positions, -1)

    def matvec(x: jax.Array) -> jax.Array:
        patches, scatter = jax.vjp(gather, x)
        # The product is faster with the larger factor on the left.
        if positions < weights.shape[-1]:
            y = einsum("gok,gpk->gop", transposed, patches)
            return scatter(lax.optimization_barrier(matmul(weights, y)).mT)[0]
        y = matmul(patches, weights)
        return scatter(matmul(y, transposed))[0]

    return matvec


def _patch_table(geometry: ConvGeometry) -> jax.Array:
    """The flat position that each output and tap reads, (outputs, taps); one past the last where it reads a zero."""
    table = jnp.zeros((1, 1), jnp.int32)
    for axis, size in enumerate(geometry.input_shape):
        outer, inner = table[:, None, :, None], geometry.reads(axis).T.astype(np.int32)[None, :, None, :]
        table = jnp.where((outer < 0) | (inner < 0), -1, outer * size + inner)
        table = table.reshape(table.shape[0] * table.shape[1], -1)
    return jnp.where(table < 0, math.prod(geometry.input_shape), table)
