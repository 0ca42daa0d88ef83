"""The norm of a convolution as it is applied: an estimate, an upper bound, and the whole spectrum on a circle."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxbounds._base import auto_sharded
from jaxbounds.linalg._conv._methods import operator_norm, operator_norm_upper, operator_spectrum
from jaxbounds.linalg._conv._options import Padding, PerAxis, read_options


@auto_sharded
def conv_norm(
    kernel: ArrayLike,
    input_shape: int | Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    input_dilation: PerAxis = 1,
    kernel_dilation: PerAxis = 1,
    feature_group_count: int = 1,
    transposed: bool = False,
    transpose_kernel: bool = False,
) -> jax.Array:
    """Estimates a convolution's operator norm, max ‖kernel ∗ x‖ / ‖x‖, to a relative error of 1e-3.

    The estimate approaches the norm from below: where a guarantee is needed, use `conv_norm_upper`. The options mean
    what they do in `flax.linen.Conv` and `ConvTranspose`, and are static under `jit`. The derivative is that of the
    operator's top singular value, and 0 at a zero kernel.

    Args:
        kernel: Of shape `[..., *taps, in / feature_group_count, out]`. Leading axes are batch axes.
        input_shape: The input's spatial shape, with no batch or channel axis.
        strides: The step between outputs; with `transposed`, the factor of upsampling.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", an int, or an int or (before, after) for each axis.
        input_dilation: The step between inputs. It needs explicit padding.
        kernel_dilation: The step between taps.
        feature_group_count: The number of groups that the channels are divided into.
        transposed: Whether the layer is a `ConvTranspose`.
        transpose_kernel: As in `ConvTranspose`: the kernel is flipped, and its last axes are `[out, in]`.

    Returns:
        The norms, of shape `[...]`: float64 for float64 input, otherwise float32. A kernel that holds NaN or infinity
        gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> kernel = jnp.ones((3, 3, 1, 1))
        >>> print(f"{linalg.conv_norm(kernel, (8, 8)):.2f}")
        8.29
        >>> print(f"{linalg.conv_norm(kernel, (8, 8), padding='CIRCULAR'):.2f}")
        9.00

    References:
        Sedghi, Gupta and Long, The singular values of convolutional layers, 2019.
    """
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count, transposed, transpose_kernel
    return operator_norm(*read_options(kernel, input_shape, *options))


@auto_sharded
def conv_norm_upper(
    kernel: ArrayLike,
    input_shape: int | Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    input_dilation: PerAxis = 1,
    kernel_dilation: PerAxis = 1,
    feature_group_count: int = 1,
    transposed: bool = False,
    transpose_kernel: bool = False,
    proved: bool = False,
) -> jax.Array:
    """Bounds a convolution's operator norm from above: max ‖kernel ∗ x‖ / ‖x‖ ≤ result.

    A small operator is written out as a matrix. A large one is part of a circular convolution on a slightly larger
    grid, which splits into one matrix a frequency. The matrices' norms are bounded with an allowance for rounding. The
    result is usually within a few percent of the norm. It can be twice the norm on a large image with "REFLECT"
    padding, or with "CIRCULAR" padding and a stride that does not divide it. The derivative is the largest matrix's.

    `proved` is as in `spectral_norm_upper`, and the other arguments are those of `conv_norm`.

    Returns:
        The bounds, of shape `[...]`: float64 for float64 input, otherwise float32. A kernel that holds NaN or infinity
        gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> bound = linalg.conv_norm_upper(jnp.ones((3, 3, 1, 1)), (8, 8))
        >>> print(8.290859 <= bound <= 8.3)
        True

    References:
        Sedghi, Gupta and Long, The singular values of convolutional layers, 2019.
    """
    options = strides, padding, input_dilation, kernel_dilation, feature_group_count, transposed, transpose_kernel
    return operator_norm_upper(*read_options(kernel, input_shape, *options), proved=bool(proved))


@auto_sharded
def conv_singular_values(
    kernel: ArrayLike,
    input_shape: int | Sequence[int],
    *,
    strides: PerAxis = 1,
    kernel_dilation: PerAxis = 1,
    feature_group_count: int = 1,
    transposed: bool = False,
    transpose_kernel: bool = False,
) -> jax.Array:
    """Computes all the singular values of a convolution with "CIRCULAR" padding.

    They are those of the matrices Σₜ kernel[t]·exp(i·ω·t) at the grid's frequencies ω; a stride stacks its phases as
    further input channels. An axis that its stride does not divide stays whole inside the matrices, which is slower.

    The arguments are those of `conv_norm`.

    Returns:
        The values in descending order, of shape `[..., min(input size, output size)]`, where a size is positions times
        channels. A kernel that holds NaN or infinity gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> values = linalg.conv_singular_values(jnp.ones((3, 1, 1)), (4,))
        >>> print([round(float(value), 4) for value in values])
        [3.0, 1.0, 1.0, 1.0]

    References:
        Sedghi, Gupta and Long, The singular values of convolutional layers, 2019.
    """
    options = strides, "CIRCULAR", 1, kernel_dilation, feature_group_count, transposed, transpose_kernel
    return operator_spectrum(*read_options(kernel, input_shape, *options))
