"""What an operation between layers must know, and the operations that only move entries. Each acts on one example."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import UnsupportedError, log_sum, xp
from jaxbounds.network._program import Step, Value

Shape = tuple[int, ...]


class Operation(abc.ABC):
    """A node's function f. A new kind is one subclass, which cannot be built until it has every rule.

    Attributes:
      linear: Whether f is linear, up to a constant.
      joining_power: The p for which f's input is as long as the ℓ_p norm of its arguments' lengths, at most.
    """

    linear: ClassVar[bool] = False
    joining_power: ClassVar[int] = 1

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """What a printed network shows; empty for operations that only rearrange."""

    @property
    @abc.abstractmethod
    def gain(self) -> float:
        """The Lipschitz constant in ℓ₂, in each argument."""

    @property
    @abc.abstractmethod
    def max_gain(self) -> float:
        """The same in ℓ∞."""

    @abc.abstractmethod
    def offset(self, shape: Shape) -> float:
        """‖f(0)‖₂, for an output of this shape."""

    @abc.abstractmethod
    def apply(self, *inputs: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        """ln Σ Π|w|^p over the paths that end at each output, from the same for each input and from its `reads`."""

    def units(self, units: np.ndarray) -> np.ndarray | None:
        """The unit behind each output, from that behind each input. None unless f commutes with scaling units."""
        return None

    @property
    def homogeneous(self) -> bool:
        """Whether f(c·x) = c·f(x) for c > 0, up to a constant."""
        return self.linear

    @property
    def reads(self) -> tuple[Value, ...]:
        """Values of the weight program, which `apply` is given after the inputs."""
        return ()

    @property
    def constants(self) -> tuple[np.ndarray, ...]:
        """The fixed arrays that f holds."""
        return ()


class Centred(Operation):
    """An operation that maps 0 to 0."""

    def offset(self, shape: Shape) -> float:
        return 0.0


class Rearrangement(Centred):
    """Moves each entry to one place, so that its one `apply` serves for numbers, paths and units alike."""

    label, gain, max_gain, linear = "", 1.0, 1.0, True

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return self.apply(*logs)

    def units(self, units: np.ndarray) -> np.ndarray | None:
        return np.asarray(self.apply(units))  # type: ignore[arg-type]


class Identity(Rearrangement):
    """Stands at the first node."""

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Affine(Identity):
    """Marks the place of the layer of this index. Its rules depend on the weights, and are its operator's."""

    layer: int


@dataclasses.dataclass(frozen=True)
class Part(Rearrangement):
    """One array of an input that is a pytree."""

    index: int

    def apply(self, *inputs: Any) -> jax.Array:
        return inputs[0].arrays[self.index]


@dataclasses.dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return inputs[0].reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Transpose(Rearrangement):
    order: tuple[int, ...]

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return inputs[0].transpose(self.order)


@dataclasses.dataclass(frozen=True)
class Concat(Rearrangement):
    axis: int
    label, joining_power = "concatenate", 2

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return xp.concatenate(inputs, self.axis)


@dataclasses.dataclass(frozen=True, eq=False)
class Take(Centred):
    """Picks entries along each axis, where index −1 gives a zero: slices, pads, flips and repeats."""

    indices: tuple[np.ndarray, ...]
    max_gain, linear = 1.0, True

    @property
    def gain(self) -> float:
        return math.sqrt(math.prod(int(np.bincount(index[index >= 0], minlength=1).max()) for index in self.indices))

    @property
    def label(self) -> str:
        if self.gain > 1:
            return "repeat"
        return "pad" if any((index < 0).any() for index in self.indices) else "slice"

    def apply(self, *inputs: jax.Array, fill: float = 0) -> jax.Array:
        x = inputs[0]
        for axis, index in enumerate(self.indices):
            size = x.shape[axis]
            if not np.array_equal(index, np.arange(size)):
                x = jnp.take(x, np.where(index < 0, size, index).astype(np.int32), axis, mode="fill", fill_value=fill)
        return x

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return self.apply(*logs, fill=-math.inf)

    def units(self, units: np.ndarray) -> np.ndarray | None:
        # A padded zero may count as any unit's: here, as that of the first entry along the axis.
        return units[np.ix_(*(np.maximum(index, 0) for index in self.indices))]


@dataclasses.dataclass(frozen=True)
class Sort(Centred):
    """Sorts along an axis, as GroupSort does. Sorting two vectors never moves them apart, in any ℓ_p norm."""

    axis: int
    label, gain, max_gain, homogeneous = "sort", 1.0, 1.0, True

    def apply(self, *inputs: jax.Array) -> jax.Array:
        return jnp.sort(inputs[0], self.axis)

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        return xp.expand_dims(log_sum(logs[0], self.axis), self.axis)

    def units(self, units: np.ndarray) -> np.ndarray | None:
        return None if np.ptp(units, self.axis).any() else units


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque(Operation):
    """An output of a step that can be run, but of which nothing else is known.

    Attributes:
      kind: The construct that the step belongs to, such as "attention", where that can be told.
    """

    step: Step
    output: int
    kind: str
    gain = max_gain = math.inf

    @property
    def label(self) -> str:
        return f"{self.kind} ({self.step.name})" if self.kind else self.step.name

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(value for value in self.step.inputs if not value.on_input)

    def offset(self, shape: Shape) -> float:
        return math.inf

    def apply(self, *inputs: jax.Array) -> jax.Array:
        flows, weights = iter(inputs), iter(inputs[len(inputs) - len(self.reads) :])
        return self.step.function(*(next(flows if v.on_input else weights) for v in self.step.inputs))[self.output]

    def log_paths(self, p: float, *logs: jax.Array) -> jax.Array:
        raise UnsupportedError(f"no paths are known through {self.label}")
