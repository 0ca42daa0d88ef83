"""Which axes of a program's values are one and the same."""

import math
from collections.abc import Iterator, Sequence

from jaxbounds.network import Shape, Step, Value

Axis = tuple[Value, int]


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def dot_labels(step: Step) -> tuple[list[int], list[int], list[int]]:
    """A `dot_general` as an einsum: a label for each axis of its two operands and of its result."""
    (summed, their_summed), (paired, their_paired) = step.options["dimension_numbers"]
    left = list(range(len(step.inputs[0].shape)))
    shared = dict(zip((*their_summed, *their_paired), (*summed, *paired), strict=True))
    right = [shared.get(axis, len(left) + axis) for axis in range(len(step.inputs[1].shape))]
    return left, right, [*paired, *(label for label in left + right if label not in shared.values())]


class Axes:
    """Which axes are one and the same, as an index is in an einsum. A step that does not keep one whole starts anew."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._parents: dict[Axis, Axis] = {}
        for step in steps:
            for first, second in _same_axes(step):
                if first[0].shape[first[1]] == second[0].shape[second[1]] > 1:
                    self._parents[self.of(*second)] = self.of(*first)

    def of(self, value: Value, axis: int) -> Axis:
        """The one axis that stands for all those that are the same as this."""
        found = value, axis
        while (parent := self._parents.get(found, found)) != found:
            found = parent
        self._parents[value, axis] = found
        return found


def _spans(shape: Shape) -> dict[tuple[int, int], int]:
    """Each long axis, by its size and that of all before it, which a reshape that keeps it whole keeps too."""
    return {(math.prod(shape[:axis]), shape[axis]): axis for axis in long_axes(shape)}


def _same_axes(step: Step) -> Iterator[tuple[Axis, Axis]]:
    result, options = step.outputs[0], step.options
    if step.name == "dot_general":
        first: dict[int, Axis] = {}
        for value, labels in zip((*step.inputs, result), dot_labels(step), strict=True):
            yield from ((first.setdefault(label, (value, axis)), (value, axis)) for axis, label in enumerate(labels))
        return
    for value in step.inputs:
        ours, theirs = list(range(len(value.shape))), list(range(len(result.shape)))
        if step.name == "transpose":
            ours = options["permutation"]
        elif step.name == "broadcast_in_dim":
            theirs = options["broadcast_dimensions"]
        elif "axes" in options:
            ours = [axis for axis in ours if axis not in options["axes"]]
        elif step.name in ("reshape", "squeeze"):
            before, after = _spans(value.shape), _spans(result.shape)
            ours, theirs = ([each[span] for span in before if span in after] for each in (before, after))
        if len(ours) == len(theirs):
            yield from (((value, a), (result, b)) for a, b in zip(ours, theirs, strict=True))
