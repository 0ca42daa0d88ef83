"""`matrices`: the layers of a tree, with no model."""

import collections
import fnmatch
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, listed, named_leaves, path_name
from jaxbounds.network._graph import Unconnected
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._layout import Layout
from jaxbounds.network._names import layer_name
from jaxbounds.network._net import Net
from jaxbounds.network._operators import Dense
from jaxbounds.network._program import Value, derive, rearranged
from jaxbounds.network._stacks import Stack, each_once, stored_matrices


class Axes(NamedTuple):
    """As optax's `MuonDimensionNumbers`."""

    reduction_axis: int | Sequence[int]
    output_axis: int | Sequence[int]


def matrices(params: Params, axes: Any = None) -> Net:
    """Finds the matrices of any pytree, as they are stored. No model is traced.

    The result serves for `net` wherever only weights are needed: norms, spectra, ranks, exponents, `monitor`,
    `truncate`, the penalties, the cap, `sweep` and `evaluate`. The other functions say that they need `trace`.

    Args:
      params: Any tree of arrays. Shapes suffice.
      axes: Which axes of a leaf are a matrix's inputs, and which its outputs. Several are joined, as attention's heads
        are, and each index of the remaining axes is a layer of its own, as a scanned block or an expert is. Give what
        optax's Muon takes: a `MuonDimensionNumbers` for every leaf with two axes or more; a tree of them, with None for
        a leaf that is no matrix; or a function of `params` that gives either. A tree may leave leaves out, and its keys
        may be paths or patterns, as in `{"blocks/*/kernel": …}`. Or give the result of `trace`, which knows the axes.
        By default each leaf with two axes is a matrix, and one with more is an error.

    Returns:
      A `Net` with layers and no graph. The matrices of one leaf are numbered, as in `blocks/up[3]`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> from optax.contrib import MuonDimensionNumbers
      >>> params = {"blocks": jnp.stack([jnp.eye(4), 3 * jnp.eye(4)]), "biases": jnp.zeros((2, 4))}
      >>> stored = jb.matrices(params, {"blocks": MuonDimensionNumbers(1, 2), "biases": None})
      >>> stored.layer_names, [round(float(norm), 3) for norm in jb.spectral_norms(stored, params)]
      (('blocks[0]', 'blocks[1]'), [1.0, 3.0])
    """
    if isinstance(axes, Net):
        return _of_net(params, axes)
    leaves = {path: leaf for path, leaf in named_leaves(params).items() if may_hold_matrices(leaf)}
    axes = axes(params) if _is_function(axes) else axes
    if axes is None and (unclear := [f"'{path}' {tuple(a.shape)}" for path, a in leaves.items() if len(a.shape) > 2]):
        raise ValueError(
            f"the axes of {listed(unclear)} may be blocks, experts, heads or taps, and none is guessed. Pass "
            "axes=optax.contrib.MuonDimensionNumbers(reduction_axis=..., output_axis=...), a tree of those with None "
            "for what is no matrix, or axes=trace(model, params, x)."
        )
    chosen = _by_path(params, Axes(0, 1) if axes is None else axes)
    return of_stacks(params, [stack_of(path, a.shape, chosen[path]) for path, a in leaves.items() if path in chosen])


def may_hold_matrices(leaf: Any) -> bool:
    shape = getattr(leaf, "shape", ())
    return len(shape) > 1 and 0 not in shape and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_axes(node: Any) -> bool:
    return hasattr(node, "reduction_axis") and hasattr(node, "output_axis")


def _is_function(axes: Any) -> bool:
    """An Equinox module of axes can be called too."""
    return callable(axes) and not _is_axes(axes) and not any(map(_is_axes, jax.tree.leaves(axes, _is_axes)))


def _by_path(params: Params, axes: Any) -> dict[str, Any]:
    """The axes of each leaf that has some. A key stands for all below it, and the one that matches fewest decides."""
    given = jax.tree.leaves_with_path(axes, lambda node: node is None or _is_axes(node))
    paths, entries = list(named_leaves(params)), []
    for key, entry in ((path_name(key).removeprefix("params/"), entry) for key, entry in given):
        if not (entry is None or _is_axes(entry) or callable(entry)):
            raise ValueError(
                f"axes holds {entry!r}{f' at {key!r}' if key else ''}, but takes optax.contrib.MuonDimensionNumbers("
                "reduction_axis=..., output_axis=...), a tree of those and None, a function that gives one, or a net"
            )
        below = [path for path in paths if _is_below(path.removeprefix("params/"), key)]
        if not below and _is_axes(entry):
            raise ValueError(f"axes names '{key}', which matches no leaf; the leaves are {listed(paths, 20)}")
        entries.append((below, entry))
    chosen = {path: entry for below, entry in sorted(entries, key=lambda item: -len(item[0])) for path in below}
    return {path: entry for path, entry in chosen.items() if _is_axes(entry)}


def _is_below(path: str, key: str) -> bool:
    is_match = "*" in key and (fnmatch.fnmatchcase(path, key) or fnmatch.fnmatchcase(path, f"{key}/*"))
    return is_match or key in ("", "params", path) or path.startswith(f"{key}/")


def stack_of(path: str, shape: Sequence[int], axes: Any) -> Stack:
    rank, sides = len(shape), [np.ravel(side).tolist() for side in (axes.reduction_axis, axes.output_axis)]
    named = [*sides[0], *sides[1]]
    is_inside = all(isinstance(axis, int) and -rank <= axis < rank for axis in named)
    if not (is_inside and all(sides) and len({axis % rank for axis in named}) == len(named)):
        raise ValueError(
            f"'{path}' has shape {tuple(shape)}, so it cannot have the input axes {sides[0]} and the output axes "
            f"{sides[1]}; each side needs axes of its own"
        )
    return Stack(path, tuple(shape), *(tuple(axis % rank for axis in side) for side in sides))


def of_stacks(params: Params, stacks: Sequence[Stack], names: Mapping[str, str] | None = None) -> Net:
    """`names` may say what the layers of some leaves are called."""
    shared = collections.Counter(layer_name(stack.path) for stack in stacks)
    named: dict[str, tuple[Stack, int]] = {}
    for stack in stacks:
        name = layer_name(stack.path, ()) if shared[layer_name(stack.path)] > 1 else layer_name(stack.path)
        name = (names or {}).get(stack.path, name)
        named |= {name + f"[{place}]" * (stack.sizes[0] > 1): (stack, place) for place in range(stack.sizes[0])}
    return _assembled(params, named)


def _of_net(params: Params, net: Net) -> Net:
    graph, given, stored = net._graph, named_leaves(params), each_once(stored_matrices(net))
    paths, named = graph.layout.paths_in(given), {}
    for name, stack, place, *_ in stored:
        if stack.path not in paths:
            continue
        if (shape := tuple(given[paths[stack.path]].shape)) != stack.shape:
            raise ValueError(f"leaf '{stack.path}' has shape {shape}, but the net was traced with {stack.shape}")
        named[name] = Stack(paths[stack.path], shape, stack.inputs, stack.outputs), place
    read = {each.layer for each in stored_matrices(net)}
    unread = (layer for index, layer in enumerate(graph.layers) if index not in read and layer.operator.is_matrix)
    return _assembled(params, named, (paths[path] for layer in unread for path in layer.kernel.leaves & paths.keys()))


def _assembled(params: Params, named: Mapping[str, tuple[Stack, int]], left_out: Iterable[str] = ()) -> Net:
    given = named_leaves(params)
    if not named:
        shapes = [f"'{path}' {np.shape(leaf)}" for path, leaf in given.items()]
        raise ValueError(f"params holds no matrix of floats that these axes name; its leaves are {listed(shapes, 10)}")
    used = {stack.path: given[stack.path] for stack, _ in named.values()}
    if unreal := [path for path, leaf in used.items() if jnp.issubdtype(leaf.dtype, jnp.complexfloating)]:
        raise ValueError(f"params has complex weights ({listed(unreal)}); only real ones are supported")
    kinds = {
        path: jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(float if leaf.dtype == np.float64 else np.float32))
        for path, leaf in used.items()
    }
    arguments = {
        path: Value(kind.shape, kind.dtype, leaves=frozenset([path]), learned=True) for path, kind in kinds.items()
    }
    layers = tuple(
        _layer(name, index, arguments[stack.path], stack, place)
        for index, (name, (stack, place)) in enumerate(named.items())
    )
    template = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(tuple(a.shape), a.dtype) if hasattr(a, "dtype") else a, params
    )
    layout = Layout(kinds, tuple(path for path in given if path not in used), template, frozenset(used))
    graph: Any = Unconnected(
        layers=layers, layout=layout, arguments=tuple(arguments.values()), left_out=tuple(sorted(set(left_out)))
    )
    return Net(graph, hashlib.sha256(repr((named, kinds, layout.unused)).encode()).hexdigest())


def _layer(name: str, index: int, leaf: Value, stack: Stack, place: int) -> GraphLayer:
    count, inputs, outputs = stack.sizes
    if count > 1:
        picked = dict(zip(stack.others, np.unravel_index(place, [stack.shape[a] for a in stack.others]), strict=True))
        starts = tuple(int(picked.get(axis, 0)) for axis in range(len(stack.shape)))
        shape = [1 if axis in picked else size for axis, size in enumerate(stack.shape)]
        window = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
        leaf = derive("slice", lambda w: w[window], shape, leaf, start_indices=starts)
    kernel = rearranged(leaf, stack.order, (inputs, outputs))
    return GraphLayer(name, Dense(), index, kernel, None, (1, inputs), (1, outputs))
