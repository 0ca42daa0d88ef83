"""Everything about a convolution except its weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class ConvGeometry:
    """Where each tap of a convolution reads. Hashable; every tuple has one entry per spatial axis.

    Attributes:
        input_shape: The spatial shape of the input.
        kernel_shape: The number of taps.
        strides: The step between outputs.
        padding: (before, after), as `lax.conv_general_dilated` takes it. May be uneven, or negative to crop.
        input_dilation: The step between inputs, as in a transposed convolution.
        kernel_dilation: The step between taps.
        groups: The number of feature groups.
        circular: Whether the axis's padding wraps round instead of being zero.
        reflect: Whether the other axes' padding mirrors the input instead of being zero.
    """

    input_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int
    circular: tuple[bool, ...]
    reflect: bool = False

    def __post_init__(self) -> None:
        rank = len(self.input_shape)
        for name in ("kernel_shape", "strides", "padding", "input_dilation", "kernel_dilation", "circular"):
            if len(getattr(self, name)) != rank:
                raise ValueError(f"{name} needs one entry for each of {rank} spatial axes, got {getattr(self, name)}.")
        for name in ("input_shape", "kernel_shape", "strides", "input_dilation", "kernel_dilation"):
            if any(entry < 1 for entry in getattr(self, name)):
                raise ValueError(f"Every entry of {name} must be at least 1, got {getattr(self, name)}.")
        if self.groups < 1:
            raise ValueError(f"The number of feature groups must be at least 1, got {self.groups}.")
        for wraps, pads, dilation in zip(self.circular, self.padding, self.input_dilation, strict=True):
            if (wraps or self.reflect) and (dilation != 1 or min(pads) < 0):
                raise ValueError(
                    f"Circular or reflected padding must be at least 0, with input_dilation 1; got {pads}, {dilation}."
                )

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The spatial shape of the output."""
        sizes = []
        for axis, size in enumerate(self.input_shape):
            padded = (size - 1) * self.input_dilation[axis] + 1 + sum(self.padding[axis])
            extent = (self.kernel_shape[axis] - 1) * self.kernel_dilation[axis] + 1
            sizes.append(max(0, (padded - extent) // self.strides[axis] + 1))
        return tuple(sizes)

    def pad_mode(self, axis: int) -> str | None:
        """NumPy's name for the way that `axis` is padded; None for zeros."""
        return "wrap" if self.circular[axis] else "reflect" if self.reflect else None

    def positions(self, axis: int) -> np.ndarray:
        """Where each tap looks for each output, (taps, outputs), on the dilated input. Padding lies outside it."""
        taps = np.arange(self.kernel_shape[axis]) * self.kernel_dilation[axis]
        outputs = np.arange(self.output_shape[axis]) * self.strides[axis]
        return taps[:, None] + outputs - self.padding[axis][0]

    def reads(self, axis: int) -> np.ndarray:
        """The input that each tap reads for each output, (taps, outputs); -1 where it reads a zero."""
        size = self.input_shape[axis]
        index, gap = np.divmod(self.positions(axis), self.input_dilation[axis])
        if self.circular[axis]:
            return index % size
        if self.reflect:
            period = max(1, 2 * size - 2)
            return np.minimum(index % period, -index % period)
        return np.where((gap == 0) & (index >= 0) & (index < size), index, -1)

    def live_taps(self) -> np.ndarray:
        """Whether each tap ever reads the input rather than zeros; of shape `kernel_shape`."""
        by_axis = [np.any(self.reads(axis) >= 0, axis=1) for axis in range(len(self.input_shape))]
        return functools.reduce(np.logical_and.outer, by_axis)

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        """Convolves `x`, (batch, *input_shape, in), with `kernel`, (*taps, in / groups, out), at full precision."""
        rank = len(self.input_shape)
        zero_padding = list(self.padding)
        for axis in range(rank):
            if mode := self.pad_mode(axis):
                x = jnp.pad(x, [self.padding[axis] if i == axis + 1 else (0, 0) for i in range(x.ndim)], mode=mode)
                zero_padding[axis] = (0, 0)
        channels_last = (0, rank + 1, *range(1, rank + 1))
        return lax.conv_general_dilated(
            x,
            kernel,
            self.strides,
            zero_padding,
            lhs_dilation=self.input_dilation,
            rhs_dilation=self.kernel_dilation,
            dimension_numbers=lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last),
            feature_group_count=self.groups,
            precision=lax.Precision.HIGHEST,
        )
