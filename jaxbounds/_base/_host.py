"""One text for two places: NumPy in float64 for values that are known, and JAX for those that are traced."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def any_in_jax(values: Iterable[Any]) -> bool:
    """Whether one of these, or a member of one that is a list or a tuple, is a JAX array."""
    return any(
        any_in_jax(value) if isinstance(value, list | tuple) else isinstance(value, jax.Array)
        for value in values
        if not isinstance(value, np.ndarray | np.generic | float | int)
    )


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


def jit_in_jax(function: Function, *static_argnames: str) -> Function:
    """For a function that is written with `xp`: JAX arrays go to its `jit`, and NumPy's raise no warning."""
    compiled = jax.jit(function, static_argnames=static_argnames)
    quiet = np.errstate(all="ignore")(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (compiled if any_in_jax(args) else quiet)(*args, **kwargs)

    return call  # type: ignore[return-value]
