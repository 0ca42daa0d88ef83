"""Reading the values of a program that depend on neither the input nor the parameters."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import without_mesh
from jaxbounds.network import Step, Value, compute, steps_behind
from jaxbounds.tracing._casts import widened

MOVES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "rev", "split", "unstack", "concatenate"}
MOVES |= {"stack", "pad", "gather", "dynamic_slice", "tile"}
"""The steps that only put entries in other places."""


def is_fixed(value: Value) -> bool:
    return not value.on_input and not value.learned


def is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def undecorated(value: Value) -> Value:
    """The value from which this one was only broadcast or cast to a float."""
    while value.step is not None and (
        value.step.name == "broadcast_in_dim" or (value.step.name == "convert_element_type" and is_float(value))
    ):
        value = value.step.inputs[0]
    return value


def varying_shape(value: Value) -> tuple[int, ...]:
    """The shape with 1 on each axis along which the value was only repeated."""
    step = value.step
    if step is not None and step.name in ("convert_element_type", "round_to"):
        return varying_shape(step.inputs[0])
    if step is None or step.name != "broadcast_in_dim":
        return value.shape
    sizes = dict(zip(step.options["broadcast_dimensions"], varying_shape(step.inputs[0]), strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(value.shape)))


def array_of(value: Value) -> np.ndarray:
    """A fixed value's array, with each axis along which it does not vary cut to size 1."""
    root = undecorated(value)
    if root.constant is not None and math.prod(root.shape) == 1:
        array = np.reshape(root.constant, (1,) * len(value.shape))
    else:
        (array,) = fixed_arrays([value], {})
    array = collapsed(array)
    return array.astype(np.float64) if is_float(value) else array


def fixed_arrays(values: Sequence[Value], arguments: Mapping[Value, Any]) -> list[np.ndarray]:
    """`compute`, at once and on the host. Counts start in NumPy, as constants do, so that little is compiled."""
    counts = {step.outputs[0]: _iota(step) for step in steps_behind(values, arguments) if step.name == "iota"}
    with jax.ensure_compile_time_eval(), without_mesh():
        return list(map(np.asarray, compute(values, {**counts, **arguments})))


def _iota(step: Step) -> np.ndarray:
    (result,) = step.outputs
    counts = np.indices(result.shape, sparse=True)[step.options["dimension"]]
    return np.broadcast_to(counts.astype(widened(result.dtype)), result.shape)


def collapsed(array: np.ndarray) -> np.ndarray:
    """The array with each axis along which it does not vary cut to size 1."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        # An attention mask is repeated for every head, and those copies are never made.
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array


def number_of(value: Value) -> float | None:
    """The number in every entry of a fixed value, or None if there is no such number."""
    if not is_fixed(value) or value.random:
        return None
    array = array_of(value)
    return float(array.item()) if array.size == 1 else None


def is_root(step: Step) -> bool:
    """Whether a step takes a square root or its reciprocal, as every normalization does."""
    return step.name in ("rsqrt", "sqrt") or (step.name == "pow" and number_of(step.inputs[1]) in (0.5, -0.5))


def readers_of(steps: Iterable[Step]) -> dict[Value, list[Step]]:
    readers = collections.defaultdict(list)
    for step in steps:
        for value in step.inputs:
            readers[value].append(step)
    return readers
