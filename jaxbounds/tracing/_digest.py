"""What tells one traced function from another."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds.network import Step, Value, steps_behind
from jaxbounds.tracing._flatten import flatten
from jaxbounds.tracing._jaxprs import subprograms

# Options that differ between processes or devices, and do not change what a step computes.
_INCIDENTAL = {"sharding", "out_sharding"}


def options_text(step: Step) -> str:
    return str(sorted((key, str(option)) for key, option in step.options.items() if key not in _INCIDENTAL))


def numbers_in(array: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def digest(output: Value, arguments: Sequence[Value], extra: object) -> str:
    """A hash of everything that decides the function: steps, options, shapes and the constants' bytes."""
    hasher = hashlib.sha256(repr(extra).encode())
    numbers = {value: number for number, value in enumerate(arguments)}

    def add_array(array: Any) -> None:
        array = numbers_in(array)
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())

    def add_nested_constants(options: Mapping[str, Any]) -> None:
        for program in subprograms(options):
            for array in getattr(program, "consts", ()):
                add_array(array)
            for equation in getattr(program, "jaxpr", program).eqns:
                add_nested_constants(equation.params)

    def add_reference(value: Value) -> None:
        if value not in numbers:
            numbers[value] = len(numbers)
            if value.constant is not None:
                add_array(value.constant)
        hasher.update(f"#{numbers[value]}{value.shape}{value.dtype}{value.learned}".encode())

    for step in steps_behind([output]):
        hasher.update(f"{step.name}{options_text(step)}".encode())
        add_nested_constants(step.options)
        for value in (*step.inputs, *step.outputs):
            add_reference(value)
    add_reference(output)
    return hasher.hexdigest()


def function_digest(function: Callable[..., Any], kinds: Sequence[Any], extra: object = None) -> str:
    """The `digest` of a function of arrays of these types, with one output."""
    arguments = [Value(tuple(kind.shape), kind.dtype, on_input=True) for kind in kinds]
    return digest(flatten(lambda *arrays: [function(*arrays)], arguments)[0], arguments, extra)
