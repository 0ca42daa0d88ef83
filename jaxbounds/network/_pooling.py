"""Max, sum and average pooling, and their gains."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import as_float, finite_or_zero, safe_log
from jaxbounds.network._arithmetic import log_weights
from jaxbounds.network._operations import Centred, Shape

_LONGEST_DENSE_AXIS, _LARGEST_TILE = 512, 9


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of a pooling, with an entry for every axis of its input."""

    input_shape: Shape
    size: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    @classmethod
    def whole(cls, shape: Shape, axes: tuple[int, ...]) -> "Windows":
        """One window that covers these axes."""
        ones = (1,) * len(shape)
        size = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
        return cls(shape, size, ones, ((0, 0),) * len(shape), ones)

    def _starts(self, axis: int) -> np.ndarray:
        low, high = self.padding[axis]
        reach = (self.size[axis] - 1) * self.dilation[axis]
        return np.arange(-low, self.input_shape[axis] + high - reach, self.strides[axis])

    @property
    def output_shape(self) -> Shape:
        return tuple(len(self._starts(axis)) for axis in range(len(self.size)))

    def reads(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Along one axis, the pairs (window, input that it reads)."""
        inputs = self._starts(axis)[:, None] + self.dilation[axis] * np.arange(self.size[axis])
        inside = (inputs >= 0) & (inputs < self.input_shape[axis])
        return np.nonzero(inside)[0], inputs[inside]

    def axis_norm(self, axis: int, weights: np.ndarray) -> float:
        """At least the operator norm of summing along one axis, with a non-negative weight for each window."""
        windows, inputs = self.reads(axis)
        shape = (self.output_shape[axis], self.input_shape[axis])
        entries = np.broadcast_to(weights, shape[:1])[windows]
        if max(shape) > _LONGEST_DENSE_AXIS or np.bincount(inputs, minlength=1).max() <= 1:
            # Schur's test: exact for disjoint windows, and nearly so on a long axis.
            return math.sqrt(np.bincount(windows, entries, 1).max() * np.bincount(inputs, entries, 1).max())
        matrix = np.zeros(shape)
        matrix[windows, inputs] = entries
        return float(np.linalg.norm(matrix, 2))

    def reduce(self, x: jax.Array, identity: float, combine: Callable[..., Any], whole: Callable[..., Any]) -> Any:
        axes = tuple(axis for axis, size in enumerate(self.size) if size > 1)
        if self == Windows.whole(self.input_shape, axes):
            return whole(x, axes, keepdims=True)
        return lax.reduce_window(x, identity, combine, self.size, self.strides, self.padding, None, self.dilation)

    @property
    def are_small_tiles(self) -> bool:
        """Whether they lie side by side, with no padding, and have few entries each."""
        plain = self.size == self.strides and not np.any(self.padding) and set(self.dilation) == {1}
        return plain and math.prod(self.size) <= _LARGEST_TILE

    def sum(self, x: jax.Array) -> jax.Array:
        return self.reduce(x, 0.0, lax.add, jnp.sum)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pool(Centred):
    windows: Windows

    @property
    def axes(self) -> tuple[int, ...]:
        """Those along which it is not the identity."""
        settings = zip(self.windows.size, self.windows.strides, self.windows.padding, strict=True)
        return tuple(axis for axis, (size, stride, padding) in enumerate(settings) if size * stride > 1 or any(padding))

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        top = finite_or_zero(lax.stop_gradient(logs[0].max(self.axes, keepdims=True)))
        return safe_log(self.windows.sum(jnp.exp(logs[0] - top))) + top

    def units(self, units: np.ndarray) -> np.ndarray | None:
        mixes = np.ptp(units, self.axes).any()
        return None if mixes else np.broadcast_to(units.max(self.axes, keepdims=True), self.windows.output_shape)


class MaxPool(_Pool):
    label, max_gain, homogeneous = "max pool", 1.0, True

    @functools.cached_property
    def gain(self) -> float:
        sharing = (
            np.bincount(self.windows.reads(axis)[1], minlength=1).max() for axis in range(len(self.windows.size))
        )
        return math.sqrt(math.prod(sharing))

    def apply(self, *inputs: jax.Array) -> jax.Array:
        x, windows = as_float(inputs[0]), self.windows
        if not windows.are_small_tiles:
            return windows.reduce(x, -np.inf, lax.max, jnp.max)
        pairs = list(zip(windows.output_shape, windows.size, strict=True))
        return _tile_maxima(x[tuple(slice(count * size) for count, size in pairs)].reshape(*itertools.chain(*pairs)))


def _entries(tiles: jax.Array) -> list[jax.Array]:
    """Each place of all tiles. The axes of `tiles` alternate between which tile and where in it."""
    places = itertools.product(*map(range, tiles.shape[1::2]))
    return [tiles[tuple(index for at in place for index in (slice(None), at))] for place in places]


@jax.custom_jvp
def _tile_maxima(tiles: jax.Array) -> jax.Array:
    """On a CPU its derivative is several times as fast as that of `reduce_window`, and breaks ties as that does."""
    return functools.reduce(jnp.maximum, _entries(tiles))


@_tile_maxima.defjvp
def _tile_maxima_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (tiles,), maxima = primals, _tile_maxima(*primals)
    first, within = jnp.zeros(maxima.shape, tiles.dtype), tuple(range(1, tiles.ndim, 2))
    for place, entry in reversed(list(enumerate(_entries(tiles)))):
        first = jnp.where(entry == maxima, place, first)
    places = np.arange(math.prod(tiles.shape[1::2]), dtype=tiles.dtype).reshape(tiles.shape[1::2])
    chosen = jnp.expand_dims(first, within) == np.expand_dims(places, tuple(range(0, tiles.ndim, 2)))
    return maxima, jnp.where(chosen, tangents[0], 0).sum(within)


@dataclasses.dataclass(frozen=True, eq=False)
class SumPool(_Pool):
    """Sums each window and multiplies it by a fixed factor, of the output's rank: 1/count for an average."""

    factor: np.ndarray
    linear = True

    @functools.cached_property
    def gain(self) -> float:
        factor = np.abs(self.factor).astype(np.float64)
        if not factor.any():
            return 0.0
        # Cover the factor by an outer product of one profile an axis. An average's factor is such a product, and
        # the operator is then a Kronecker product, whose norm is the product of its axes' norms.
        cover, norm = np.ones(()), 1.0
        for axis in range(factor.ndim):
            profile = factor.max(tuple(other for other in range(factor.ndim) if other != axis), keepdims=True)
            profile = profile / factor.max()
            cover = cover * profile
            norm *= self.windows.axis_norm(axis, profile.ravel())
        return float(norm * np.max(factor / np.where(cover == 0, 1, cover)))

    @property
    def max_gain(self) -> float:
        shape = self.windows.output_shape
        counts = np.ix_(*(np.bincount(self.windows.reads(axis)[0], minlength=size) for axis, size in enumerate(shape)))
        return float(functools.reduce(np.multiply, counts, np.abs(self.factor)).max())

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.factor,)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return super().log_paths(p, *logs) + log_weights(self.factor, p, logs[0])

    @property
    def label(self) -> str:
        return "sum pool" if (self.factor == 1).all() else "average pool"

    def apply(self, *inputs: jax.Array) -> jax.Array:
        x = as_float(inputs[0])
        return self.windows.sum(x) * self.factor.astype(x.dtype)
