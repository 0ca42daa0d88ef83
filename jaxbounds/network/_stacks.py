"""The matrices that a net's leaves store, before any scale is folded in. It is read from the way to each kernel."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbounds.network._graph import Graph
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._names import layer_name
from jaxbounds.network._net import Net
from jaxbounds.network._operations import Shape
from jaxbounds.network._program import Step, Value, compute, steps_behind
from jaxbounds.network._ties import route

_IN, _OUT, _GROUP = "in", "out", "group"
_KEEP_NORMS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "neg", "convert_element_type", "stop_gradient"}
Parts = list[tuple[str | int, int]]
"""An array's axes, merged or split, each with its role and size. A number as the role is the index that is picked."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """A leaf as matrices: one for each index of the axes that are neither `inputs` nor `outputs`."""

    path: str
    shape: Shape
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def others(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.inputs + self.outputs)

    @property
    def order(self) -> tuple[int, ...]:
        return self.others + self.inputs + self.outputs

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of matrices, and each one's inputs and outputs."""
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in (self.others, self.inputs, self.outputs))

    def matrices(self, leaf: Any) -> Any:
        return leaf.transpose(self.order).reshape(self.sizes)

    def leaf(self, matrices: Any) -> Any:
        return matrices.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())


class Stored(NamedTuple):
    """One matrix of a stack, and a layer that reads it. It `is_kernel` if the layer applies it alone, unchanged."""

    name: str
    stack: Stack
    place: int
    layer: int
    is_kernel: bool
    is_transposed: bool


@functools.lru_cache(maxsize=8)
def stored_matrices(net: Net) -> tuple[Stored, ...]:
    """In the order of the layers. A tied matrix comes once for each use, always with its first name and stack."""
    graph, found = net._graph, list[Stored]()
    stacks: dict[Any, Stack] = {}
    names: dict[tuple[Stack, int], str] = {}
    for index, layer in enumerate(graph.layers):
        sources = [*_sources(graph, layer)] if layer.operator.is_matrix else []
        for own, places, is_kernel in sources:
            stack = stacks.setdefault((own.path, frozenset([own.inputs, own.outputs])), own)
            for number, place in enumerate(places):
                name = layer.name + f"[{number}]" * (len(places) > 1)
                if len(sources) > 1:
                    name = layer_name(stack.path) + f"[{place}]" * (stack.sizes[0] > 1)
                is_alone = is_kernel and len(sources) == 1
                found.append(
                    Stored(names.setdefault((stack, place), name), stack, place, index, is_alone, own != stack)
                )
    return tuple(found)


@functools.lru_cache(maxsize=8)
def plain_leaves(net: Net) -> dict[int, str]:
    """The path of each layer whose kernel is a leaf itself, which no other layer reads."""
    graph = net._graph
    uses = collections.Counter(path for layer in graph.layers for path in layer.kernel.leaves)
    return {
        each.layer: each.stack.path
        for each in stored_matrices(net)
        if each.is_kernel and uses[each.stack.path] == 1 and each.stack.order == (0, 1) and not each.stack.others
        if all(step.name == "transpose" for step in steps_behind([graph.layers[each.layer].kernel]))
    }


def each_once(stored: Sequence[Stored]) -> list[Stored]:
    first = {(each.stack, each.place): each for each in reversed(stored)}
    return [each for each in stored if first[each.stack, each.place] is each]


def _sources(graph: Graph, layer: GraphLayer) -> Iterator[tuple[Stack, list[int], bool]]:
    """The leaves behind a kernel, and the factors of any product in it, such as a LoRA update."""
    groups, inputs, outputs = layer.matrices
    starts = [(layer.kernel, [(_IN, inputs), (_GROUP, groups), (_OUT, outputs)])]
    for step in (step for step in steps_behind([layer.kernel]) if step.name == "dot_general"):
        for factor, summed, paired in zip(step.inputs, *step.options["dimension_numbers"], strict=True):
            roles = [_IN if axis in summed else _GROUP if axis in paired else _OUT for axis in range(len(factor.shape))]
            starts.append((factor, list(zip(roles, factor.shape, strict=True))))
    seen = set()
    for value, parts in starts:
        for stack, places, is_kernel in _back(value, parts, route(graph, value), layer.operator.kind != "conv"):
            if (stack.path, *places) not in seen and (value is layer.kernel or min(stack.sizes[1:]) > 1):
                seen.add((stack.path, *places))
                yield stack, places, is_kernel and value is layer.kernel


def _back(value: Value, parts: Any, way: list[Value], is_kernel: bool) -> Iterator[tuple[Stack, list[int], bool]]:
    """Follows the roles of a value's axes back to the leaves. It gives nothing for a leaf whose axes mix them."""
    if value not in way:
        return
    if (step := value.step) is None:
        yield from _of_leaf(value, parts, is_kernel)
        return
    for source in dict.fromkeys(source for source in step.inputs if source in way):
        order = step.options.get({"transpose": "permutation", "reshape": "dimensions"}.get(step.name, ""))
        if order is not None and (axes := _by_axis(parts, [source.shape[axis] for axis in order])):
            yield from _back(source, [part for axis in np.argsort(order) for part in axes[axis]], way, is_kernel)
        elif order is None and math.prod(source.shape) == math.prod(value.shape):
            yield from _back(source, parts, way, is_kernel and step.name in _KEEP_NORMS | {"slice", "unstack"})
        elif order is None and (whole := _of_whole(step, value, source, parts)):
            yield from _back(source, whole, way, is_kernel and _matrix_size(whole) == _matrix_size(parts))


def _matrix_size(parts: Parts) -> int:
    return math.prod(size for role, size in parts if isinstance(role, str))


def _of_whole(step: Step, value: Value, source: Value, parts: Parts) -> Parts | None:
    """The parts of an array of which `value` is a piece, or which is a piece of `value`."""
    shape, place = list(value.shape), step.outputs.index(value)
    starts: Any = step.options.get("start_indices")
    if step.name == "unstack":
        shape.insert(step.options["axis"], 1)
    if step.name in ("unstack", "split"):
        starts = [sum(step.options.get("sizes", [1] * place)[:place])] * len(shape)
    elif step.name == "dynamic_slice" and not any(start.leaves for start in step.inputs[1:]):
        starts = compute(step.inputs[1:], {})
    own = list(source.shape)
    if step.name == "stack":
        own.insert(step.options["axis"], 1)
    if step.name == "gather" or len(own) != len(shape) or not (axes := _by_axis(parts, shape)):
        return None
    whole: Parts = []
    for axis, (held, size) in enumerate(zip(axes, own, strict=True)):
        if size == shape[axis]:
            whole += held
        elif not held and starts is not None:
            whole.append((int(starts[axis]), size))
        elif len(held) == 1 and isinstance(held[0][0], str):
            whole.append((held[0][0], size))
        else:
            return None
    return whole


def _of_leaf(leaf: Value, parts: Parts, is_kernel: bool) -> Iterator[tuple[Stack, list[int], bool]]:
    # A grouped convolution stores its groups' outputs along one axis, as one matrix.
    for reading in (parts, [(_OUT if role == _GROUP else role, size) for role, size in parts]):
        if (axes := _by_axis(reading, leaf.shape)) is not None and all(len(held) <= 1 for held in axes):
            roles = [held[0][0] if held else 0 for held in axes]
            inputs, outputs = (tuple(i for i, role in enumerate(roles) if role == side) for side in (_IN, _OUT))
            stack = Stack(min(leaf.leaves), leaf.shape, inputs, outputs)
            places = np.arange(stack.sizes[0]).reshape([leaf.shape[axis] for axis in stack.others])
            picked: Any = tuple(slice(None) if roles[axis] == _GROUP else roles[axis] for axis in stack.others)
            yield stack, np.ravel(places[picked]).tolist(), is_kernel
            return


def _merged(parts: Parts) -> Parts:
    merged: Parts = []
    for role, size in (part for part in parts if part[1] > 1):
        joins = merged and merged[-1][0] == role and isinstance(role, str)
        merged.append((role, size * merged.pop()[1] if joins else size))
    return merged


def _by_axis(parts: Parts, shape: Sequence[int]) -> list[Parts] | None:
    """The parts that each axis of this shape holds, or None if they cannot be cut so."""
    pending, axes = _merged(parts)[::-1], []
    for length in shape:
        held: Parts = []
        while length > 1:
            role, size = pending.pop()
            if length % size and (size % length or isinstance(role, int)):
                return None
            pending += [(role, size // length)] if size > length else []
            held.append((role, min(size, length)))
            length //= min(size, length)
        axes.append(held)
    return axes
