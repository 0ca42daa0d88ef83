"""`factorize`: puts the factors of a cut in the place of the matrices."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, UnsupportedError, as_numpy, is_traced, named_leaves, replace_leaves
from jaxbounds.edits._choice import stored_size
from jaxbounds.edits._factored import Factored, Place
from jaxbounds.edits._factors import Factors, as_matrices, as_split
from jaxbounds.edits._truncate import cut_factors, distinct_cuts, guide_of, layer_cuts
from jaxbounds.margins import Loss
from jaxbounds.network import GraphLayer, Kernels, Net, bind, leaves_of, match_reference, paths_of, tied_layers

Parts = dict[str, np.ndarray]


def factorize(
    net: Net,
    params: Params,
    *,
    rank: Any = None,
    energy: Any = None,
    threshold: Any = None,
    reference: Any = None,
    inputs: Any = None,
    layers: Any = None,
    budget: Any = None,
    labels: Any = None,
    loss: Loss | None = None,
    progress: bool = False,
) -> Factored:
    """Cuts a model as `truncate` does, and keeps each cut matrix as two thin factors, so that it is really smaller.

    The options are those of `truncate`; `progress` shows a bar on standard error. The ranks decide the factors' shapes,
    so call it outside `jit`. The factors stand for the matrix that a layer applies, with batch norm folded in. A
    `reference` is stored beside them, and so saves nothing.

    Returns:
      An object with the new `params`, the `ranks` by layer name, `apply(params, x)` and `save(path)`. `apply` runs the
      model on the factors, under `jit`, `vmap` and `grad` too, and `trace` reads it.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.ones((8, 6))}, jnp.ones((1, 8))
      >>> small = jb.factorize(jb.trace(lambda p, x: x @ p["w"], params, x), params, rank=1)
      >>> small.params["w"]["left"].shape, round(float(small.apply(small.params, x)[0, 0]))
      ((8, 1), 8)
    """
    cuts = distinct_cuts(net, layer_cuts(net, rank, energy, threshold, budget, layers))
    leaves, reference, graph = leaves_of(net, params), match_reference(net, reference), net._graph
    if is_traced((leaves, [cut.amount for cut in cuts.values()], budget)):
        raise ValueError("the ranks decide the factors' shapes, so call factorize outside jit; its apply may be inside")
    _require_replaceable(net, cuts)
    guide, weights = guide_of(net, inputs, labels, loss, budget is not None), bind(net, leaves)
    base = None if reference is None else weights.reference(reference)
    ranks, parts = dict[str, int](), dict[int, Parts]()
    for index, factors in cut_factors(net, leaves, cuts, budget, reference, guide, progress=progress):
        layer, found = graph.layers[index], np.asarray(factors.rank)
        if found.min() < 0:
            raise ValueError(
                f"layer '{layer.name}' cannot be cut: its weights, or its signals on inputs, are not finite"
            )
        ranks[layer.name] = int(found.max())
        if found.min() < min(layer.matrices[1:]):
            parts[index] = _thin(layer, factors, int(found.max()), None if base is None else _matrix(base, index))
    return Factored(*_placed(net, params, weights, parts, ranks))


def _matrix(weights: Kernels, index: int) -> np.ndarray:
    return as_matrices(weights.layers[index], as_numpy(weights.kernels[index]))  # type: ignore[arg-type, return-value]


def _thin(layer: GraphLayer, factors: Factors, rank: int, reference: np.ndarray | None) -> Parts:
    if stored_size(layer, rank) == stored_size(layer, layer.outputs):
        return {"whole": as_numpy(as_split(factors).head) + (0 if reference is None else reference)}
    # Rank 0 keeps one column, of zeros.
    left, right = as_numpy(factors.left)[..., :rank], as_numpy(factors.right)[..., :rank, :]
    if not rank:
        left, right = (np.zeros_like(left, shape=[size or 1 for size in part.shape]) for part in (left, right))
    # Factors of equal size train best, and fit half precision.
    lengths = [np.linalg.norm(np.float64(part), axis=axis) for part, axis in ((left, -2), (right, -1))]
    balance = np.sqrt(np.divide(lengths[1], lengths[0], np.ones_like(lengths[0]), where=lengths[0] * lengths[1] > 0))
    balance = balance.astype(left.dtype)
    parts = {"left": left * balance[..., None, :], "right": right / balance[..., None]}
    return parts if reference is None else parts | {"reference": reference}


def _holder(net: Net, layer: GraphLayer) -> str:
    """The largest leaf behind a kernel, whose place its factors take."""
    return max(sorted(layer.kernel.leaves), key=lambda path: math.prod(net._graph.layout.used[path].shape))


def _require_replaceable(net: Net, cuts: Mapping[int, Any]) -> None:
    graph = net._graph
    holders = {layer: _holder(net, layer) for layer in graph.layers if layer.kernel.leaves}
    values = [*graph.other_values, *(layer.bias for layer in graph.layers if layer.bias is not None)]
    read = {path for value in values for path in value.leaves}
    read |= {path for layer, own in holders.items() for path in layer.kernel.leaves - {own}}
    # A node is asked for here, since the result of `matrices` has no model to run.
    for layer in (graph.layers[index] for index in cuts if graph.nodes and holders[graph.layers[index]] in read):
        raise UnsupportedError(
            f"the weights of layer '{layer.name}' cannot make way for factors, since the model also reads "
            f"'{holders[layer]}' in another way. Name only the other layers, with layers=."
        )


def _tie(weights: Kernels, first: int, other: int, path: str) -> Place:
    """How a later use of a matrix follows from the first."""
    ours, theirs = _matrix(weights, first), _matrix(weights, other)
    for is_transposed, matrix in ((False, ours), (True, ours.mT)):
        if matrix.shape == theirs.shape:
            top = np.unravel_index(abs(ours).argmax(), ours.shape)
            scale = (
                float(theirs[(*top[:-2], top[-1], top[-2]) if is_transposed else top] / ours[top]) if ours[top] else 1.0
            )
            if np.array_equal(matrix, theirs) or np.allclose(scale * matrix, theirs, rtol=1e-5, atol=0):
                return Place(path, is_transposed, scale)
    names = weights.layers[first].name, weights.layers[other].name
    raise UnsupportedError(
        f"layers '{names[0]}' and '{names[1]}' share weights, but scale or arrange them differently, so that one pair "
        "of factors cannot serve both. Name only the other layers, with layers=."
    )


def _placed(net: Net, params: Params, weights: Kernels, parts: Mapping[int, Parts], ranks: dict[str, int]) -> Any:
    """The fields of a `Factored`."""
    graph, paths, given = net._graph, paths_of(net, params), named_leaves(params)
    firsts = {i: min(group, key=lambda i: (i not in parts, i)) for group in tied_layers(net) for i in group}
    held = collections.defaultdict(list)
    for index, layer in enumerate(graph.layers):
        if layer.kernel.leaves:
            held[_holder(net, layer)].append(index)
    held = {path: indices for path, indices in held.items() if parts.keys() & indices}  # type: ignore[assignment]
    places, entries = dict[str, Place](), dict[str, Any]()
    for path, indices in held.items():
        dtype, own = given[paths[path]].dtype, [index for index in indices if firsts.get(index, index) == index]
        dtype = dtype if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 else np.float32
        entry = {}
        for number, index in enumerate(own):
            found = parts[index] if index in parts else {"whole": _matrix(weights, index)}
            entry[str(number)] = jax.device_put({name: part.astype(dtype) for name, part in found.items()})
            places[graph.layers[index].name] = Place(f"{paths[path]}/{number}" if len(own) > 1 else paths[path])
        for index in (index for index in indices if index not in own):
            place = places[graph.layers[firsts[index]].name]
            places[graph.layers[index].name] = _tie(weights, firsts[index], index, place.path)
        entries[paths[path]] = entry if len(own) > 1 else entry["0"]
    gone = dict.fromkeys(paths[path] for path in unread_leaves(net, places))
    return replace_leaves(params, gone | entries), ranks, net, places


def unread_leaves(net: Net, places: Mapping[str, Place]) -> set[str]:
    """Those that only the factored kernels were made from, such as their masks."""
    graph = net._graph
    kernels = {layer.kernel for layer in graph.layers if layer.name in places}
    read = {path for value in graph.weight_values if value not in kernels for path in value.leaves}
    return {path for kernel in kernels for path in kernel.leaves} - read
