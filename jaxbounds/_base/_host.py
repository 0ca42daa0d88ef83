"""One text for two places: NumPy in float64 for values that are known, and JAX for those that are traced."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

Function = TypeVar("Function", bound=Callable[..., Any])


# Asked of nearly every argument of a formula, for which `isinstance` would take longer than the arithmetic.
_PLAIN = {np.ndarray, np.float64, np.float32, np.int32, np.bool, float, int, bool, type(None)}


def any_in_jax(values: Iterable[Any]) -> bool:
    """Whether one of these, or a member of one that is a list or a tuple, is a JAX array."""
    for value in values:
        if type(value) in _PLAIN:
            continue
        if any_in_jax(value) if isinstance(value, list | tuple) else isinstance(value, jax.Array):
            return True
    return False


class _Namespace:
    """NumPy's functions, each of which becomes that of `jax.numpy` when it is given a JAX array."""

    def __getattr__(self, name: str) -> Any:
        on_host, in_jax = getattr(np, name), getattr(jnp, name)
        if isinstance(on_host, type) or not callable(on_host):
            return on_host

        def function(*args: Any, **kwargs: Any) -> Any:
            return (in_jax if any_in_jax(args) else on_host)(*args, **kwargs)

        setattr(self, name, function)
        return function


xp: Any = _Namespace()


def stop_gradient(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if any_in_jax([x]) else x


def jit_in_jax(*static_argnames: str) -> Callable[[Function], Function]:
    """For a function that is written with `xp`: JAX arrays go to its `jit`, and NumPy's raise no warning."""

    def decorate(function: Any) -> Any:
        compiled, quiet = jax.jit(function, static_argnames=static_argnames), np.errstate(all="ignore")(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (compiled if any_in_jax((*args, *kwargs.values())) else quiet)(*args, **kwargs)

        return call

    return decorate


def is_traced(tree: Any) -> bool:
    """Whether a leaf is traced, or the call stands inside `jit`, which traces all that is done with known ones too."""
    has_tracers = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
    return has_tracers or isinstance(jax.device_put(0), jax.core.Tracer)


def as_numpy(array: Any) -> np.ndarray:
    """The whole of a known array. On a CPU it is a view."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: Any) -> Any:
    """The tree with NumPy's arrays, and its floats in float64."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array) or is_key(leaf):
            return leaf
        array = as_numpy(leaf)
        return array if array.dtype.kind in "biu" else array.astype(np.float64, copy=False)

    return jax.tree.map(move, tree)


def to_device(tree: Any, dtype: Any = np.float32) -> Any:
    """The tree as a compiled program would give it: JAX's arrays, with floats of this type. It compiles nothing."""

    def narrow(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.asarray(leaf)
        # Always a copy, since on a CPU the result may share its memory, and the caller's arrays can change.
        return array.astype({"f": dtype, "i": np.int32}.get(array.dtype.kind, array.dtype))

    with np.errstate(over="ignore"):
        return jax.device_put(jax.tree.map(narrow, tree))


def rounded_up(number: Any, dtype: Any) -> Any:
    """The least number of this type that is not below a float64."""
    with np.errstate(over="ignore"):
        number = np.asarray(number, np.float64)
        nearest = number.astype(dtype)
        return np.where(nearest < number, np.nextafter(nearest, np.inf), nearest)


def on_host_if_known(function: Function) -> Function:
    """For light work that is written with `xp`: known JAX arrays go to the host and back, so that nothing compiles."""

    @functools.wraps(function)
    @np.errstate(all="ignore")
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Array)]
        if not arrays or is_traced(arrays):
            return function(*args, **kwargs)
        is_double = any(array.dtype == np.float64 for array in arrays)
        return to_device(function(*to_host(args), **to_host(kwargs)), np.float64 if is_double else np.float32)

    return call  # type: ignore[return-value]
