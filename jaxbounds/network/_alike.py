"""One function on many arrays, so that compilation grows with their distinct shapes and not with their number."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import any_in_jax, filtered_jit, is_array, is_traced, to_host, xp

Item = tuple[Any, ...]
"""The arguments of one call: settings and arrays."""

# To copy a larger array into a stack, only to read it once, costs more than to compile for it alone.
_LARGEST_STACKED = 2**19


def on_each(function: Callable[..., Any], items: Sequence[Item]) -> list[Any]:
    """`function(*item)` for each item, for a function that costs little and gives an array like its own."""
    if not (any_in_jax(items) and is_traced(items)):
        return [known_call(function, item) for item in items]
    found: dict[int, jax.Array] = {}
    for members, results in _stacked(function, items, _LARGEST_STACKED):
        found |= dict(zip(members, jnp.unstack(results), strict=True))
    return [found[index] for index in range(len(items))]


def figures(function: Callable[..., Any], items: Sequence[Item], *, cheap: bool = False) -> Any:
    """`function(*item)` for each item, as one array. It gives a number or a row; short rows are filled with zeros.

    Known arrays give NumPy's float64. Traced ones that are alike are stacked, unless the function is `cheap` and
    they are large.
    """
    if any_in_jax(items) and is_traced(items):
        members, parts = zip(*_stacked(function, items, _LARGEST_STACKED if cheap else math.inf), strict=True)
        order = np.argsort(np.concatenate(members)).astype(np.int32)
    else:
        parts = tuple(np.asarray(part)[None] for part in to_host([known_call(function, item) for item in items]))
        order = np.arange(len(items), dtype=np.int32)
    if parts[0].ndim == 2:
        longest = max(part.shape[1] for part in parts)
        parts = tuple(xp.pad(part, ((0, 0), (0, longest - part.shape[1]))) for part in parts)
    joined = xp.concatenate(parts)
    return joined if (np.diff(order) > 0).all() else joined[order]


def known_call(function: Callable[..., Any], item: Item) -> Any:
    """In NumPy for arrays on the host. Others go to a kernel that is compiled once for each shape, whatever the net."""
    return (_compiled(function) if any_in_jax(item) else function)(*item)


_compiled = functools.lru_cache(maxsize=64)(filtered_jit)


def _stacked(function: Callable[..., Any], items: Sequence[Item], largest: float) -> list[tuple[list[int], jax.Array]]:
    """The results of each group of items that are alike, along a first axis, with the items' indices."""

    def of_group(members: list[int]) -> jax.Array:
        first = items[members[0]]
        columns = {i: [items[member][i] for member in members] for i, part in enumerate(first) if is_array(part)}

        def of_one(arrays: dict[int, jax.Array]) -> jax.Array:
            return function(*(arrays.get(place, part) for place, part in enumerate(first)))

        if len(members) == 1:
            return jnp.asarray(of_one({place: jnp.asarray(only) for place, (only,) in columns.items()}))[None]
        return jax.vmap(of_one)({place: _stack(column) for place, column in columns.items()})

    groups = collections.defaultdict(list)
    for index, item in enumerate(items):
        kind = tuple((part.shape, part.dtype) if is_array(part) else part for part in item)
        groups[index if any(is_array(part) and np.size(part) > largest for part in item) else kind].append(index)
    return [(members, of_group(members)) for members in groups.values()]


_stack = jax.jit(jnp.stack)
