"""Turns the options of `flax.linen.Conv` and `ConvTranspose` into a `ConvGeometry`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds.linalg._conv._geometry import ConvGeometry

PerAxis = int | Sequence[int] | None
Padding = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]

_NAMED_PADDINGS = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL")
_NAMED_TRANSPOSED_PADDINGS = ("SAME", "VALID", "CIRCULAR")


def read_options(
    kernel: ArrayLike,
    input_shape: int | Sequence[int],
    strides: PerAxis,
    padding: Padding,
    input_dilation: PerAxis,
    kernel_dilation: PerAxis,
    feature_group_count: int,
    transposed: bool,
    transpose_kernel: bool,
) -> tuple[jax.Array, ConvGeometry]:
    """A kernel and a geometry whose operator has the singular values of the layer that the options describe."""
    kernel = jnp.asarray(kernel)
    sizes = _integers("input_shape", input_shape)
    rank = len(sizes)
    if rank == 0 or kernel.ndim < rank + 2:
        raise ValueError(
            f"A kernel of shape {kernel.shape} does not fit input_shape {sizes}. The kernel is (..., *taps, in, out), "
            "and input_shape holds the spatial axes alone, with no batch or channel axis."
        )
    taps = kernel.shape[-rank - 2 : -2]
    strides = _per_axis("strides", strides, rank)
    input_dilation = _per_axis("input_dilation", input_dilation, rank)
    kernel_dilation = _per_axis("kernel_dilation", kernel_dilation, rank)
    (groups,) = _per_axis("feature_group_count", feature_group_count, 1)
    extents = tuple((count - 1) * step + 1 for count, step in zip(taps, kernel_dilation, strict=True))
    ones = (1,) * rank

    name = padding.upper() if isinstance(padding, str) else None
    known = _NAMED_TRANSPOSED_PADDINGS if transposed else _NAMED_PADDINGS
    if name is not None and name not in known:
        raise ValueError(
            f"padding must be one of {', '.join(known)}, an int or (before, after) pairs, got {padding!r}."
        )
    if transpose_kernel and not transposed:
        raise ValueError("transpose_kernel is an option of transposed convolutions. Pass transposed=True with it.")
    if transposed and (input_dilation != ones or groups != 1):
        raise ValueError(
            "A transposed convolution takes neither input_dilation nor feature_group_count. For a grouped one, "
            "pass transposed=False, its strides as input_dilation, and explicit padding."
        )
    if name is not None and input_dilation != ones:
        raise ValueError(f"input_dilation needs explicit (before, after) pairs as padding, got {padding!r}.")

    if name is None:
        pads = _explicit_padding(padding, rank)
    elif transposed and name != "CIRCULAR":
        pads = tuple(_transposed_padding(name, *pair) for pair in zip(extents, strides, strict=True))
    else:
        pads = _named_padding(name, sizes, extents, strides)

    if transposed and name == "CIRCULAR":
        # Up to a shift and a mirroring of the circle, this layer is the adjoint of a strided circular convolution.
        sizes = tuple(map(math.prod, zip(sizes, strides, strict=True)))
        kernel = kernel if transpose_kernel else kernel.swapaxes(-1, -2)
    elif transposed:
        strides, input_dilation = ones, strides
        if transpose_kernel:
            kernel = jnp.flip(kernel, range(-rank - 2, -2)).swapaxes(-1, -2)

    circular = (name == "CIRCULAR",) * rank
    geometry = ConvGeometry(
        sizes, taps, strides, pads, input_dilation, kernel_dilation, groups, circular, reflect=name == "REFLECT"
    )
    if 0 in geometry.output_shape:
        raise ValueError(
            f"A kernel of extent {extents} leaves no output on an input of {sizes} with padding {padding!r}. "
            "input_shape holds the spatial axes alone."
        )
    return kernel, geometry


def _integers(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise ValueError(f"{name} must hold Python integers (static under jit), got {value!r}.") from None


def _per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    entries = _integers(name, 1 if value is None else value)
    if not np.iterable(value):
        entries *= rank
    if len(entries) != rank or min(entries) < 1:
        raise ValueError(f"{name} must be a positive integer, or {rank} of them, got {value!r}.")
    return entries


def _explicit_padding(padding: Any, rank: int) -> Pairs:
    entries = list(padding) if np.iterable(padding) else [padding] * rank
    pairs = [_integers("padding", entry if np.iterable(entry) else (entry, entry)) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding needs an int or a (before, after) pair for each of {rank} axes, got {padding!r}.")
    return tuple((before, after) for before, after in pairs)


def _named_padding(name: str, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]) -> Pairs:
    if name in ("CIRCULAR", "REFLECT"):
        return tuple(((extent - 1) // 2, extent // 2) for extent in extents)
    if name == "CAUSAL":
        if len(sizes) != 1:
            raise ValueError("CAUSAL padding is for one spatial axis. Pass explicit (before, after) pairs instead.")
        return ((extents[0] - 1, 0),)
    return tuple((int(before), int(after)) for before, after in lax.padtype_to_pads(sizes, extents, strides, name))


def _transposed_padding(name: str, extent: int, stride: int) -> tuple[int, int]:
    """The padding of the dilated input with which `lax.conv_transpose` undoes the shape of a SAME or VALID layer."""
    if name == "VALID":
        return extent - 1, max(extent, stride) - 1
    total = extent + stride - 2
    before = min(extent - 1, (total + 1) // 2)
    return before, total - before
