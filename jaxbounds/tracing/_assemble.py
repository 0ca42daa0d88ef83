"""From the builder's nodes to a finished graph: dead nodes dropped, layers named, batch statistics found."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxbounds._base import Params
from jaxbounds.network import (
    GENERIC_LEAF_NAMES,
    Affine,
    Bias,
    GraphLayer,
    Layout,
    Node,
    Step,
    Value,
    layer_name,
    steps_behind,
)
from jaxbounds.tracing._builder import Builder, Draft
from jaxbounds.tracing._casts import widened
from jaxbounds.tracing._constants import is_float, is_root


def assemble(
    builder: Builder,
    last: int,
    output: Value,
    params: Params,
    arguments: Mapping[str, Value],
    labels: Mapping[str, str],
    untrained: frozenset[str],
) -> dict[str, Any]:
    """The fields of a `Graph` that its nodes decide."""
    live = {last}
    for index in range(last, 0, -1):
        if index in live:
            live.update(builder.nodes[index].inputs)
    numbers = {old: new for new, old in enumerate(sorted(live))}
    nodes: list[Node] = []
    placed: list[tuple[Draft, int]] = []
    for old in numbers:
        node = builder.nodes[old]
        if node.layer is not None:
            placed.append((builder.drafts[node.layer], len(nodes)))
            node = dataclasses.replace(node, operation=Affine(len(placed) - 1))
        elif isinstance(shift := node.operation, Bias):
            node = dataclasses.replace(node, operation=Bias(_name_of(shift.amount, arguments, labels), shift.amount))
        nodes.append(dataclasses.replace(node, inputs=tuple(numbers[source] for source in node.inputs)))
    names = _numbered([_name_of(draft.namesake, arguments, labels) for draft, _ in placed])
    layers = tuple(
        GraphLayer(name, draft.operator, i, draft.kernel, draft.bias, nodes[nodes[i].inputs[0]].shape, nodes[i].shape)
        for name, (draft, i) in zip(names, placed, strict=True)
    )
    steps = steps_behind([output])
    read = {value for step in steps for value in step.inputs}
    used = {name: value for name, value in arguments.items() if value in read}
    statistics = _batch_statistics(steps, layers)
    layout = Layout(
        {name: jax.ShapeDtypeStruct(value.shape, widened(value.dtype)) for name, value in used.items()},
        tuple(name for name in arguments if name not in used),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(tuple(x.shape), x.dtype) if hasattr(x, "dtype") else x, params),
        frozenset(name for name, value in used.items() if is_float(value)) - untrained - statistics,
    )
    roots = [step.outputs[0] for step in steps if is_root(step)]
    frozen_statistics = any(root.learned and not root.on_input and not root.leaves for root in roots)
    return {
        "nodes": tuple(nodes),
        "layers": layers,
        "layout": layout,
        "arguments": tuple(used.values()),
        "frozen_statistics": frozen_statistics,
        "statistics": statistics,
    }


def _name_of(weight: Value, arguments: Mapping[str, Value], labels: Mapping[str, str]) -> str:
    """A weight is named for its largest leaf."""
    if not weight.leaves:
        return "frozen"
    sizes = {labels.get(path, path): math.prod(arguments[path].shape) for path in sorted(weight.leaves)}
    # Keras calls a scale gamma; elsewhere that name tells a layer scale from the module that holds it.
    generic = GENERIC_LEAF_NAMES | ({"gamma"} if labels else set())
    return layer_name(max(sizes, key=lambda path: (sizes[path], path.rpartition("/")[2] in generic)), generic)


def _numbered(names: Sequence[str]) -> list[str]:
    """The uses of one leaf, tied, scanned or as experts, are numbered."""
    totals, seen = collections.Counter(names), collections.Counter[str]()
    numbered = []
    for name in names:
        numbered.append(f"{name}[{seen[name]}]" if totals[name] > 1 else name)
        seen[name] += 1
    return numbered


def _batch_statistics(steps: Sequence[Step], layers: Sequence[GraphLayer]) -> frozenset[str]:
    """By their use: a variance is a leaf whose root is taken, and a mean is subtracted and divided by that root."""
    variances = frozenset().union(
        *(step.inputs[0].leaves for step in steps if is_root(step) and _is_leaf(step.inputs[0]))
    )

    def means(value: Value, negative: bool, normalized: bool) -> Iterator[str]:
        if (step := value.step) is None:
            yield from value.leaves if negative and normalized else ()
            return
        for place, source in enumerate(step.inputs):
            flips = step.name == "neg" or (step.name, place) == ("sub", 1)
            divides = step.name in ("mul", "div") and step.inputs[1 - place].leaves & variances
            yield from means(source, negative != flips, normalized or bool(divides))

    normalizing = [layer for layer in layers if layer.bias is not None and layer.kernel.leaves & variances]
    found = ({*means(layer.bias, False, False)} - layer.kernel.leaves for layer in normalizing)  # type: ignore[arg-type]
    return variances.union(*found)


def _is_leaf(value: Value) -> bool:
    """Whether it is one leaf, at most rearranged and raised by a constant, unlike weight norm's sum of squares."""
    while (step := value.step) is not None:
        sources = [source for source in step.inputs if source.leaves]
        if len(sources) != 1 or step.name.startswith(("reduce_", "dot_general", "integer_pow", "square", "exp")):
            return False
        (value,) = sources
    return True
