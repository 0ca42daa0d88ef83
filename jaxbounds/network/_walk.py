"""The interpreter of the graph. A block that repeats can run as one loop, and so compile once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import as_float
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._program import Value
from jaxbounds.network._repeats import Block, blocks, last_readers

if TYPE_CHECKING:
    from jaxbounds.network._graph import Graph, Node

_MOST_KEPT = 2**24


def _apply_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, _: Any, read: jax.Array) -> tuple[jax.Array, None]:
    return layer.apply(kernel, bias, read), None


def _apply_operation(node: Node, *inputs: jax.Array) -> jax.Array:
    return node.operation.apply(*inputs)


def walk(
    graph: Graph,
    weights: Mapping[Value, jax.Array],
    x: Any,
    through_layer: Callable[..., tuple[jax.Array, Any]] = _apply_layer,
    through: Callable[..., jax.Array] = _apply_operation,
    *,
    extras: Any = None,
    differentiated: bool = False,
    loops: bool = False,
) -> tuple[jax.Array, Any]:
    """Carries `x` from the input to the last node.

    Args:
      graph: The net's.
      weights: All that the graph reads.
      x: The input node's array.
      through_layer: From a layer, its kernel, its bias, its extra and what it reads, to its output and a record.
        In a loop it is given the first copy's layer.
      through: From any other node, what it reads and the weights that it reads, to its output.
      extras: A pytree of arrays with an entry for each layer.
      differentiated: Whether a backward pass follows.
      loops: Run repeated blocks as loops. The records must then be alike, and are stacked.

    Returns:
      The last node's array, and each layer's record.
    """
    records, done = [], {0: x}

    def between(index: int, outputs: Mapping[int, Any]) -> jax.Array:
        node = graph.nodes[index]
        return through(node, *(outputs[source] for source in node.inputs), *(weights[v] for v in node.operation.reads))

    def once(nodes: range, outputs: dict[int, Any], arrays: dict[int, Any]) -> list[Any]:
        found = []
        for is_layer, group in itertools.groupby(nodes, lambda index: graph.nodes[index].layer is not None):
            if not is_layer:
                outputs |= _between_layers(graph, list(group), outputs, between, differentiated=differentiated)
                continue
            for index in group:
                node: Any = graph.nodes[index]
                read = outputs[node.inputs[0]]
                outputs[index], record = through_layer(graph.layers[node.layer], *arrays[index], read)
                found.append(record)
        return found

    def body(nodes: range, x: jax.Array, arrays: dict[int, Any]) -> tuple[jax.Array, Any]:
        found = once(nodes, outputs := done | {nodes.start - 1: x}, arrays)
        return outputs[nodes[-1]].astype(x.dtype), _stacked(found)

    def arrays_of(index: int) -> tuple[Any, Any]:
        layer = graph.layers[index]
        return weights[layer.kernel], layer.bias and weights[layer.bias]

    def extra(place: int | slice) -> Any:
        return jax.tree.map(lambda array: array[place], extras)

    for nodes, repeats in blocks(graph, differentiated) if loops else [Block(range(1, len(graph.nodes)), 1)]:
        layers = {layer.node: index for index, layer in enumerate(graph.layers) if layer.node in nodes}
        if repeats == 1:
            found = once(nodes, done, {node: (*arrays_of(i), extra(i)) for node, i in layers.items()})
            records += [_stacked(found)] if loops and found else found
            continue
        arrays: dict[int, Any] = {}
        for node, first in layers.items():
            copies = slice(first, first + len(layers) * repeats, len(layers))
            each = map(arrays_of, range(len(graph.layers))[copies])
            arrays[node] = *_stacked(each), extra(copies)
        x = done[nodes.start - 1]
        x = x.astype(np.result_type(as_float(x).dtype, *(kernel.dtype for kernel, _, _ in arrays.values())))
        done[nodes.start + len(nodes) * repeats - 1], stacked = lax.scan(functools.partial(body, nodes), x, arrays)
        records.append(jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), stacked))
    return done[len(graph.nodes) - 1], jax.tree.map(
        lambda *parts: jnp.concatenate(parts), *records
    ) if loops else records


def _stacked(trees: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.stack(list(map(as_float, parts))), *trees)


def _between_layers(
    graph: Graph, indices: list[int], earlier: dict[int, Any], output_of: Callable[..., Any], *, differentiated: bool
) -> dict[int, Any]:
    """Where their outputs are large, as attention's on long sequences, a backward pass computes them again."""

    def run(given: dict[int, Any]) -> dict[int, Any]:
        outputs = dict(given)
        for index in indices:
            outputs[index] = output_of(index, outputs)
        return {index: outputs[index] for index in indices if last_read.get(index, math.inf) > indices[-1]}

    last_read = last_readers(graph)
    given = {
        source: earlier[source] for index in indices for source in graph.nodes[index].inputs if source < indices[0]
    }
    if not differentiated or sum(math.prod(graph.nodes[index].shape) for index in indices) <= _MOST_KEPT:
        return run(given)
    # XLA's CPU compiler would merge the two runs again, but it does not look into a branch.
    nothing = jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), jax.eval_shape(run, given))
    return lax.cond(lax.optimization_barrier(jnp.bool(True)), jax.checkpoint(run), lambda _: nothing, given)
