"""`jaxbounds inspect`: the spectra of a checkpoint's matrices, as they are stored.

The stable rank is Σσᵢ²/σ₁², and `rank_99` the least rank that keeps 99% of Σσᵢ². The rank counts the singular values
above 4ε times the Frobenius norm, for float32's ε; float64 arrays have NumPy's tolerance. Those of a large float32
matrix come from its Gram matrix in float64, which resolves 1e-8 of the largest: finer than the weights are stored.

A weight of one byte is multiplied by the `weight_scale` beside it, and other quantizations get no figure.
`benchmarks/large_checkpoint.py` times a checkpoint that is larger than memory.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxbounds._base import cell_text, listed
from jaxbounds.checkpoints import find, last_step, lazy_leaves, read_leaf, run_and_step
from jaxbounds.cli._axes import NoFigureError, Rules, Source, Traced
from jaxbounds.cli._data import Subtree, json_object, read_samples
from jaxbounds.cli._model import load_model, trace_model
from jaxbounds.cli._output import output_option, plain_console, print_whole, text_table
from jaxbounds.cli._quantized import companions, dequantized, is_quantized
from jaxbounds.linalg import host_power_law, host_singular_values
from jaxbounds.tables import save_table

_KERNEL_NOTE = (
    "* Several axes are joined into a matrix. For a convolution its figures are not operator norms, which also depend "
    "on the strides, the padding and the input's size. jaxbounds.spectral_norms gives those."
)
_AXES_NOTE = (
    "To get their figures, pass --model with --input, or say which axes are inputs and which outputs: "
    "--axes '*kernel=rest:-1' for Flax's convolutions, '*kernel=-2:-1' for scanned blocks, '*query*=0:1,2' for heads."
)
_REPLICAS_NOTE = (
    "Every array repeats itself along its first axis, as in a checkpoint that jax.pmap replicated. For the figures of "
    "each copy, leave that axis out of --axes. jaxbounds.checkpoints.load takes one copy when it is given `like`."
)
_FIGURES = {
    "largest": "largest\nsingular\nvalue",
    "frobenius": "Frobenius\nnorm",
    "stable_rank": "stable\nrank",
    "rank_99": "rank\nfor 99%\nenergy",
    "rank": "rank",
    "effective_rank": "eff.\nrank",
    "exponent": "α",
    "weighted_exponent": "α·log₁₀\nσ₁²",
}


def _figures(matrix: np.ndarray) -> dict[str, Any]:
    values = (
        np.linalg.svdvals(matrix.astype(np.complex128)) if np.iscomplexobj(matrix) else host_singular_values(matrix)
    )
    if not values[0]:
        return dict.fromkeys(_FIGURES, 0) | {
            "exponent": None,
            "weighted_exponent": None,
            "singular_values": values.tolist(),
        }
    energy = np.cumsum((values / values[0]) ** 2)
    # Rounding the entries to float32 moves a singular value by at most ε·‖W‖_F / 2. Float64 has NumPy's tolerance.
    tolerance = values[0] * 4 * math.sqrt(energy[-1]) * float(np.finfo(np.float32).eps)
    if matrix.dtype in (np.float64, np.complex128):
        tolerance = values[0] * max(matrix.shape) * np.finfo(np.float64).eps
    shares = values[values > 0] / values.sum()
    exponent = float(host_power_law(values).exponent)
    return {
        "largest": float(values[0]),
        "frobenius": float(values[0] * np.sqrt(energy[-1])),
        "stable_rank": float(energy[-1]),
        "rank_99": int(np.searchsorted(energy, 0.99 * energy[-1]) + 1),
        "rank": int(np.sum(values > tolerance)),
        "effective_rank": float(np.exp(-shares @ np.log(shares))),
        "exponent": None if math.isnan(exponent) else exponent,
        "weighted_exponent": None if math.isnan(exponent) else exponent * 2 * math.log10(values[0]),
        "singular_values": values.tolist(),
    }


def _rows(name: str, leaf: np.ndarray, stack: Any, about: dict[str, Any]) -> Iterator[dict[str, Any]]:
    count, *sides = stack.sizes
    is_joined = sum(leaf.shape[axis] > 1 for axis in stack.inputs + stack.outputs) > 2
    about = about | {"reshaped": is_joined, "matrix": sides}
    for place, matrix in enumerate(stack.matrices(leaf)):
        figures = _figures(matrix) if np.isfinite(matrix).all() else {}
        yield about | {"name": name + f"[{place}]" * (count > 1)} | figures


def _inspected(path: Path, subtree: str | None, axes: Rules | Traced | None, max_bytes: int) -> dict[str, Any]:
    leaves, source = lazy_leaves(path, subtree, max_bytes), Source.of(path)
    if isinstance(axes, Rules):
        axes.require_matches(list(leaves))
    scales = {name: companions(name, list(leaves)) for name, leaf in leaves.items() if is_quantized(leaf)}
    found: dict[str, Any] = {
        "checkpoint": str(path),
        "weights": [],
        "not_finite": [],
        "no_figure": {},
        "not_matrices": [],
    }
    copies = set()
    for name, lazy in leaves.items():
        leaf = read_leaf(name, lazy, max_bytes)
        about = {"name": name, "shape": leaf.shape, "dtype": leaf.dtype.name}
        found["not_finite"] += [] if np.isfinite(leaf).all() else [name]
        copies.add(len(leaf) if leaf.ndim and all(np.array_equal(part, leaf[0]) for part in leaf) else 0)
        is_scale = any(name in beside for beside in scales.values())
        try:
            stack = (axes or source).stack(name, leaf.shape) if leaf.ndim > 1 and leaf.size and not is_scale else None
            if stack and scales.get(name):
                leaf = dequantized(leaf, {n: read_leaf(n, leaves[n], max_bytes) for n in scales[name]}, source)
        except NoFigureError as error:
            found["no_figure"][name] = str(error)
            found["weights"].append(about)
        else:
            found["weights"] += _rows(name, leaf, stack, about) if stack else []
            found["not_matrices"] += [] if stack else [name]
    types = ", ".join(sorted({leaf.dtype.name for leaf in leaves.values()}))
    size = sum(math.prod(leaf.shape) for leaf in leaves.values())
    notes = [_KERNEL_NOTE] * any(weight.get("reshaped") for weight in found["weights"])
    notes += [_REPLICAS_NOTE] * (len(copies) == 1 and copies.pop() > 1)
    return found | {"summary": f"{size:,} numbers in {len(leaves)} arrays of {types}", "notes": notes}


def _print(found: dict[str, Any]) -> None:
    console = plain_console()
    console.print(f"{cell_text(found['checkpoint'])}: {found['summary']}", soft_wrap=True)
    rows = [
        [row["name"], "×".join(map(str, row["shape"])) + "*" * row.get("reshaped", 0), *map(row.get, _FIGURES)]
        for row in found["weights"]
    ]
    print_whole(console, text_table(["array", "shape", *_FIGURES.values()], rows, text_columns=["array"]))
    if found["not_matrices"]:
        console.print(f"Not shown: {len(found['not_matrices'])} that are not matrices, such as biases.")
    if found["not_finite"]:
        console.print(f"NaN or infinity in: {cell_text(', '.join(found['not_finite']))}")
    for note in found["notes"]:
        console.print(cell_text(note), soft_wrap=True)


def _reasons(no_figure: dict[str, str]) -> list[str]:
    by_reason = {reason: [name for name in no_figure if no_figure[name] == reason] for reason in no_figure.values()}
    return [
        f"No figure for {listed(names, 3)}: {reason}." + f" {_AXES_NOTE}" * ("axes" in reason)
        for reason, names in by_reason.items()
    ]


def _last_steps(checkpoint: str) -> list[Path]:
    """Each run's. Checkpoints with no step, such as `best` and `final`, are all taken."""
    try:
        return [last_step(checkpoint)]
    except ValueError:
        paths = find(checkpoint)
    last = {(run, path if step is None else None): path for path in paths for run, step in [run_and_step(path)]}
    return list(last.values())


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, a Hugging Face folder, a run, or a folder of runs.")],
    subtree: Subtree = None,
    axes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=IN:OUT",
            help="A matrix's input and output axes, as in '*kernel=rest:-1' or '*query*=0:1,2'; or PATTERN=none. "
            "Repeat it for other arrays. Only those that it names are matrices.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="file.py:object, as for evaluate, to tell the axes.")] = None,
    shape: Annotated[
        Path | None, typer.Option("--input", help="With --model: one input's shape, such as 128:int32, or an npz file.")
    ] = None,
    model_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for building the model.")] = "{}",
    call_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for calling the model.")] = "{}",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every singular value.")] = False,
    output: Annotated[Path | None, output_option("Also save the table: .csv or .json.")] = None,
    max_gib: Annotated[
        float, typer.Option(metavar="GIB", min=0, max=1e6, help="Refuse to hold more GiB than this at once.")
    ] = 16,
) -> None:
    """Show the spectrum, its shape and the rank of each matrix in a checkpoint."""
    if (model is None) != (shape is None) or (model and axes):
        raise ValueError("give --model together with --input, such as --input 28x28x1, and then no --axes")
    paths, max_bytes = _last_steps(checkpoint), int(max_gib * 2**30)
    told: Rules | Traced | None = Rules.of(axes) if axes else None
    if model and shape:
        built = load_model(model, json_object(model_kwargs, "--model-kwargs"))
        example, calling = (
            read_samples(shape, None, None, None, max_bytes).example,
            json_object(call_kwargs, "--call-kwargs"),
        )
        told = Traced(trace_model(built, paths, example, calling, subtree)[0])
    reports = []
    for path in paths:
        try:
            found = _inspected(path, subtree, told, max_bytes)
        except ValueError as error:
            if len(paths) == 1:
                raise
            found = {"checkpoint": str(path), "summary": str(error), "weights": [], "notes": []}
            found |= {"not_finite": [], "no_figure": {}, "not_matrices": []}
        found["notes"] += _reasons(found["no_figure"])
        reports.append(found)
        if not as_json:
            _print(found)
    if output is not None:
        rows = [
            row | {"checkpoint": found["checkpoint"], "shape": "×".join(map(str, row["shape"]))}
            for found in reports
            for row in found["weights"]
        ]
        save_table(output, rows, [*["checkpoint"] * (len(paths) > 1), "name", "shape", "dtype", *_FIGURES])
    if as_json:
        print(json.dumps(reports[0] if len(paths) == 1 else reports))
