"""What `print(net)` shows: a row for each layer and operation, with repeated blocks shown once."""

import dataclasses
import itertools
import math
import re
from collections.abc import Hashable, Sequence

from jaxbounds._base import Report, listed
from jaxbounds.network._graph import Graph
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._operations import Opaque

# A shorter table is shown whole, with every layer's name.
_FOLD_ABOVE = 40


@dataclasses.dataclass
class _Row:
    """`reads` holds the numbers of earlier rows, and 0 for the input."""

    name: str
    labels: list[str]
    kernel: str
    output: str
    reads: list[int]
    has_gain: bool = True
    constructs: tuple[str, ...] = ()

    @property
    def operation(self) -> str:
        labels = self.constructs or self.labels
        text = labels[0] if len(labels) == 1 else listed(dict.fromkeys(labels), 4)
        return text if self.has_gain else f"{text}: no gain"


def describe_graph(graph: Graph) -> Report:
    inputs = ", ".join(f"x[{path}] " * bool(path) + _dims(kind.shape) for path, kind in graph.inputs.kinds.items())
    title = f"Net of {len(graph.layers)} layers: {inputs} → {_dims(graph.output_shape)}"
    lists = {
        "Frozen layers, which do not depend on params": graph.frozen_layers,
        "Left out of the layers": graph.left_out,
        "Unused leaves of params": graph.layout.unused,
    }
    notes = [f"{heading}: {listed(names, 20)}" for heading, names in lists.items() if names]
    if graph.frozen_statistics:
        notes.append("Batch statistics are constants of the model, the same for all params.")
    if graph.original.ending:
        notes.append(f"The final {graph.original.ending} is left out: all results are about the logits before it.")
    return Report(title, [[["", "layer", "operation", "kernel", "output", "reads"], *_folded(_rows(graph))]], notes)


def describe_matrices(graph: Graph) -> Report:
    """The matrices of one leaf share a row."""
    rows = []
    for _, group in itertools.groupby(
        sorted(graph.layers, key=lambda layer: _leaf(graph, layer)), lambda x: x.kernel.leaves
    ):
        first, *others = group
        rows.append(
            [first.name + (f" … {others[-1].name}" if others else ""), str(1 + len(others)), _dims(first.kernel.shape)]
        )
    lists = {"Left out, since they are not stored as matrices of floats": graph.left_out}
    lists["Not matrices"] = tuple(path for path in graph.layout.unused if path not in graph.left_out)
    notes = [f"{heading}: {listed(names, 20)}" for heading, names in lists.items() if names]
    return Report(
        f"{len(graph.layers)} matrices, with no graph", [[["layer", "count", "inputs×outputs"], *rows]], notes
    )


def _leaf(graph: Graph, layer: GraphLayer) -> int:
    return list(graph.layout.used).index(min(layer.kernel.leaves))


def _dims(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _rows(graph: Graph) -> list[_Row]:
    """A construct with no gain, such as attention, is dozens of small operations; they share one row."""
    rows: list[_Row] = []
    row_of, merged = {0: 0}, _within_constructs(graph)
    for index, node in enumerate(graph.nodes[1:], 1):
        operation, reads = node.operation, [row_of[source] for source in node.inputs]
        output = _dims(node.shape[1:] if node.shape[:1] == (1,) else node.shape)
        if node.layer is not None:
            layer = graph.layers[node.layer]
            label = layer.operator.label if layer.bias is None else f"{layer.operator.label}, bias"
            rows.append(_Row(layer.name, [label], _dims(layer.kernel.shape), output, reads))
        elif not operation.label:
            row_of[index] = reads[0]
            continue
        elif index in merged and index - 1 in merged and rows and not rows[-1].has_gain:
            rows[-1].labels.append(operation.label)
            rows[-1].reads += [row for row in reads if row not in (*rows[-1].reads, len(rows))]
            rows[-1].output = output
        else:
            rows.append(_Row("", [operation.label], "", output, reads, index not in merged))
        if isinstance(operation, Opaque) and operation.kind:
            rows[-1].constructs += (operation.kind,)
        row_of[index] = len(rows)
    return rows


def _within_constructs(graph: Graph) -> set[int]:
    """The nodes from the first to the last one without a gain, in each stretch between two layers."""
    found: set[int] = set()
    for _, stretch in itertools.groupby(enumerate(graph.nodes), lambda entry: entry[1].layer is None):
        opaque = [index for index, node in stretch if not math.isfinite(node.operation.gain)]
        found.update(range(opaque[0], opaque[-1] + 1) if opaque else ())
    return found


def _folded(rows: Sequence[_Row]) -> list[list[str]]:
    def kind(row: _Row) -> Hashable:
        return re.sub(r"\d+", "", row.name + row.operation), row.kernel, row.output, len(row.reads)

    kinds, table, start = list(map(kind, rows)), [], 0
    while start < len(rows):
        length, repeats = _best_repeat(kinds[start:]) if len(rows) > _FOLD_ABOVE else (1, 1)
        for number, row in enumerate(rows[start : start + length], start + 1):
            reads = "" if row.reads == [number - 1] else ", ".join(str(source or "input") for source in row.reads)
            table.append([str(number), row.name, row.operation, row.kernel, row.output, reads])
        end = start + length * repeats
        if repeats > 1:
            last = next(row.name for row in reversed(rows[:end]) if row.name or row is rows[0])
            times = "once more" if repeats == 2 else f"{repeats - 1} more times"
            table.append(
                [f"{start + length + 1}–{end}", f"… {last}", f"rows {start + 1}–{start + length}, {times}", "", "", ""]
            )
        start = end
    return table


def _best_repeat(kinds: Sequence[Hashable]) -> tuple[int, int]:
    """The length and count of the block at the start whose folding saves most rows, or (1, 1)."""

    def repeats(length: int) -> int:
        return next(n for n in itertools.count(1) if kinds[n * length : (n + 1) * length] != kinds[:length])

    lengths = (length for length in range(1, len(kinds) // 2 + 1) if kinds[length] == kinds[0])
    options = [(length, count) for length in lengths if length * ((count := repeats(length)) - 1) >= 6]
    return max(options, key=lambda option: option[0] * (option[1] - 1), default=(1, 1))
