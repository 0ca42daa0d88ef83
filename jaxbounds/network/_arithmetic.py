"""The operations that compute new numbers, entry by entry."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_float, log_add, safe_log, xp
from jaxbounds.network._operations import Centred, Operation, Shape
from jaxbounds.network._program import Value


def log_weights(fixed: np.ndarray, p: float, like: jax.Array) -> jax.Array:
    return p * safe_log(np.abs(fixed)).astype(like.dtype)


@dataclasses.dataclass(frozen=True)
class Activation(Operation):
    name: str
    function: Callable[[jax.Array], jax.Array]
    slope: float
    at_zero: float
    homogeneous: bool = False
    odd: bool = False

    @property
    def gain(self) -> float:
        return self.slope

    max_gain = gain

    @property
    def label(self) -> str:
        return self.name

    @functools.cached_property
    def keeps_one_sign(self) -> bool:
        """Whether it is positive everywhere, as a sigmoid is, or negative everywhere."""
        if not self.at_zero:
            return False
        with jax.ensure_compile_time_eval():
            return bool((np.asarray(self.function(jnp.linspace(-32, 32, 257))) * self.at_zero >= 0).all())

    def offset(self, shape: Shape) -> float:
        return abs(self.at_zero) * math.sqrt(math.prod(shape))

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return self.function(as_float(inputs[0]))

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return logs[0]

    def units(self, units: np.ndarray) -> np.ndarray | None:
        return units if self.homogeneous else None


@dataclasses.dataclass(frozen=True, eq=False)
class Scale(Centred):
    """Multiplies by a fixed array."""

    factor: np.ndarray
    linear = True

    @property
    def gain(self) -> float:
        return float(np.abs(self.factor).max())

    max_gain = gain

    @property
    def label(self) -> str:
        return f"× {self.factor.item():.4g}" if self.factor.size == 1 else "× constant"

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.factor,)

    def apply(self, *inputs: jax.Array) -> jax.Array:
        x = as_float(inputs[0])
        return x * self.factor.astype(x.dtype)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return logs[0] + log_weights(self.factor, p, logs[0])

    def units(self, units: np.ndarray) -> np.ndarray | None:
        return units


@dataclasses.dataclass(frozen=True, eq=False)
class Shift(Operation):
    """Adds a fixed array."""

    amount: np.ndarray
    label, gain, max_gain, linear = "+ constant", 1.0, 1.0, True

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.amount,)

    def offset(self, shape: Shape) -> float:
        return float(np.linalg.norm(np.broadcast_to(self.amount.astype(np.float64), shape).ravel()))

    def apply(self, *inputs: jax.Array) -> jax.Array:
        x = as_float(inputs[0])
        return x + self.amount.astype(x.dtype)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return log_add(logs[0], log_weights(_finite_part(self.amount), p, logs[0]))


@dataclasses.dataclass(frozen=True, eq=False)
class Bias(Centred):
    """Adds learned numbers that belong to no layer: a class token, a table of positions, or a bias by itself.

    What it adds depends on the weights, so it is no part of `offset`: `log_radii` must be given its size.
    """

    name: str
    amount: Value
    gain, max_gain, linear = 1.0, 1.0, True

    @property
    def label(self) -> str:
        return f"+ {self.name}"

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.amount,)

    def apply(self, *inputs: jax.Array) -> jax.Array:
        dtype = np.result_type(*(as_float(array).dtype for array in inputs))
        return inputs[0].astype(dtype) + inputs[1].astype(dtype)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return log_add(logs[0], p * safe_log(abs(logs[1])))


@dataclasses.dataclass(frozen=True, eq=False)
class Mask(Operation):
    """Puts one fixed number, often −inf, in place of the entries that are not `kept`."""

    kept: np.ndarray
    fill: float
    label, gain, max_gain, linear = "mask", 1.0, 1.0, True

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        return (self.kept,)

    def offset(self, shape: Shape) -> float:
        return abs(self.fill) * math.sqrt(math.prod(shape) * (~self.kept).mean()) if not self.kept.all() else 0.0

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return jnp.where(self.kept, as_float(inputs[0]), self.fill)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return xp.where(self.kept, logs[0], log_weights(_finite_part(np.array(self.fill)), p, logs[0]))


def _finite_part(fixed: np.ndarray) -> np.ndarray:
    """An entry of −inf rules a class out, and starts no path."""
    return np.where(np.isneginf(fixed), 0, fixed)


class Add(Centred):
    label, gain, max_gain, linear = "add", 1.0, 1.0, True

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, map(as_float, inputs))

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return log_add(*logs)
