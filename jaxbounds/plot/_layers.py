"""One number of every layer, along training."""

import os.path
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from jaxbounds.plot._axes import AS_WRITTEN, add_legend, axes_or_new, name_ticks, printable
from jaxbounds.plot._tables import cells_of, numbers_of
from jaxbounds.tables import LAYERS

if TYPE_CHECKING:
    import pandas as pd

# Matplotlib has this many colours. More layers get a row of a heat map each.
_MOST_CURVES = 10
# The share of a panel's place that it fills.
_FILLED = 0.9


class _Panel(NamedTuple):
    """`values` has a row for each layer, and a column for each of the `steps`."""

    title: str
    steps: np.ndarray
    values: np.ndarray


def layers(table: "pd.DataFrame", name: str, *, by: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw one number of every layer along training, with runs side by side on one scale.

    Up to ten layers are curves. More are the rows of a heat map, in which like layers of all blocks stand together. If
    each run has a single checkpoint, the runs themselves are the horizontal axis. A missing value leaves a gap.

    Args:
        table: The result of `evaluate`.
        name: "spectral_norm" or "stable_rank"; or a column of your own that has a number for each layer.
        by: A column, such as a hyperparameter, with a panel for each of its values. Runs that share one are drawn as
            their median. By default each run has a panel.
        ax: The axes to draw on. By default, those of a new figure that is large enough.

    Returns:
        The axes.

    Examples:
        >>> import pandas as pd, jaxbounds as jb
        >>> from matplotlib.figure import Figure
        >>> table = pd.DataFrame({"run": "a", "step": [0, 10], "layers.spectral_norm.head": [1.0, 3.0]})
        >>> jb.plot.layers(table, "spectral_norm", ax=Figure().subplots()).lines[0].get_ydata()
        array([1., 3.])
    """
    columns = _columns(table, name)
    panels = _panels(table, list(columns.values()), by)
    values = np.concatenate([panel.values.ravel() for panel in panels])
    if np.isnan(values).all():
        raise ValueError(f"No row has a finite {name!r} of any layer.")
    # Colours tell fewer sizes apart than heights do.
    is_log = 0 < (20 if len(columns) <= _MOST_CURVES else 4) * np.nanmin(values) < np.nanmax(values)
    is_along = any(len(panel.steps) > 1 for panel in panels)
    if ax is None:
        ax = axes_or_new(None)
        ax.figure.set(size_inches=(float(np.clip(4 + 1.8 * len(panels) * is_along, 7, 40)), height_for(len(columns))))
    label = printable(name.removeprefix(LAYERS)).replace("_", " ")
    if not is_along:
        name_ticks(ax.xaxis, [panel.title for panel in panels], rotation=90 * (sum(len(p.title) for p in panels) > 50))
        panels = [_Panel("", np.arange(len(panels)), np.concatenate([panel.values for panel in panels], 1))]
    elif len(panels) > 1:
        panels = _side_by_side(ax, panels)
    ax.set_xlabel("step" if is_along else printable(by or "run"), **AS_WRITTEN)
    (_as_curves if len(columns) <= _MOST_CURVES else _as_rows)(ax, list(columns), panels, label, is_log)
    return ax


def height_for(count: int) -> float:
    """In inches, so that each layer's name can be read."""
    return 4 if count <= _MOST_CURVES else 1.8 + 0.125 * count


def _columns(table: "pd.DataFrame", name: str) -> dict[str, str]:
    """By the layer's name."""
    for prefix in (f"{LAYERS}{name}.", f"{name}.", f"measures.{name}.", f"measures.{name}s."):
        if found := {column.removeprefix(prefix): column for column in map(str, table) if column.startswith(prefix)}:
            return found
    raise ValueError(
        f"The table has no columns '{LAYERS}{name}.…'. evaluate gives spectral_norm and stable_rank by default, and "
        "with columns=['layers']."
    )


def _panels(table: "pd.DataFrame", columns: list[str], by: str | None) -> list[_Panel]:
    import pandas as pd

    values = np.stack([numbers_of(table, column) for column in columns], 1)
    frame = pd.DataFrame(np.where(np.isfinite(values), values, np.nan))
    steps = numbers_of(table, "step") if "step" in table else np.full(len(table), np.nan)
    runs = table["run"].astype(str).to_numpy() if "run" in table else np.full(len(table), "")
    keys = pd.Series(runs if by is None else cells_of(table, by).to_numpy())
    panels = []
    for key, rows in frame.groupby(keys, sort=by is not None and keys.dtype.kind in "fi", dropna=False):
        # A checkpoint with no step, such as `final`, follows the others.
        own = steps[rows.index]
        last = np.nanmax(own) * 1.1 + 1 if np.isfinite(own).any() else 0
        medians = rows.groupby(np.where(np.isfinite(own), own, last)).median()
        title = printable(key if by is None else f"{by} = {key:g}" if isinstance(key, float) else f"{by} = {key}")
        panels.append(_Panel(title, medians.index.to_numpy(np.float64), medians.to_numpy().T))
    if by is None and len(panels) > 1:
        folder = os.path.commonprefix([panel.title for panel in panels]).rfind("/") + 1  # noqa: RUF071
        panels = [panel._replace(title=panel.title[folder:]) for panel in panels]
    return panels


def _side_by_side(ax: Axes, panels: list[_Panel]) -> list[_Panel]:
    """The panels with their steps as places on one axis, which is labelled for them."""
    low, high = min(panel.steps[0] for panel in panels), max(panel.steps[-1] for panel in panels)
    shown = np.array([low, (low + high) / 2, high])

    def places(number: int, steps: np.ndarray) -> np.ndarray:
        return number + _FILLED * (steps - low) / (high - low)

    ticks = np.concatenate([places(number, shown) for number in range(len(panels))])
    ax.set_xticks(ticks, [f"{step:g}" for step in shown] * len(panels), fontsize="small", rotation=90)
    titles = ax.secondary_xaxis("top")
    is_crowded = max(len(panel.title) for panel in panels) * len(panels) > 9 * ax.figure.bbox.width / ax.figure.dpi
    style: Any = {"rotation": 30, "ha": "left"} if is_crowded else {}
    titles.set_xticks(ticks[1::3], [panel.title for panel in panels], **AS_WRITTEN, **style)
    titles.tick_params(length=0)
    for number in range(1, len(panels)):
        ax.axvspan(number - 0.055, number - 0.045, color="0.6", linewidth=0)
    ax.set_xlim(-0.05, len(panels) - 0.05)
    return [panel._replace(steps=places(number, panel.steps)) for number, panel in enumerate(panels)]


def _as_curves(ax: Axes, names: list[str], panels: list[_Panel], label: str, is_log: bool) -> None:
    for panel in panels:
        lines = [
            ax.plot(panel.steps, row, color=f"C{index}", marker=".", label=printable(name))[0]
            for index, (name, row) in enumerate(zip(names, panel.values, strict=True))
        ]
    ax.set_yscale("log" if is_log else "linear")
    ax.set_ylabel(label, **AS_WRITTEN)
    add_legend(ax, lines, loc="center left", bbox_to_anchor=(1, 0.5))


def _as_rows(ax: Axes, names: list[str], panels: list[_Panel], label: str, is_log: bool) -> None:
    families = [re.sub(r"\d+", "", name) for name in names]
    order = sorted(
        range(len(names)), key=lambda i: (families.index(families[i]), *map(int, re.findall(r"\d+", names[i])))
    )
    values = np.concatenate([panel.values.ravel() for panel in panels])
    scale = (LogNorm if is_log else Normalize)(np.nanmin(values), np.nanmax(values))
    colors = matplotlib.colormaps["viridis"].with_extremes(bad="0.9")
    for panel in panels:
        steps = panel.steps
        reach = 0.5 if len(panels) == 1 and np.array_equal(steps, np.arange(len(steps))) else 0.03 * (len(steps) == 1)
        edges = np.r_[steps[0] - reach, (steps[1:] + steps[:-1]) / 2, steps[-1] + reach]
        mesh = ax.pcolormesh(edges, np.arange(len(names) + 1) - 0.5, panel.values[order], norm=scale, cmap=colors)
    for row in range(1, len(names)):
        if families[order[row]] != families[order[row - 1]]:
            ax.axhline(row - 0.5, color="white", linewidth=1)
    name_ticks(ax.yaxis, [names[index] for index in order], fontsize=7)
    ax.set_ylim(len(names) - 0.5, -0.5)
    bar = ax.figure.colorbar(mesh, ax=ax, shrink=min(1, 3 / height_for(len(names))), anchor=(0, 1), pad=0.02)
    bar.set_label(label, **AS_WRITTEN)
