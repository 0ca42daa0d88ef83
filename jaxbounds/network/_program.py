"""A straight-line program as a graph of values: what turns parameters into effective weights."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds._base import floating

_serials = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array in a program: an argument, a constant, or the output of a step.

    Attributes:
      on_input: It depends on the model's input.
      leaves: Paths of the parameter leaves behind it; kept only off the input's path.
      learned: It may depend on the training data: through parameters, module state or batch statistics.
      random: It depends on a random number generator.
    """

    shape: tuple[int, ...]
    dtype: Any
    step: "Step | None" = None
    constant: Any = None
    on_input: bool = False
    leaves: frozenset[str] = frozenset()
    learned: bool = False
    random: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One operation. `function` maps the inputs' arrays to a list of the outputs' arrays."""

    name: str
    function: Callable[..., Sequence[Any]]
    inputs: tuple[Value, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scope: str = ""
    outputs: tuple[Value, ...] = ()
    serial: float = dataclasses.field(default_factory=lambda: next(_serials))

    def produce(self, types: Iterable[Any]) -> tuple[Value, ...]:
        """Makes the outputs, with the shapes and dtypes of `types` and the dependencies of the inputs."""
        on_input = any(value.on_input for value in self.inputs)
        leaves = frozenset() if on_input else frozenset().union(*(value.leaves for value in self.inputs))
        learned = any(value.learned for value in self.inputs)
        random = self.name.startswith(("random_", "threefry", "rng_")) or any(value.random for value in self.inputs)
        self.outputs = tuple(
            Value(tuple(kind.shape), kind.dtype, self, None, on_input, leaves, learned, random) for kind in types
        )
        return self.outputs


def constant(array: Any, *, learned: bool = False) -> Value:
    if not jax.dtypes.issubdtype(getattr(array, "dtype", np.float32), jax.dtypes.prng_key):
        array = np.array(array)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return Value(array.shape, array.dtype, constant=array, learned=learned)


def derive(name: str, function: Callable[..., Any], shape: Sequence[int], *inputs: Value, **options: Any) -> Value:
    """A new floating-point value, computed from others by a JAX function."""
    step = Step(name, lambda *arrays: [function(*arrays)], inputs, options)
    return step.produce([jax.ShapeDtypeStruct(tuple(shape), np.float32)])[0]


def rearranged(weight: Value, order: Sequence[int], shape: Sequence[int]) -> Value:
    """A weight with its axes in this order, and then in this shape."""
    order, shape = tuple(order), tuple(shape)
    return derive("transpose", lambda w: floating(w).transpose(order).reshape(shape), shape, weight, permutation=order)


def steps_behind(values: Iterable[Value], known: Container[Value] = ()) -> list[Step]:
    """The steps that `values` need besides what is `known`, in the order in which the model ran them."""
    found: set[Step] = set()
    pending = list(values)
    while pending:
        step = (value := pending.pop()).step
        if step is not None and step not in found and value not in known:
            found.add(step)
            pending.extend(step.inputs)
    return sorted(found, key=lambda step: step.serial)


def compute(values: Sequence[Value], arguments: Mapping[Value, Any]) -> list[Any]:
    """The arrays of `values`, given those of the arguments, or of any other values, behind them."""
    known = dict(arguments)

    def read(value: Value) -> Any:
        return known.get(value, value.constant)

    for step in steps_behind(values, arguments):
        known.update(zip(step.outputs, step.function(*map(read, step.inputs)), strict=True))
    return [read(value) for value in values]
