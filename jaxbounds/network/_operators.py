"""How a layer's kernel acts. Each kind carries all its own rules.

Every kernel is laid out as [*taps, inputs of one group, outputs], and may have batch axes where a norm is taken.
The norm and the spectrum of one NumPy kernel are found on the host.
"""

import abc
import dataclasses
import functools
import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds import linalg
from jaxbounds._base import any_in_jax, finite_or_zero, safe_log, stop_gradient, unit_scaled, xp
from jaxbounds.linalg import ConvGeometry, host_conv_norm, operator_norm, operator_norm_upper
from jaxbounds.network._operations import Shape

Kind = Literal["dense", "conv", "embedding", "diagonal"]
# float64 holds e to this power, times the square of any float32, so that such paths need no logarithm of each weight.
_LOG_ROOM_IN_FLOAT64 = 400


def filter_matrix(kernel: jax.Array) -> jax.Array:
    """The [outputs, fan_in] matrix whose rows are the units' incoming weights."""
    return kernel.reshape(-1, kernel.shape[-1]).T


def singular_values(matrix: Any) -> Any:
    return linalg.singular_values(matrix) if any_in_jax([matrix]) else linalg.host_singular_values(matrix)


def matrix_norm(matrix: Any, *, upper: bool = False, proved: bool = False) -> Any:
    if not any_in_jax([matrix]):
        return linalg.host_norm(matrix, upper=upper, proved=proved)
    return linalg.spectral_norm_upper(matrix, proved=proved) if upper else linalg.spectral_norm(matrix)


class Operator(abc.ABC):
    """A kind of layer. The rules that are not abstract hold for any filter matrix that acts on the last axis.

    Attributes:
      is_matrix: Whether the filter matrix has a rank that can be cut.
    """

    kind: ClassVar[Kind]
    is_matrix: ClassVar[bool] = True

    @abc.abstractmethod
    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def norm(self, kernel: jax.Array, *, upper: bool, proved: bool = False) -> jax.Array:
        """The operator norm: an estimate from below, or an upper bound, `proved` as in `spectral_norm_upper`."""

    @abc.abstractmethod
    def read_squares(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A scale, and in its units the squared norms of all that the layer reads and of its largest patch."""

    @abc.abstractmethod
    def identity(self, shape: Shape) -> np.ndarray: ...

    @abc.abstractmethod
    def smallest_input(self, kernel_shape: Shape) -> Shape:
        """The shape of an input on which the layer already has its full norm."""

    @property
    @abc.abstractmethod
    def reads_twice(self) -> bool:
        """Whether one patch can hold the same input twice."""

    @property
    def label(self) -> str:
        return self.kind

    @property
    def groups(self) -> int:
        return 1

    def on_vectors(self) -> "Operator":
        """The same layer as a linear function of what it reads."""
        return self

    def input_size(self, shape: Shape, kernel_shape: Shape) -> int:
        """How many numbers the layer reads, given the shape of what arrives."""
        return math.prod(shape)

    def channels(self, shape: Shape) -> Shape:
        """The shape in which one number for each channel broadcasts against an input or output of this shape."""
        return (*[1] * (len(shape) - 1), shape[-1])

    def rows(self, shape: Shape) -> Shape:
        """The same for one number for each position of an input."""
        return tuple(size if channels == 1 else 1 for size, channels in zip(shape, self.channels(shape), strict=True))

    def spread_rows(self, rows: jax.Array) -> jax.Array:
        """For each position of the output, the sum over those of the input that it reads."""
        return rows

    def without_rows(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        """An input that has nothing at these positions."""
        return jnp.where(rows, 0, x)

    def spectrum(self, kernel: jax.Array) -> jax.Array:
        """The filter matrix's descending singular values."""
        return singular_values(filter_matrix(kernel))

    def spread(self, by_channel: jax.Array, kernel_shape: Shape) -> jax.Array:
        """For each weight, the entry of the input channel that it reads."""
        by_group = by_channel.reshape(self.groups, -1).T
        return xp.broadcast_to(xp.repeat(by_group, kernel_shape[-1] // self.groups, 1), kernel_shape)

    def log_paths(self, kernel: jax.Array, p: Any, logs: jax.Array) -> jax.Array:
        """ln of the output of the kernel |kernel|^p, from the logarithms of an input that is not negative."""
        # Each channel and each unit has a scale of its own, so that nothing underflows however unbalanced they are.
        channels = _largest_by_channel(logs)
        log_kernel = p * safe_log(abs(kernel)) + self.spread(channels.ravel(), kernel.shape)
        units = finite_or_zero(_largest_by_channel(log_kernel))
        scaled = self.apply(xp.exp(log_kernel - units), xp.exp(logs - finite_or_zero(channels)))
        return safe_log(scaled) + units.reshape(self.channels(scaled.shape))


@jax.jit
def _scaled_squares(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale, scaled = unit_scaled(x)
    return scale.reshape(()), jnp.square(scaled)


def _largest_by_channel(logs: jax.Array) -> jax.Array:
    return stop_gradient(logs.max(tuple(range(logs.ndim - 1)), keepdims=True))


@dataclasses.dataclass(frozen=True)
class Dense(Operator):
    """A matrix applied to the last axis."""

    kind: ClassVar[Kind] = "dense"
    reads_twice = False

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.matmul(x, kernel, precision=lax.Precision.HIGHEST) if any_in_jax([x, kernel]) else x @ kernel

    def norm(self, kernel: jax.Array, *, upper: bool, proved: bool = False) -> jax.Array:
        return matrix_norm(kernel, upper=upper, proved=proved)

    def read_squares(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale, squares = _scaled_squares(x)
        return scale, squares.sum(), squares.sum()

    def log_paths(self, kernel: jax.Array, p: Any, logs: jax.Array) -> jax.Array:
        is_narrow = not any_in_jax([kernel, logs]) and kernel.dtype == np.float32 and p <= 2
        if not is_narrow or abs(finite_or_zero(logs)).max() > _LOG_ROOM_IN_FLOAT64:
            return super().log_paths(kernel, p, logs)
        return safe_log(self.apply(np.abs(kernel, dtype=np.float64) ** p, np.exp(logs)))  # type: ignore[arg-type]

    def identity(self, shape: Shape) -> np.ndarray:
        return np.eye(shape[0], shape[1], dtype=np.float32)

    def smallest_input(self, kernel_shape: Shape) -> Shape:
        return kernel_shape[:1]


@dataclasses.dataclass(frozen=True)
class Embedding(Dense):
    """Looks up rows of the kernel, which is a dense layer on one-hot vectors. It reads their indices.

    Attributes:
      clips: Whether an index out of range reads the nearest row. Otherwise it gives `fill`, or NaN for None.
    """

    clips: bool
    fill: float | None
    kind = "embedding"

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        indices = x.astype(jnp.int32)
        rows = jnp.take(kernel, indices, 0, mode="clip")
        inside = (indices >= 0) & (indices < len(kernel))
        return rows if self.clips else jnp.where(inside[..., None], rows, jnp.nan if self.fill is None else self.fill)

    def input_size(self, shape: Shape, kernel_shape: Shape) -> int:
        return math.prod(shape) * kernel_shape[0]

    def read_squares(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return jnp.ones((), x.dtype), jnp.sum(x >= 0, dtype=x.dtype), jnp.ones((), x.dtype)

    def rows(self, shape: Shape) -> Shape:
        return shape

    def spread_rows(self, rows: jax.Array) -> jax.Array:
        return rows[..., None]

    def without_rows(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.where(rows, -1, abs(x))

    def on_vectors(self) -> Operator:
        return Dense()


@dataclasses.dataclass(frozen=True)
class Conv(Operator):
    """A convolution of [images, *space, channels]."""

    geometry: ConvGeometry
    kind = "conv"

    @property
    def label(self) -> str:
        geometry = self.geometry
        words = ["circular conv" if any(geometry.circular) else "conv"]
        spacings = {
            "stride": geometry.strides,
            "dilation": geometry.kernel_dilation,
            "input dilation": geometry.input_dilation,
        }
        words += [f"{name} {'×'.join(map(str, sizes))}" for name, sizes in spacings.items() if set(sizes) - {1}]
        return ", ".join([*words, f"{self.groups} groups"] if self.groups > 1 else words)

    @property
    def groups(self) -> int:
        return self.geometry.groups

    @functools.cached_property
    def reads_twice(self) -> bool:
        reads = [np.sort(self.geometry.reads(axis), 0) for axis in range(len(self.geometry.input_shape))]
        return any(((taps[1:] == taps[:-1]) & (taps[1:] >= 0)).any() for taps in reads)

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return self.geometry.apply(kernel, x)

    def norm(self, kernel: jax.Array, *, upper: bool, proved: bool = False) -> jax.Array:
        geometry = self.geometry
        if not any_in_jax([kernel]):
            return host_conv_norm(kernel, geometry, upper=upper, proved=proved)  # type: ignore[arg-type, return-value]
        return operator_norm_upper(kernel, geometry, proved=proved) if upper else operator_norm(kernel, geometry)

    def read_squares(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale, squares = _scaled_squares(x)
        energy = squares.reshape(*x.shape[:-1], self.groups, -1).sum(-1)
        by_group = jnp.moveaxis(energy, -1, 0).reshape(-1, *energy.shape[1:-1], 1)
        return scale, energy.sum(), self.spread_rows(by_group).max()

    def spread_rows(self, rows: jax.Array) -> jax.Array:
        ones = jnp.ones((*self.geometry.kernel_shape, 1, 1), rows.dtype)
        return dataclasses.replace(self.geometry, groups=1).apply(ones, rows)

    def identity(self, shape: Shape) -> np.ndarray:
        *taps, inputs, outputs = shape
        kernel = np.zeros(shape, np.float32)
        kernel[tuple((size - 1) // 2 for size in taps)] = np.tile(np.eye(inputs, outputs // self.groups), self.groups)
        return kernel

    def smallest_input(self, kernel_shape: Shape) -> Shape:
        return (1, *self.geometry.input_shape, kernel_shape[-2] * self.groups)


@dataclasses.dataclass(frozen=True)
class Diagonal(Operator):
    """One factor a channel, as a [1, channels] kernel; `channel_shape` broadcasts them against the input."""

    channel_shape: Shape
    kind, is_matrix, reads_twice = "diagonal", False, False

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return x * kernel.reshape(self.channel_shape)

    def norm(self, kernel: jax.Array, *, upper: bool, proved: bool = False) -> jax.Array:
        return xp.where(xp.isfinite(kernel).all((-2, -1)), abs(kernel).max((-2, -1)), np.nan)

    def read_squares(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale, squares = _scaled_squares(x)
        return scale, squares.sum(), squares.max()

    def identity(self, shape: Shape) -> np.ndarray:
        return np.ones(shape, np.float32)

    def smallest_input(self, kernel_shape: Shape) -> Shape:
        return self.channel_shape

    def channels(self, shape: Shape) -> Shape:
        return self.channel_shape

    def spectrum(self, kernel: jax.Array) -> jax.Array:
        return xp.sort(abs(kernel[0]))[::-1]

    def spread(self, by_channel: jax.Array, kernel_shape: Shape) -> jax.Array:
        return by_channel[None]

    def log_paths(self, kernel: jax.Array, p: Any, logs: jax.Array) -> jax.Array:
        return logs + p * safe_log(abs(kernel)).reshape(self.channel_shape)
