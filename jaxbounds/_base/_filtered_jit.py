"""`jit` for arguments that mix arrays with options."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds._base._meshes import auto_sharded


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays; hashable if its other leaves are."""

    structure: Any
    others: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(self.structure, [next(remaining) if leaf is None else leaf for leaf in self.others])


def split_arrays(tree: Any) -> tuple[list[Any], Skeleton]:
    leaves, structure = jax.tree.flatten(tree)
    others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return [leaf for leaf in leaves if is_array(leaf)], Skeleton(structure, others)


def filtered_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, tracing the array leaves of the arguments and keeping all other leaves static."""

    def run(arrays: list[Any], skeleton: Skeleton) -> Any:
        args, kwargs = skeleton.fill(arrays)
        return function(*args, **kwargs)

    run.__name__ = getattr(function, "__name__", "run")
    compiled = auto_sharded(jax.jit(run, static_argnums=1))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*split_arrays((args, kwargs)))

    return call


def filtered_shapes(function: Callable[..., Any], *args: Any) -> Any:
    """Like `jax.eval_shape`, for the arguments that `filtered_jit` takes."""
    arrays, skeleton = split_arrays(args)
    return jax.eval_shape(lambda arrays: function(*skeleton.fill(arrays)), arrays)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """For the code of others, which strict promotion would forbid: a user's model, or optax's optimizers."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
