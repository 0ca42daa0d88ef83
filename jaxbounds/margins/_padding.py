"""Padding: the positions of an example on which no output that counts depends.

It is found by a backward pass through the graph, with stand-ins for the layers. So it follows from the model and the
inputs alone, and is the same for all weights.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import Folded, as_float, even_size, filtered_jit, fold, is_concrete, take_rows, xp
from jaxbounds.linalg import scramble
from jaxbounds.network import Examples, Graph, GraphLayer, Leaves, Net, Node, Opaque, Shape, hashes_by_example, walk

_CHUNK_ENTRIES = 2**23


class Padding(NamedTuple):
    """Flags, with a row for each example.

    Attributes:
      rows: For each stream of positions, those that are padding.
      outputs: For a model of sequences, the output positions that it masks.
    """

    rows: tuple[Any, ...] | None = None
    outputs: Any = None


@functools.lru_cache(maxsize=8)
def _streams(graph: Graph) -> tuple[np.ndarray, tuple[int, ...]]:
    """Each layer's stream, and each stream's length. Its layers read as many positions, from the same first layers."""
    firsts: list[frozenset[int]] = []
    for node in graph.nodes:
        behind = frozenset[int]().union(*(firsts[source] for source in node.inputs))
        firsts.append(behind or frozenset([] if node.layer is None else [node.layer]))
    kinds = [(math.prod(layer.rows), firsts[layer.node]) for layer in graph.layers]
    distinct = list(dict.fromkeys(kinds))
    return np.array(list(map(distinct.index, kinds)), np.int32), tuple(length for length, _ in distinct)


def find_padding(net: Net, x: Examples, labelled: Any = None) -> Padding:
    """`labelled` marks the output positions that have a label, if not all do."""
    graph = net._graph
    if (graph.masks is None and labelled is None) or max(_streams(graph)[1]) == 1:
        return Padding()
    if not is_concrete((x, labelled)):
        return _of_rows(net, x, labelled, traced=True)
    with jax.ensure_compile_time_eval():
        keys, is_plain = _mask_keys(net, x)
        if is_plain and (labelled is None or labelled.all()):
            return Padding()
        # Examples with the same masks and the same labelled positions have the same padding.
        keys = keys if labelled is None else keys.astype(np.uint64) << 32 | hashes_by_example(labelled)
        _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
        distinct = jax.tree.map(lambda array: take_rows(array, firsts), (x, labelled))
        found = _of_rows(net, *distinct, traced=False)
    parts = (part if any(array.any() for array in jax.tree.leaves(part)) else None for part in found)
    return jax.tree.map(lambda array: array[which], Padding(*parts))


def _largest_chunk(net: Net) -> int:
    return max(1, _CHUNK_ENTRIES // max(math.prod(node.shape) for node in net._graph.nodes[:-1]))


def _mask_keys(net: Net, x: Examples) -> tuple[np.ndarray, bool]:
    """A hash of each example's masks, and whether nothing in them could shut a position off."""
    if net._graph.masks is None:
        return np.zeros(len(x), np.uint32), True
    size = even_size(len(x), _largest_chunk(net))
    keys, marked = fold(lambda chunk, _: Folded(_keys_of_chunk(net, chunk)), x, size, traced=False).rows
    return keys, not marked.any()


@filtered_jit
def _keys_of_chunk(net: Net, x: Examples) -> tuple[jax.Array, jax.Array]:
    def kind(array: jax.Array) -> jax.Array:
        """A derivative vanishes only by a choice, a factor of 0, or a huge negative score."""
        if jnp.issubdtype(array.dtype, jnp.floating):
            return jnp.where(array == 0, 1, jnp.where(array <= -1e4, 2, 0))
        return array.astype(jnp.int32) + 1

    kinds = list(map(kind, jax.vmap(lambda one: net._graph.masks.arrays(jax.tree.leaves(one[None])))(x)))  # type: ignore[union-attr]
    return hashes_by_example(kinds), jnp.stack([each.reshape(len(x), -1).any(1) for each in kinds]).any(0)


def _of_rows(net: Net, x: Examples, labelled: Any, *, traced: bool) -> Padding:
    # A power of two, so that data with another number of patterns seldom compiles again.
    size = min(_largest_chunk(net), 1 << (len(x) - 1).bit_length(), 32)
    rows, outputs = fold(lambda chunk, _: Folded(_of_chunk(net, *chunk)), (x, labelled), size, traced=traced).rows
    # An example that is shut at every position cannot show that this hides them, but the others can.
    return Padding(rows, outputs and outputs[0] | (outputs[1][:, None] & outputs[0].any()))


@filtered_jit
def _of_chunk(net: Net, x: Examples, labelled: Any) -> tuple[Any, Any]:
    return jax.vmap(functools.partial(_of_example, net._graph))(lax.stop_gradient(x), labelled)


def _of_example(graph: Graph, example: Examples, labelled: Any) -> tuple[Any, Any]:
    """Its `Padding.rows`; and its `Padding.outputs`, with whether it is shut everywhere."""
    if graph.masks is None or graph.masks.shut is None or graph.trusts_labels:
        return _unread(graph, example, labelled), None
    shut = graph.masks.shut(jax.tree.leaves(example[None]))
    labelled = jnp.ones_like(shut) if labelled is None else labelled.ravel()
    # Where the only labels are at hidden positions, those are what the model is to fill in.
    rows = _unread(graph, example, jnp.where((labelled & ~shut).any(), labelled & ~shut, labelled))
    last = [rows[stream] for stream in _streams(graph)[0] if rows[stream].shape == shut.shape][-1:]
    return rows, (shut & (last[0] if last else False), shut.all())


def _noise(shape: Shape, seed: int) -> jax.Array:
    """Numbers from 0.1 to 0.6, among which nothing cancels."""
    bits = scramble(lax.iota(jnp.uint32, math.prod(shape)) * 3 + seed) >> 16
    return (0.1 + bits.astype(jnp.float32) / 2**17).reshape(shape)


@jax.custom_vjp
def _switch(rows: jax.Array) -> jax.Array:
    """Passes nothing forward. Backward it passes on only whether there is a gradient, which so cannot underflow."""
    return jnp.zeros_like(rows)


_switch.defvjp(lambda rows: (jnp.zeros_like(rows), None), lambda _, gradient: ((gradient != 0).astype(gradient.dtype),))


def _stand_in(layer: GraphLayer, kernel: Any, bias: Any, slot: jax.Array, read: jax.Array) -> Any:
    """Joins the positions that the layer joins, at next to no cost."""
    rows = rows_of(layer, slot)
    if layer.operator.kind != "embedding":
        channels = [axis for axis, size in enumerate(layer.rows) if size == 1]
        rows += (read.astype(rows.dtype) * _noise(read.shape, 0)).sum(channels, keepdims=True)
    switch = _switch(layer.operator.spread_rows(rows))
    output = _noise(layer.output_shape, 1) + switch * _noise(layer.output_shape, 2)
    return output.astype(as_float(kernel).dtype), jnp.zeros(())


def _through(node: Node, *inputs: jax.Array) -> jax.Array:
    """An activation or a maximum has no derivative where it is flat, though other weights would give it one."""
    if node.operation.linear or isinstance(node.operation, Opaque):
        return node.operation.apply(*inputs)
    return jnp.broadcast_to(node.operation.log_paths(1, *map(as_float, inputs)), node.shape)


def _unread(graph: Graph, example: Examples, counted: jax.Array | None) -> tuple[jax.Array, ...]:
    """For each stream, the positions at which none of its layers affects a counted output."""
    stream_of, lengths = _streams(graph)
    kinds = graph.layout.used.values()
    weights = graph.compute_weights(Leaves(tuple(jnp.ones(kind.shape, kind.dtype) for kind in kinds)))

    def reach(slots: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"extras": slots[stream_of], "differentiated": True, "loops": True}
        outputs = as_float(walk(graph, weights, example[None], _stand_in, _through, **options)[0])
        outputs = outputs.reshape(1 if counted is None else counted.size, -1)
        shares = _noise((1, outputs.shape[1]), 0).astype(outputs.dtype)
        return (outputs * (shares if counted is None else jnp.where(counted.reshape(-1, 1), shares, 0))).sum()

    slopes = jnp.ones((len(lengths), max(lengths)), jnp.float32)
    # Where JAX cannot differentiate the model, every position is taken to matter.
    with contextlib.suppress(ValueError, NotImplementedError):
        slopes = jax.grad(reach)(0 * slopes)
    unread = [row[:length] == 0 for row, length in zip(slopes, lengths, strict=True)]
    return tuple(flags & ~flags.all() for flags in unread)


def by_layer(net: Net, padding: tuple[jax.Array, ...] | None) -> jax.Array | None:
    """One example's `Padding.rows` as a row for each layer, which `rows_of` takes."""
    if padding is None:
        return None
    stream_of, lengths = _streams(net._graph)
    return jnp.stack([jnp.pad(flags, (0, max(lengths) - len(flags))) for flags in padding])[stream_of]


def rows_of(layer: GraphLayer, row: jax.Array) -> jax.Array:
    return row[: math.prod(layer.rows)].reshape(layer.rows)


def without_padding(x: Examples, padding: tuple[Any, ...] | None) -> Examples:
    """Inputs with zeros at the padding, in each array whose first axes are as many positions as a stream has."""

    def cleared(array: Any) -> Any:
        for rank in range(2, array.ndim + 1):
            if own := [flags for flags in padding or () if flags.shape[1] == math.prod(array.shape[1:rank]) > 1]:
                flags = xp.stack(own).all(0).reshape(array.shape[:rank] + (1,) * (array.ndim - rank))
                return xp.where(flags, np.zeros((), array.dtype), array)
        return array

    return jax.tree.map(cleared, x)
