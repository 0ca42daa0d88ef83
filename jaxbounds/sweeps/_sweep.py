"""Stacking checkpoints, and mapping a function over the stack."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxbounds._base import (
    AXIS,
    SPLIT,
    WHOLE,
    Params,
    Skeleton,
    align_paths,
    as_numpy,
    filtered_jit,
    in_a_row,
    is_key,
    is_on_host,
    is_sharded,
    is_traced,
    listed,
    named_leaves,
    replace_leaves,
    split_arrays,
    whole_number,
    without_mesh,
)


def stack(checkpoints: Iterable[Params]) -> Params:
    """One tree whose leaves have a leading checkpoint axis, with the structure of the first checkpoint.

    Leaves are matched by path, so a restored checkpoint stacks with a live one.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> jb.stack([{"w": jnp.eye(2)}, {"w": jnp.ones((2, 2))}])["w"].shape
      (2, 2, 2)
    """
    if isinstance(checkpoints, Mapping):
        raise ValueError("stack takes a list of parameter trees, not one tree or a dict of them")
    trees = list(checkpoints)
    if not trees:
        raise ValueError("there are no checkpoints to stack")
    columns = {name: [leaf] for name, leaf in named_leaves(trees[0]).items()}
    for number, tree in enumerate(trees[1:], 1):
        given = named_leaves(tree)
        leaves = {ours: given[theirs] for theirs, ours in align_paths(given, columns).items()}
        if leaves.keys() != columns.keys():
            different = sorted(leaves.keys() ^ columns.keys())
            raise ValueError(f"checkpoints 0 and {number} are different trees: only one has {listed(different)}")
        for name, column in columns.items():
            if np.shape(leaves[name]) != np.shape(column[0]):
                raise ValueError(
                    f"leaf '{name}' has shape {np.shape(leaves[name])} in checkpoint {number}, "
                    f"but {np.shape(column[0])} in checkpoint 0"
                )
            column.append(leaves[name])
    return replace_leaves(trees[0], {name: _stacked(column) for name, column in columns.items()})


def _stacked(arrays: list[Any]) -> jax.Array:
    if all(is_on_host(array) and not is_key(array) for array in arrays):
        return jax.device_put(np.stack(arrays))
    return jnp.stack(arrays)


def sweep(fn: Callable[[Params], Any], stacked: Params, *, batch_size: int = 1) -> Any:
    """Applies `fn` to each checkpoint of a stack, in one compiled program and in bounded memory.

    The checkpoints are spread over all devices, of all hosts; with a single one, `observe` spreads its data.
    As with `jax.jit`, a function is compiled once, together with the values that it closes over.

    Called inside `jit`, it leaves placement to the caller.

    Args:
      fn: Any JAX function of one checkpoint.
      stacked: A tree whose arrays have a leading checkpoint axis, as from `stack`. It may be a tuple of such trees,
        to give each checkpoint its own reference, say.
      batch_size: How many checkpoints are computed at once. One is fastest on a CPU; an accelerator gains from more
        when the networks are small.

    Returns:
      What `fn` returns, with a leading checkpoint axis on every array.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> stacked = jb.stack([{"w": scale * jnp.eye(2)} for scale in (1.0, 3.0)])
      >>> jb.sweep(lambda p: p["w"].sum(), stacked).tolist()
      [2.0, 6.0]
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    arrays, skeleton = split_arrays(stacked)
    counts = {array.shape[0] if array.ndim else 0 for array in arrays}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"every leaf of stacked must have the same, non-empty leading axis, but the sizes are {sorted(counts)}; "
            "build it with stack(list_of_params)"
        )
    count = counts.pop()
    # Inside a caller's transformation, placement is the caller's business.
    # So is that of checkpoints which are each spread over the devices already.
    mesh = None if is_traced(arrays) or any(is_sharded(array, 1) for array in arrays) else in_a_row(jax.devices())
    if mesh is None:
        return _compiled(fn)(arrays, skeleton, count, batch_size, None)
    with without_mesh():
        results = _compiled(fn)([_placed(array, mesh) for array in arrays], skeleton, count, batch_size, mesh)
        return results if is_traced(results) else jax.device_put(jax.tree.map(as_numpy, results))


def _placed(array: Any, mesh: Mesh) -> jax.Array:
    """A stack split evenly over the devices, filled up with its last checkpoint; a single one goes to all of them."""
    if is_key(array):
        return jax.random.wrap_key_data(_placed(jax.random.key_data(array), mesh), impl=jax.random.key_impl(array))
    host, count = as_numpy(array), len(array)
    rows = np.minimum(np.arange(1 if count == 1 else mesh.size * math.ceil(count / mesh.size)), count - 1)
    sharding = NamedSharding(mesh, WHOLE if count == 1 else SPLIT)
    return jax.make_array_from_callback((len(rows), *host.shape[1:]), sharding, lambda index: host[rows[index[0]]])  # type: ignore[index]


# Small, since each entry keeps alive whatever data its function closes over.
@functools.lru_cache(maxsize=8)
def _compiled(fn: Callable[[Params], Any]) -> Callable[..., Any]:
    def sweep(arrays: list[jax.Array], skeleton: Skeleton, count: int, batch_size: int, mesh: Mesh | None) -> Any:
        def mapped(arrays: list[jax.Array]) -> Any:
            size = min(batch_size, len(arrays[0]))
            return lax.map(lambda one: fn(skeleton.fill(one)), arrays, batch_size=size if size > 1 else None)

        def gathered(arrays: list[jax.Array]) -> Any:
            return jax.tree.map(lambda part: lax.all_gather(part, AXIS, tiled=True)[:count], mapped(arrays))

        if mesh is None:
            return mapped(arrays)
        if count > 1:
            return jax.shard_map(gathered, mesh=mesh, in_specs=SPLIT, out_specs=WHOLE, check_vma=False)(arrays)
        # A fold that finds this mesh round it shares out its data.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return mapped(arrays)

    return filtered_jit(sweep)
