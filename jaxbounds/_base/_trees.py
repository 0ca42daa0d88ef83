"""Parameter trees by path, so that neither key order nor container type matters."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

Params = Any
"""Any pytree of arrays: a dict, linen variables, an NNX state or an Equinox module."""


def path_name(path: tuple[Any, ...]) -> str:
    """A leaf's path as `a/0/b`. The `value` level that NNX wraps round each array is dropped."""
    parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
    if len(parts) > 1 and parts[-1] in ("value", "raw_value"):
        parts.pop()
    return "/".join(parts)


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is numbers that can vary between checkpoints, rather than an option or a function."""
    return isinstance(leaf, float) or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


def _array_in(leaf: Any) -> Any:
    """A mutable array holds a plain one. So does a Keras variable, which gives its dtype as text."""
    mutable: Any = getattr(jax, "Ref", ())
    if isinstance(leaf, mutable):
        return leaf[...]
    return leaf.value if isinstance(getattr(leaf, "dtype", None), str) else leaf


def named_leaves(tree: Params) -> dict[str, Any]:
    """The weights of a tree by path, in flattening order."""
    leaves = [(path_name(path), _array_in(leaf)) for path, leaf in jax.tree.leaves_with_path(tree) if is_weight(leaf)]
    named = dict(leaves)
    if len(named) < len(leaves):
        names = [name for name, _ in leaves]
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two leaves of the parameter tree have the path '{twice}'; rename one of them")
    return named


def replace_leaves(tree: Params, leaves: Mapping[str, Any]) -> Params:
    """The tree with the leaves at these paths replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), tree)


def align_paths(given: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """Maps given paths to expected ones, allowing for linen's `params` level on one side only."""
    renamings = (
        {name: name for name in given},
        {name: f"params/{name}" for name in given},
        {name: name.removeprefix("params/") for name in given},
    )
    return max(renamings, key=lambda renaming: len(set(renaming.values()) & set(expected)))
