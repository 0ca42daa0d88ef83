"""Finds the blocks of a graph that repeat, so that a pass can run them as a loop."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbounds.network._operations import Opaque
from jaxbounds.network._program import Value, steps_behind

if TYPE_CHECKING:
    from jaxbounds.network._graph import Graph

# A loop costs about as much to compile as this many copies of a small body.
_FEWEST_REPEATS = 4
_MOST_SEGMENTS = 32
# A loop copies its weights into stacks. It saves far more compilation in a differentiated pass, which may so copy more.
_MOST_COPIED = {False: 2**24, True: 2**27}


class Block(NamedTuple):
    """Consecutive nodes, and how many times they stand in a row.

    Of the earlier nodes they read only the one before them, and those that touch no layer, such as a mask.
    """

    nodes: range
    repeats: int


@functools.lru_cache(maxsize=8)
def blocks(graph: Graph, differentiated: bool = False) -> list[Block]:
    """The nodes after the input, as blocks in execution order, for a pass that may be differentiated."""
    segments = _segments(graph)
    kinds = _kinds(graph, segments)
    sizes = {layer.node: layer.parameter_count for layer in graph.layers}
    found, start = [], 0
    while start < len(segments):
        options = [Block(segments[start], 1)]
        # A loop replaces the node before it at each turn, so that node cannot also be one that the copies share.
        is_shared = last_readers(graph).get(segments[start].start - 1, 0) >= segments[start].stop
        longest = 0 if is_shared else min(_MOST_SEGMENTS, (len(segments) - start) // _FEWEST_REPEATS)
        for length in range(1, longest + 1):
            nodes = range(segments[start].start, segments[start + length - 1].stop)
            repeats = _repeats(kinds[start:], length)
            copied = repeats * sum(sizes.get(index, 0) for index in nodes)
            if repeats >= _FEWEST_REPEATS and 0 < copied <= _MOST_COPIED[differentiated]:
                options.append(Block(nodes, repeats))
        found.append(best := max(options, key=lambda block: len(block.nodes) * (block.repeats - 1)))
        start += sum(best.nodes.start <= nodes.start < best.nodes.stop for nodes in segments) * best.repeats
    return found


@functools.lru_cache(maxsize=8)
def last_readers(graph: Graph) -> dict[int, int]:
    return {source: index for index, node in enumerate(graph.nodes) for source in node.inputs}


def _repeats(kinds: Sequence[int], length: int) -> int:
    return next(n for n in itertools.count(1) if kinds[n * length : (n + 1) * length] != kinds[:length])


def _segments(graph: Graph) -> list[range]:
    """The nodes, cut wherever all that follows depends on the earlier layers through one node of floats."""
    read_by_layer = {node.inputs[0] for node in graph.nodes if node.layer is not None}
    carried, is_float = [False], [True]
    for node in graph.nodes[1:]:
        carried.append(node.layer is not None or any(carried[source] for source in node.inputs))
        if isinstance(operation := node.operation, Opaque):
            is_float.append(jnp.issubdtype(operation.step.outputs[operation.output].dtype, jnp.floating))
        else:
            is_float.append(node.layer is not None or all(is_float[source] for source in node.inputs))
    end = len(graph.nodes)
    first_read = [
        min((i for i in node.inputs if carried[i] or i in read_by_layer), default=end) for node in graph.nodes
    ]
    oldest = np.minimum.accumulate(first_read[::-1])[::-1]
    starts = [index for index in range(1, end) if oldest[index] >= index - 1 and is_float[index - 1]]
    return [range(*ends) for ends in itertools.pairwise([*starts, end])]


def _kinds(graph: Graph, segments: Sequence[range]) -> list[int]:
    """A number for each segment. It is equal for those that do the same, up to the values of the layers' weights."""
    numbers: dict[Hashable, int] = {}
    computed: dict[Value, int] = {}
    last_read = last_readers(graph)

    def number(kind: Hashable) -> int:
        return numbers.setdefault(kind, len(numbers))

    def of_value(value: Value) -> Hashable:
        return _comparable(value.constant) if isinstance(value.constant, np.ndarray) else computed.get(value, value)

    for step in steps_behind(value for node in graph.nodes for value in node.operation.reads):
        how = number((step.function, *map(of_value, step.inputs)))
        computed |= {value: number((how, place)) for place, value in enumerate(step.outputs)}

    def of_operation(operation: Any) -> Hashable:
        if isinstance(operation, Opaque):
            step = operation.step
            return step.function, operation.output, *(None if v.on_input else of_value(v) for v in step.inputs)
        fields = dataclasses.fields(operation) if dataclasses.is_dataclass(operation) else ()
        return _comparable(tuple(getattr(operation, field.name) for field in fields))

    def of_node(index: int, segment: range) -> Hashable:
        node = graph.nodes[index]
        what = of_operation(node.operation) if node.layer is None else graph.layers[node.layer].stacking_key
        # An older node is the same one in every copy. The others are known by their distance, which is negative.
        sources = tuple((i if i < segment.start - 1 else i - index, graph.nodes[i].shape) for i in node.inputs)
        # A loop hands on only its last node, so one with a reader further on must be like no other.
        readers_end = following.get(segment.stop, segment.stop) if index == segment[-1] else segment.stop
        return type(node.operation), what, node.shape, sources, index if last_read.get(index, 0) >= readers_end else -1

    following = {segment.start: segment.stop for segment in segments}
    return [number((graph.nodes[s.start - 1].shape, *(of_node(index, s) for index in s))) for s in segments]


def _comparable(setting: Any) -> Hashable:
    if isinstance(setting, np.ndarray):
        return setting.shape, setting.dtype, setting.tobytes()
    return tuple(map(_comparable, setting)) if isinstance(setting, tuple) else setting
