"""The sections of a report that follow the layers and the columns along training."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbounds._base import listed
from jaxbounds.reports._html import figure_of, image, tag
from jaxbounds.tables import DELTA_COLUMN, LAYERS, SIZE_COLUMN, held_settings

if TYPE_CHECKING:
    import pandas as pd

_PANELS_IN_A_FIGURE, _MOST_RUNS = 6, 12


def _of_layers(table: "pd.DataFrame") -> dict[str, list[str]]:
    """The columns of each figure that every layer has. A user's own are known by having those layers' names."""
    names, found = [str(name) for name in table], dict[str, list[str]]()
    for name in (name for name in names if name.startswith(LAYERS)):
        found.setdefault(name.split(".")[1], []).append(name)
    layers = list(dict.fromkeys(name.split(".", 2)[2] for columns in found.values() for name in columns))
    for name in (name for name in names if layers and name.endswith(f".{layers[0]}") and not name.startswith(LAYERS)):
        columns = [f"{name.removesuffix(layers[0])}{layer}" for layer in layers]
        found |= {name.removesuffix(f".{layers[0]}"): columns} if set(columns) <= set(names) else {}
    return found


def _has_numbers(table: "pd.DataFrame", columns: Any) -> bool:
    return bool(np.isfinite(table[columns].to_numpy(np.float64, na_value=np.nan)).any())


def layer_curves(table: "pd.DataFrame") -> Iterator[str]:
    from jaxbounds import plot

    figures = {name: columns for name, columns in _of_layers(table).items() if _has_numbers(table, columns)}
    if not figures:
        return
    yield tag("h2", "Layer by layer")
    views, note = _views(table)
    yield tag("p", note)
    for name, columns in figures.items():
        for rows, by in (view for view in views if _has_numbers(view[0], columns)):
            figure = figure_of(plot.height_for(len(columns)))
            plot.layers(rows, name, by=by, ax=figure.subplots())
            yield image(figure, "One number of each layer along training")


def _views(table: "pd.DataFrame") -> tuple[list[tuple["pd.DataFrame", str | None]], str]:
    """The rows of each figure and what its panels are by; and in words what those show."""
    runs = list(dict.fromkeys(table["run"])) if "run" in table else []
    if len(runs) <= _PANELS_IN_A_FIGURE or not table.duplicated("run").any():
        return [(table, None)], "Every layer of every run."
    if len(runs) <= _MOST_RUNS:
        halves = runs[: len(runs) // 2], runs[len(runs) // 2 :]
        return [(table[table["run"].isin(half)], None) for half in halves], "Every layer of every run."
    varied = [name for name in held_settings(table) if 1 < table[name].nunique(dropna=False) <= _MOST_RUNS]
    note = f"There are {len(runs)} runs, so each panel is a median over runs. plot.layers draws any that you choose."
    return [(table, name) for name in varied] or [(table.assign(runs="all"), "runs")], note


def column_curves(table: "pd.DataFrame") -> Iterator[str]:
    from jaxbounds import plot

    if not {"step", "run"} <= set(table) or not table.duplicated("run").any():
        return
    stepped = table[table["step"].notna()]
    others = {
        "step",
        DELTA_COLUMN,
        SIZE_COLUMN,
        *held_settings(table),
        *(n for each in _of_layers(table).values() for n in each),
    }
    numeric = [name for name in stepped.select_dtypes("number") if name not in others]
    names = [name for name in numeric if _has_numbers(stepped, name)]
    if stepped["step"].nunique() < 2 or not names:
        return
    yield tag("h2", "Along training")
    empty = [str(name) for name in numeric if name not in names]
    notes = [f"No finite value to draw: {listed(empty, len(empty))}."] * bool(empty)
    notes += [f"Rows with no step are only in the table: {len(table) - len(stepped)}."] * (len(stepped) < len(table))
    yield tag("p", " ".join(["Every column, with a curve for each run.", *notes]))
    rows = math.ceil(len(names) / 3)
    figure = figure_of(2.4 * rows, layout="none")
    figure.subplots_adjust(0.07, 0.2 / rows, 0.99, 1 - 0.14 / rows, wspace=0.28, hspace=0.5)
    for place, name in enumerate(names, 1):
        ax = plot.column(stepped, name, ax=figure.add_subplot(rows, 3, place))
        ax.set_title(ax.get_ylabel(), fontsize="small", parse_math=False)
        ax.set_ylabel("")
        ax.tick_params(which="both", labelsize="small")
        # The runs have the same colours in every plot, so one legend serves.
        if (legend := ax.get_legend()) and place > 1:
            legend.remove()
        elif legend:
            for text in legend.get_texts():
                text.set_fontsize("x-small")
    yield image(figure, "Columns against the training step")
