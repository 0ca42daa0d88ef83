"""`jaxbounds inspect`: what can be said of a checkpoint's arrays without its model."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxbounds._base import cell_text
from jaxbounds.checkpoints import last_step, stream_leaves, typed
from jaxbounds.cli._data import Subtree
from jaxbounds.cli._output import output_option, plain_console, print_whole, text_table
from jaxbounds.linalg import host_power_law, host_singular_values
from jaxbounds.tables import save_table

_KERNEL_NOTE = (
    "* Reshaped to a matrix with a column for each index of its last axis. A kernel's figures are not operator norms: "
    "a convolution's norm also depends on its strides, padding and input size. jaxbounds.spectral_norms gives that."
)
_REPLICAS_NOTE = (
    "Every array repeats itself along its first axis, as in a checkpoint that jax.pmap replicated. The figures are "
    "those of all the copies together. jaxbounds.checkpoints.load takes one copy when it is given `like`."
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


def _figures(array: np.ndarray) -> dict[str, Any]:
    matrix = array.reshape(-1, array.shape[-1])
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
    # NumPy's tolerance. At half precision's own it would pass the largest singular value.
    tolerance = (
        values[0] * array.size / len(values) * np.finfo(np.float64 if array.dtype == np.float64 else np.float32).eps
    )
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


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, a Hugging Face folder, or a run's folder.")],
    subtree: Subtree = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every singular value.")] = False,
    output: Annotated[Path | None, output_option("Also save the table: .csv or .json.")] = None,
    max_gib: Annotated[
        float, typer.Option(metavar="GIB", min=0, max=1e6, help="Refuse to hold more GiB than this at once.")
    ] = 16,
) -> None:
    """Show the spectrum, its shape and the rank of each weight in a checkpoint, with no model."""
    path = last_step(checkpoint)
    weights, not_finite, sizes, types, copies = [], [], [], set(), set()
    for name, stored in stream_leaves(path, subtree, int(max_gib * 2**30)):
        leaf = typed(name, stored, None)
        is_finite = np.isfinite(leaf).all()
        not_finite += [] if is_finite else [name]
        if leaf.ndim > 1 and leaf.size:
            about = {"name": name, "shape": leaf.shape, "dtype": leaf.dtype.name, "reshaped": leaf.ndim > 2}
            weights.append(about | (_figures(leaf) if is_finite else {}))
        sizes.append(leaf.size)
        types.add(leaf.dtype.name)
        copies.add(len(leaf) if leaf.ndim and all(np.array_equal(part, leaf[0]) for part in leaf) else 0)
    notes = [_KERNEL_NOTE] if any(weight["reshaped"] for weight in weights) else []
    if len(copies) == 1 and copies.pop() > 1:
        notes.append(_REPLICAS_NOTE)
    if output is not None:
        saved = [row | {"shape": "×".join(map(str, row["shape"]))} for row in weights]
        save_table(output, saved, ["name", "shape", "dtype", *_FIGURES])
    if as_json:
        print(json.dumps({"checkpoint": str(path), "weights": weights, "not_finite": not_finite, "notes": notes}))
        return

    console = plain_console()
    summary = f"{sum(sizes):,} numbers in {len(sizes)} arrays of {', '.join(sorted(types))}"
    console.print(f"{cell_text(path)}: {summary}", soft_wrap=True)
    rows = [
        [row["name"], "×".join(map(str, row["shape"])) + ("*" if row["reshaped"] else ""), *map(row.get, _FIGURES)]
        for row in weights
    ]
    print_whole(console, text_table(["array", "shape", *_FIGURES.values()], rows, text_columns=["array"]))
    if len(weights) < len(sizes):
        console.print(f"Not shown: {len(sizes) - len(weights)} that are not matrices, such as biases.")
    if not_finite:
        console.print(f"NaN or infinity in: {cell_text(', '.join(not_finite))}")
    for note in notes:
        console.print(note, soft_wrap=True)
