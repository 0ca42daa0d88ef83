"""One checkpoint as a tree, or an array at a time."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Params, is_weight, named_leaves, path_name, replace_leaves
from jaxbounds._io import MAX_BYTES, reading
from jaxbounds.checkpoints._find import last_step
from jaxbounds.checkpoints._keys import Key, split_name
from jaxbounds.checkpoints._match import locate
from jaxbounds.checkpoints._read import Tensor, read_leaves, typed
from jaxbounds.checkpoints._state import model_leaves
from jaxbounds.checkpoints._steps import natural_order
from jaxbounds.checkpoints._subtree import subtree_leaves


def load(
    path: str | os.PathLike[str], *, like: Params = None, subtree: str | None = None, max_bytes: int = MAX_BYTES
) -> Params:
    """Reads a model's variables from an Orbax, Flax msgpack, safetensors or npz checkpoint.

    The checkpoint may be a whole training state, and may have been saved sharded over other devices or replicated
    by `jax.pmap`. Leaves are matched by path and come back as NumPy arrays of the saved type.

    `a/0/b`, `a.0.b` and `['a'][0]['b']` are the same path. Linen's `params` level is optional, and NNX's last level,
    `value`, is ignored. The trees of an Orbax `Composite` lie under their items' names. Naming a safetensors index or
    any shard reads them all, and a missing shard is an error. NumPy saves most float8 types as untyped bytes, which
    take their type from `like`.

    - Beside `ema_params` or `best_params`, `params` is read unless `subtree` says otherwise.
    - A subtree without batch statistics takes `ema_batch_stats` if there is one, and otherwise the model's own.
    - These are errors: copies for `pmap` that differ; paths found only inside optimiser state or an average; two
      models, such as `student/params` and `teacher/params`; other shapes or layers; and batch statistics that `like`
      lacks, without which it would be another function.

    Without `like`, a training state gives the model's variables, as in `{"params": …, "batch_stats": …}`, and any other
    checkpoint comes back whole. A layer may be called `v`, `m` or `mu`: an array is taken for a moment or an average
    only if it also repeats a path of the model.

    Args:
      path: A checkpoint, or the folder of one run, of which the last step is read.
      like: A tree of arrays or shapes, whose structure the result takes. Without it the result is nested
        dictionaries, less any optimiser state.
      subtree: Look only below this path, such as "ema_params". Collections of `like` that it lacks, such as batch
        statistics, are taken from beside it.
      max_bytes: Refuse a checkpoint larger than this; 16 GiB by default.

    Returns:
      The tree.

    Raises:
      ValueError: The checkpoint is missing, damaged, too large or a pickle, or it does not match `like`.

    Examples:
      >>> import tempfile, numpy as np
      >>> from jaxbounds import checkpoints
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     np.savez(f"{folder}/state.npz", **{"step": 7, "params/w": [1.0, 2.0], "opt_state/mu/w": [0.0, 0.0]})
      ...     checkpoints.load(f"{folder}/state.npz", like={"w": np.zeros(2)})
      {'w': array([1., 2.])}
    """
    path = last_step(path)
    return _model_in(path, read_leaves(path, max_bytes), like, subtree)


def lazy_leaves(path: Any, subtree: str | None, max_bytes: int) -> dict[str, Any]:
    """The leaves of `load`, in the order of their names, for `read_leaf`. Only local safetensors are lazy."""
    leaves = named_leaves(_model_in(path, read_leaves(path, max_bytes, lazy=True), None, subtree))
    return {name: leaves[name] for name in sorted(leaves, key=natural_order)}


def read_leaf(name: str, leaf: Any, max_bytes: int) -> np.ndarray:
    if not isinstance(leaf, Tensor):
        return typed(name, leaf, None)
    with reading(leaf.file):
        return leaf.read(max_bytes)


def _model_in(path: Any, leaves: Mapping[str, Any], like: Params, subtree: str | None) -> Params:
    try:
        leaves = subtree_leaves(leaves, subtree, wanted=named_leaves(like))
        return nested(model_leaves(leaves)) if like is None else shaped_like(leaves, like)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def is_random_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def shaped_like(leaves: Mapping[str, np.ndarray], like: Params) -> Params:
    """`like` with the checkpoint's leaves. Its Python numbers and random state stay if the checkpoint has none."""
    ours = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
    ours = {name: leaf for name, leaf in ours.items() if is_weight(leaf) or isinstance(leaf, int)}
    required = {
        name: leaf.shape
        for name, leaf in ours.items()
        if hasattr(leaf, "shape") and not is_random_key(leaf) and "rngs" not in split_name(name)
    }
    found = locate(leaves, required, [name for name in ours if name not in required])
    for name, array in found.items():
        if is_random_key(ours[name]):
            kind = jax.random.key_impl(ours[name]) if isinstance(ours[name], jax.Array) else None
            found[name] = jax.random.wrap_key_data(array, impl=kind)
        elif not hasattr(ours[name], "shape") and not array.shape:
            found[name] = array.item()
        else:
            found[name] = typed(name, array, getattr(ours[name], "dtype", None))
    return replace_leaves(like, found)


def nested(leaves: Mapping[Key, Any]) -> Params:
    if () in leaves and len(leaves) == 1:
        return leaves[()]
    tree: dict[str, Any] = {}
    for key, leaf in sorted(leaves.items(), key=lambda item: -len(item[0])):
        node = tree
        for part in key[:-1]:
            node = node.setdefault(part, {})
        # An array that shares its path with a subtree had a last level called `value`.
        if not key or key[-1] in node:
            node, key = node[key[-1]] if key else node, ("value",)
        node[key[-1]] = leaf
    return tree
