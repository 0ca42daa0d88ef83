"""The effective weights of a checkpoint, of a reference, and of their difference, with what is known of them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import (
    Params,
    Status,
    UnsupportedError,
    any_in_jax,
    as_numpy,
    filtered_jit,
    flag,
    floating,
    is_key,
    is_sharded,
    is_traced,
    xp,
)
from jaxbounds.network._alike import figures, on_each
from jaxbounds.network._fingerprint import hash_of
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._layout import Leaves
from jaxbounds.network._net import Net
from jaxbounds.network._program import Value

IDENTITY = "identity"
# Beside an accelerator, the host is quicker with this many weights than one compilation would be.
_MOST_FOR_THE_HOST = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """A kernel and an optional bias for each layer of a net. They are traced, on the host, or on the devices.

    Attributes:
      others: What the operations between the layers read.
      leaves: The parameters behind them, if they are a tree's.
    """

    net: Net
    kernels: tuple[jax.Array, ...]
    biases: tuple[jax.Array | None, ...]
    others: tuple[jax.Array, ...]
    leaves: Leaves | None
    origin: Literal["tree", "zero", "identity", "difference"] = dataclasses.field(metadata={"static": True})

    @property
    def layers(self) -> tuple[GraphLayer, ...]:
        return self.net._graph.layers

    @functools.cached_property
    def dtype(self) -> Any:
        return np.result_type(*{kernel.dtype for kernel in self.kernels})

    @functools.cached_property
    def is_traced(self) -> bool:
        return any_in_jax(self.kernels) and is_traced(self.kernels)

    @functools.cached_property
    def statistics(self) -> collections.OrderedDict[Hashable, Any]:
        """What `find` has found, by function and options. It is a pytree of a few numbers for each layer."""
        return collections.OrderedDict()

    def find(self, statistic: Callable[..., Any], *options: Hashable) -> Any:
        """`statistic(self, *options)`, which is computed once. It is in NumPy's float64 unless it is traced."""
        if (statistic, options) not in self.statistics:
            self.statistics[statistic, options] = jax.tree.map(_read_only, statistic(self, *options))
        return self.statistics[statistic, options]

    def by_layer(self, function: Callable[..., Any], *options: Hashable) -> Any:
        """The statistic of each layer's `function(operator, kernel, bias, *options)`: a number or a row."""
        return self.find(_by_layer, function, *options)

    @property
    def status(self) -> jax.Array:
        return self.find(_status)

    @property
    def fingerprint(self) -> jax.Array | None:
        """Tells these weights from others. A difference has none."""
        if self.leaves is None:
            return None if self.origin == "difference" else np.asarray(self.origin == "identity", np.uint32)  # type: ignore[return-value]
        return self.find(_fingerprint)

    @property
    def shifts(self) -> dict[Value, jax.Array]:
        """What each learned shift outside the layers adds."""
        others = dict(zip(self.net._graph.other_values, self.others, strict=True))
        return {shift.amount: floating(others[shift.amount]) for shift in self.net._graph.shifts.values()}

    @property
    def values(self) -> Mapping[Value, jax.Array]:
        """All that the graph reads, to run it with these kernels."""
        values = dict(zip(self.net._graph.other_values, self.others, strict=True))
        for layer, kernel, bias in zip(self.layers, self.kernels, self.biases, strict=True):
            values[layer.kernel] = kernel
            if layer.bias is not None:
                values[layer.bias] = xp.zeros_like(kernel, shape=layer.outputs) if bias is None else bias
        return values

    def _with(self, kernels: Any, biases: Any, shifts: Mapping[Value, Any], origin: Any) -> "Kernels":
        others = map(shifts.get, self.net._graph.other_values, self.others)
        return Kernels(self.net, tuple(kernels), tuple(biases), tuple(others), None, origin)

    def reference(self, reference: Any) -> "Kernels":
        """The kernels of a checked reference: None for zero, "identity", or a tree's. A bias of None is zero."""
        if reference is not None and not isinstance(reference, str):
            return bind(self.net, reference)

        def fixed(layer: GraphLayer, like: jax.Array) -> Any:
            if reference is None:
                return xp.zeros_like(like)
            identity = layer.operator.identity(layer.kernel.shape).astype(like.dtype)
            return jax.device_put(identity) if any_in_jax([like]) else identity

        shifts = {value: xp.zeros_like(array) for value, array in self.shifts.items()}
        return self._with(map(fixed, self.layers, self.kernels), [None] * len(self.layers), shifts, reference or "zero")

    def minus(self, reference: Any) -> "Kernels":
        if reference is None:
            return self
        base = self.reference(reference)
        ours, theirs = ([*each.kernels, *each.biases, *each.shifts.values()] for each in (self, base))
        same, places = self._equals(base), [place for place, array in enumerate(theirs) if array is not None]
        found = on_each(_difference, [(same, ours[place], theirs[place]) for place in places])
        arrays, depth = list((dict(enumerate(ours)) | dict(zip(places, found, strict=True))).values()), len(self.layers)
        shifts = dict(zip(self.shifts, arrays[2 * depth :], strict=True))
        return self._with(arrays[:depth], arrays[depth : 2 * depth], shifts, "difference")

    def _equals(self, other: "Kernels") -> Any:
        """Only traced batch norm needs it: a root that the compiler works out beforehand differs from the device's."""
        if self.leaves is None or other.leaves is None or not self.net._graph.statistics or not self.is_traced:
            return False
        pairs = zip(self.leaves.arrays, other.leaves.arrays, strict=True)
        return jnp.stack([(a == b).all() if a.dtype == b.dtype else False for a, b in pairs]).all()


def _read_only(array: Any) -> Any:
    """All formulas share a statistic, and NumPy's `+=` would change it for them all."""
    return np.broadcast_to(array, array.shape) if isinstance(array, np.ndarray) else array


def _difference(same: Any, ours: jax.Array, theirs: jax.Array) -> jax.Array:
    return _exact_difference(same, ours, theirs) if any_in_jax([ours, theirs]) else ours - theirs


@jax.custom_jvp
def _exact_difference(same: Any, ours: jax.Array, theirs: jax.Array) -> jax.Array:
    """Exactly 0 where they are equal. XLA would fuse a folded scale into the subtraction, and round one side only."""
    return jnp.where(same | (ours == theirs), 0, ours - theirs)


_exact_difference.defjvp(lambda primals, tangents: (_exact_difference(*primals), tangents[1] - tangents[2]))


def _by_layer(weights: Kernels, function: Callable[..., Any], *options: Hashable) -> Any:
    layers = zip(weights.layers, weights.kernels, weights.biases, strict=True)
    return figures(function, [(layer.operator, kernel, bias, *options) for layer, kernel, bias in layers])


def _is_finite(array: jax.Array) -> jax.Array:
    return xp.isfinite(array).all()


def _status(weights: Kernels) -> jax.Array:
    graph, shifts = weights.net._graph, weights.shifts
    # Constants are left out, since an attention mask may hold −inf.
    others = [
        a for value, a in zip(graph.other_values, weights.others, strict=True) if value.learned or value in shifts
    ]
    arrays = jax.tree.leaves([weights.kernels, weights.biases, others])
    items = [(array,) for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    return flag(~figures(_is_finite, items, cheap=True).all(), Status.NONFINITE_WEIGHTS)


def _fingerprint(weights: Any) -> jax.Array:
    arrays = weights.leaves.arrays
    return hash_of(arrays if any_in_jax(weights.kernels) else _on_host(arrays), int(weights.net._digest[:8], 16))


def _on_host(arrays: Any) -> Any:
    return tuple(array if array is None or is_key(array) else as_numpy(array) for array in arrays)


def _effective(net: Net, leaves: Leaves) -> tuple[Any, Any, Any]:
    graph, values = net._graph, net._graph.compute_weights(leaves)
    kernels = tuple(floating(values[layer.kernel]) for layer in graph.layers)
    biases = tuple(layer.bias and floating(values[layer.bias]) for layer in graph.layers)
    return kernels, biases, tuple(values[value] for value in graph.other_values)


_effective_on_devices = filtered_jit(_effective)


def bind(net: Net, params: Params) -> Kernels:
    """A tree's kernels. Known ones are worked on by the host, unless they are sharded or an accelerator is quicker."""
    if isinstance(params, Kernels):
        return params
    leaves = net._graph.layout.match(params)
    if is_traced(leaves):
        leaves = jax.tree.map(jnp.asarray, leaves)
        kernels, biases, others = _effective(net, leaves)
        kernels, biases = jax.tree.map(jnp.asarray, (kernels, biases))
    elif _suits_the_host(leaves):
        with np.errstate(all="ignore"):
            kernels, biases, others = map(_on_host, _effective(net, Leaves(_on_host(leaves.arrays))))
    else:
        leaves = jax.device_put(leaves)
        kernels, biases, others = _effective_on_devices(net, leaves)
    return Kernels(net, kernels, biases, others, leaves, "tree")


def _suits_the_host(leaves: Leaves) -> bool:
    is_small = sum(leaf.size for leaf in leaves.arrays) <= _MOST_FOR_THE_HOST
    return (is_small or jax.default_backend() == "cpu") and not any(map(is_sharded, leaves.arrays))


def match_reference(net: Net, reference: Any) -> Kernels | Leaves | str | None:
    """Checks a reference, and reduces a tree to the leaves that the net reads."""
    if isinstance(reference, str) and reference != IDENTITY:
        raise ValueError(f"reference must be None (zero), 'identity' or a parameter tree, not {reference!r}")
    if reference is None or isinstance(reference, str | Kernels):
        return reference
    if net._graph.frozen_statistics:
        raise UnsupportedError(
            "a reference must not depend on the data, but this net would fold the model's trained batch statistics "
            "into it. Trace with the statistics inside params (all of linen's variables, or nnx.state(model)), and "
            "give the reference its own."
        )
    return net._graph.layout.match(reference, "reference")
