"""Compiles a function of `Weights` without the statistics that it asks for, which it is handed as plain values."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import filtered_jit, filtered_shapes, split_arrays
from jaxbounds.extend._weights import Weights
from jaxbounds.network import Kernels


class Staged:
    """`function(weights, arguments)` for known weights. Any `Weights` among the arguments are references."""

    def __init__(self, function: Callable[[Weights, dict[str, Any]], Any]) -> None:
        def run(kernels: Kernels, arguments: Mapping[str, Any], known: Sequence[Any] = ()) -> tuple[Any, Any]:
            # With `jit` disabled they would be NumPy's.
            kernels, known = jax.tree.map(jnp.asarray, (kernels, known))
            weights = Weights(kernels)
            arguments = {name: Weights(v) if isinstance(v, Kernels) else v for name, v in arguments.items()}
            family = _family(weights, arguments)
            for member, statistics in zip(family, known, strict=False):
                member.statistics.update(statistics)
            return function(weights, arguments), [member.statistics for member in family]

        self._asking = filtered_jit(run)
        self._answered = filtered_jit(lambda *arguments: run(*arguments)[0])

    def __call__(self, weights: Weights, arguments: Mapping[str, Any]) -> Any:
        plain = _plain(weights, arguments)
        asked = zip(_family(weights, arguments), filtered_shapes(self._asking, *plain)[1], strict=True)
        return self._answered(*plain, [_found(member, kinds) for member, kinds in asked])

    def shapes(self, weights: Weights, arguments: Mapping[str, Any]) -> Any:
        """Those of the result. Nothing is computed or compiled."""
        return filtered_shapes(self._asking, *_plain(weights, arguments))[0]

    def program(self, weights: Weights, arguments: Mapping[str, Any]) -> str:
        """The text of all that the result depends on, statistics included."""
        arrays, skeleton = split_arrays(_plain(weights, arguments))
        return jax.jit(lambda arrays: self._asking(*skeleton.fill(arrays))[0]).lower(arrays).as_text()


def _plain(weights: Weights, arguments: Mapping[str, Any]) -> tuple[Kernels, dict[str, Any]]:
    return weights._kernels, {name: v._kernels if isinstance(v, Weights) else v for name, v in arguments.items()}


def _family(weights: Weights, arguments: Mapping[str, Any]) -> list[Kernels]:
    """The weights, and each reference with its difference from them."""
    references = [arguments[name] for name in sorted(arguments) if isinstance(arguments[name], Weights)]
    return [member._kernels for member in (weights, *references, *map(weights.minus, references))]


def _found(member: Kernels, kinds: Mapping[Any, Any]) -> Any:
    def typed(statistic: Any, options: Any) -> Any:
        found = member.find(statistic, *options)
        with np.errstate(over="ignore"):
            return jax.tree.map(lambda array, kind: np.asarray(array, kind.dtype), found, kinds[statistic, options])

    return collections.OrderedDict((key, typed(*key)) for key in kinds)
