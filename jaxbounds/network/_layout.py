"""The parameter tree that a net was traced with, and matching other trees against it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, align_paths, as_array, differences, named_leaves, replace_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaves:
    """The leaves that a network reads, checked and in its own order.

    NumPy's arrays stay on the host, in the types that JAX would give them. Before a loop of compiled calls, move them
    once with `jax.device_put`.
    """

    arrays: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The tree that a network was traced with.

    Attributes:
      used: The type of each leaf that the network reads.
      unused: The paths of the others.
      template: The tree itself, with shapes in place of its arrays.
      trainable: The paths of those that training moves, by the framework's word and by the derivative.
    """

    used: Mapping[str, jax.ShapeDtypeStruct]
    unused: tuple[str, ...]
    template: Params
    trainable: frozenset[str]

    def paths_in(self, given: Collection[str]) -> dict[str, str]:
        """For each of the network's paths, what it is called among `given`."""
        return {ours: theirs for theirs, ours in align_paths(given, [*self.used, *self.unused]).items()}

    def tree(self, arrays: Mapping[str, Any]) -> Params:
        """The traced tree with these arrays at the network's paths, and zeros for its other arrays."""
        kinds = named_leaves(self.template)
        names = self.paths_in(kinds)
        leaves = {names[path]: jnp.asarray(array) for path, array in arrays.items()}
        unread = {name: kind for name, kind in kinds.items() if name not in leaves and not isinstance(kind, float)}
        return replace_leaves(self.template, leaves | {name: _blank(kind) for name, kind in unread.items()})

    def match(self, params: Params, role: str = "params") -> Leaves:
        """Picks the network's leaves out of `params`, or says how the tree differs from the traced one."""
        if isinstance(params, Leaves):
            return params
        given = named_leaves(params)
        paths = self.paths_in(given)
        missing = [name for name in self.used if name not in paths]
        known = {*self.used, *self.unused}
        extra = [theirs for ours, theirs in paths.items() if ours not in known and not isinstance(given[theirs], float)]
        if missing or extra:
            raise ValueError(
                f"{role} does not match the tree that the net was traced with: {differences(missing, extra)}. "
                "Pass a tree of the same model, or trace again."
            )
        return Leaves(tuple(checked_leaf(given[paths[name]], kind, name, role) for name, kind in self.used.items()))


def checked_leaf(leaf: Any, kind: jax.ShapeDtypeStruct, name: str, role: str) -> Any:
    shape = np.shape(leaf)
    if shape != kind.shape:
        stacked = len(shape) == len(kind.shape) + 1 and shape[1:] == kind.shape
        mend = "For stacked checkpoints use sweep or jax.vmap." if stacked else "Trace again for another architecture."
        raise ValueError(f"{role} leaf '{name}' has shape {shape}, but the net was traced with {kind.shape}. {mend}")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(f"{role} leaf '{name}' is only a shape; that suffices for trace, but this needs its values")
    if type(leaf) in (np.ndarray, float) or isinstance(leaf, np.generic):
        leaf = np.asarray(leaf, jnp.result_type(leaf))
    elif not isinstance(leaf, jax.Array):
        leaf = jnp.asarray(as_array(leaf))
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise ValueError(f"{role} leaf '{name}' is complex; only real weights are supported")
    return leaf


def _blank(kind: Any) -> jax.Array:
    dtype: Any = jax.dtypes.canonicalize_dtype(kind.dtype, allow_extended_dtype=True)
    return jnp.zeros(kind.shape, dtype)
