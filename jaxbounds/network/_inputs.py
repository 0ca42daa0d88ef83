"""The inputs that a net was traced with, and matching other inputs against them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_array, check_shape, differences, floating, path_name, would_wrap, xp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundle:
    """The arrays of a pytree of inputs, checked and in the net's order. Like one array, it has a length and rows."""

    arrays: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: Any) -> "Bundle":
        return Bundle(tuple(array[rows] for array in self.arrays))


Examples = Any
"""Checked inputs: one array, or a `Bundle`."""


def entries_of(x: Examples) -> int:
    """How many numbers one example has."""
    return sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(x))


def as_rows(x: Examples) -> jax.Array:
    """A row for each example, which holds all its numbers."""
    rows = [floating(array).reshape(len(x), -1) for array in jax.tree.leaves(x)]
    return rows[0] if len(rows) == 1 else xp.concatenate([row.astype(rows[0].dtype) for row in rows], 1)


def input_tree(x: Any) -> Any:
    """Inputs as JAX can go through them: any mapping becomes a dict, and tensors and lists of numbers arrays."""

    def is_leaf(part: Any) -> bool:
        return isinstance(part, list) and not any(hasattr(item, "shape") for item in jax.tree.leaves(part[:1]))

    def convert(part: Any) -> Any:
        if isinstance(part, Mapping):
            return input_tree(dict(part))
        return as_array(part)

    return jax.tree.map(convert, x, is_leaf=is_leaf)


def named_inputs(x: Any) -> dict[str, Any]:
    """The arrays of an `input_tree` by path, once they are known to hold numbers for the same examples."""
    arrays = {path_name(path): array for path, array in jax.tree.leaves_with_path(x)}
    for path, array in arrays.items():
        real = jnp.issubdtype(array.dtype, jnp.number) and not jnp.issubdtype(array.dtype, jnp.complexfloating)
        if not real and array.dtype != bool:
            raise ValueError(f"{_called(path)} must hold real numbers, not {array.dtype}")
        if would_wrap(array):
            raise ValueError(
                f"{_called(path)} holds whole numbers beyond 32 bits, which JAX would wrap round to others; convert "
                "them to floats"
            )
        if not array.shape:
            raise ValueError(f"{_called(path)} must be an array of numbers with a leading batch axis, not one number")
    if len({array.shape[0] for array in arrays.values()}) != 1:
        sizes = ", ".join(f"{path} has {array.shape[0]}" for path, array in arrays.items())
        raise ValueError(f"every array of x must have the same number of examples, but {sizes or 'x has no arrays'}")
    return arrays


def _called(path: str) -> str:
    return f"input '{path}'" if path else "x"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a network reads of one example.

    Attributes:
      kinds: The type of each array, without the batch axis, by path.
      structure: The pytree that holds them.
    """

    kinds: Mapping[str, jax.ShapeDtypeStruct]
    structure: Any

    @property
    def is_array(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.structure)

    def bundle(self, arrays: Any) -> Examples:
        return arrays[0] if self.is_array else Bundle(tuple(arrays))

    def tree(self, x: Examples) -> Any:
        """Checked inputs, as the model takes them."""
        return jax.tree.unflatten(self.structure, jax.tree.leaves(x))

    def match(self, x: Any) -> Examples:
        """Checks inputs against the traced ones. Arrays on the host stay there."""
        if isinstance(x, Bundle):
            return x
        is_stack = self.is_array and isinstance(x, list | tuple)
        given = named_inputs(np.asarray(list(map(as_array, x))) if is_stack else input_tree(x))
        if self.is_array and "" not in given:
            raise ValueError(f"x holds {', '.join(given)}, but the net was traced with one array; trace again")
        missing, extra = [p for p in self.kinds if p not in given], [p for p in given if p not in self.kinds]
        if missing or extra:
            fault = "it is one array" if "" in given else differences(missing, extra)
            raise ValueError(
                f"x does not match the inputs that the net was traced with ({', '.join(self.kinds)}): {fault}"
            )
        for path, kind in self.kinds.items():
            if given[path].shape[0] == 0:
                raise ValueError("the sample is empty: x has no examples")
            fault = (
                f"{_called(path)} has shape {{shape}}, but the net was traced for a batch of examples of shape "
                f"{kind.shape}. Reshape x, or trace again: a layer's norm depends on the size of its input."
            )
            check_shape(given[path], (None, *kind.shape), fault)
        return self.bundle([given[path] for path in self.kinds])
