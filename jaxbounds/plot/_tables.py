"""Plots of the tables that `evaluate`, `rank_measures` and `truncation_curve` return."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxbounds.plot._axes import AS_WRITTEN, add_legend, axes_or_new, logarithm, name_ticks, on_log_scale, printable

if TYPE_CHECKING:
    import pandas as pd

# Matplotlib has this many colours, so a longer legend could not be read.
_MAX_LEGEND = 10
_LABELS = {"share": "share of parameters kept, in the layers that are cut", "parameters": "parameters kept"}
_STATISTICS = {
    "tau": "Kendall's τ with the gap",
    "granulated_tau": "granulated τ with the gap",
    "cmi": "conditional mutual information with the gap",
    "worst_sign_error": "worst-case sign error",
}


def column(
    table: "pd.DataFrame",
    name: str,
    *,
    against: str = "step",
    by: str | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column of a table against another, such as the step or a width that you have added.

    Each row is a point, and a line joins the medians of those that share a place. Rows with no finite value are
    left out, and counted beside the axis.

    Args:
        table: The result of `evaluate`.
        name: The column for the vertical axis.
        against: The column for the horizontal axis.
        by: A column with a curve for each of its values. Against the step, this is the run by default.
        log: Whether the vertical axis is logarithmic. By default, if the values are positive and span a factor of 20.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import pandas as pd
        >>> from matplotlib.figure import Figure
        >>> from jaxbounds import plot
        >>> table = pd.DataFrame({"width": [64, 32], "measures.lipschitz": [5.0, 3.0]})
        >>> plot.column(table, "measures.lipschitz", against="width", ax=Figure().subplots()).lines[0].get_ydata()
        array([3., 5.])
    """
    by = "run" if by is None and against == "step" and "run" in table else by
    x, y = numbers_of(table, against), numbers_of(table, name)
    groups = np.array([printable(cell) for cell in cells_of(table, by)] if by is not None else [""] * len(table))
    # From all the rows, so that a run has one colour in the plots of all columns.
    colors = {group: f"C{place}" for place, group in enumerate(dict.fromkeys(groups.tolist()))} if by else {}
    shown = np.isfinite(x) & np.isfinite(y) & ((y > 0) | (not log))
    if not shown.any():
        raise ValueError(f"No row can be drawn: each lacks a finite {name!r} or {against!r}.")
    x, y, groups = x[shown], y[shown], groups[shown]

    ax = axes_or_new(ax)
    label = printable(name) + (f" ({(~shown).sum()} of {len(table)} rows left out)" if not shown.all() else "")
    if log or (log is None and y.min() > 0 and y.max() / 20 > y.min()):
        (y,) = on_log_scale(ax, [logarithm(y)], label)
    else:
        ax.set_ylabel(label, **AS_WRITTEN)
    lines = []
    for group in dict.fromkeys(groups.tolist()):
        own_x, own_y = x[groups == group], y[groups == group]
        places = np.unique(own_x)
        medians = [np.median(own_y[own_x == place]) for place in places]
        lines += ax.plot(places, medians, marker=".", label=group, color=colors.get(group))
        if len(places) < len(own_x):
            ax.scatter(own_x, own_y, s=12, color=lines[-1].get_color(), alpha=0.4, linewidths=0)
    ax.set_xlabel(printable(against), **AS_WRITTEN)
    if by is not None and len(lines) <= _MAX_LEGEND:
        add_legend(ax, lines)
    return ax


def ranking(scores: "pd.DataFrame", *, statistic: str = "tau", ax: Axes | None = None) -> Axes:
    """Draw each column's score with its interval, the best at the top.

    Args:
        scores: The result of `rank_measures`.
        statistic: "tau", "granulated_tau", "tau.NAME", "cmi" or "worst_sign_error".
        ax: The axes to draw on. By default, those of a new figure that is tall enough.

    Returns:
        The axes.

    Examples:
        >>> import pandas as pd, jaxbounds as jb
        >>> from matplotlib.figure import Figure
        >>> table = pd.DataFrame({"train_error": 0.0, "test_error": [0.1, 0.2, 0.3], "a": [3, 2, 1], "b": [1, 2, 3]})
        >>> ax = jb.plot.ranking(jb.rank_measures(table), ax=Figure().subplots())
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['b', 'a']
    """
    is_error = statistic == "worst_sign_error"
    ends = ("",) * 3 if statistic == "cmi" else ("", "_low", "_high")
    value, low, high = (numbers_of(scores, f"{statistic}{end}") for end in ends)
    order = np.argsort(value if is_error else -value, kind="stable")
    if ax is None:
        ax = axes_or_new(None)
        ax.figure.set(size_inches=(7, 1.2 + 0.25 * len(order)))
    rows = np.arange(len(order))
    (points,) = ax.plot(value[order], rows, "o")
    ax.hlines(rows, low[order], high[order], color=points.get_color(), alpha=0.5)
    ax.axvline(0.5 if is_error else 0, color="0.5", linewidth=0.8, linestyle=":")  # what guessing scores
    name_ticks(ax.yaxis, (f"{scores.index[row]}{' (undefined)' if np.isnan(value[row]) else ''}" for row in order))
    ax.set(xlim=(-0.05 if is_error or statistic == "cmi" else -1.05, 1.05), ylim=(len(order) - 0.5, -0.5))
    varied = f"Kendall's τ with the gap, varying only {printable(statistic.removeprefix('tau.'))}"
    ax.set_xlabel(_STATISTICS.get(statistic, varied), **AS_WRITTEN)
    return ax


def truncation_curve(
    curves: "Mapping[str, pd.DataFrame] | pd.DataFrame",
    name: str = "loss",
    *,
    against: str = "share",
    ax: Axes | None = None,
) -> Axes:
    """Draw how the loss grows as a network is cut to lower rank.

    Args:
        curves: The result of `jb.truncation_curve`, or a mapping from each curve's label to one.
        name: "loss" or "error".
        against: "share", "parameters" or "rank".
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import pandas as pd
        >>> from matplotlib.figure import Figure
        >>> from jaxbounds import plot
        >>> curve = pd.DataFrame({"share": [1.0, 0.5], "loss": [2.0, 3.0]})
        >>> plot.truncation_curve({"plain": curve}, ax=Figure().subplots()).lines[0].get_ydata()
        array([3., 2.])
    """
    named = curves if isinstance(curves, Mapping) else {"": curves}
    points = {label: (numbers_of(curve, against), numbers_of(curve, name)) for label, curve in named.items()}
    ax = axes_or_new(ax)
    lines = [
        ax.plot(x[x.argsort()], y[x.argsort()], marker="o", label=printable(label))[0]
        for label, (x, y) in points.items()
    ]
    if against == "rank":
        ax.set_xscale("symlog", base=2, linthresh=1)
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel(_LABELS.get(against, printable(against)), **AS_WRITTEN)
    ax.set_ylabel(printable(name), **AS_WRITTEN)
    if isinstance(curves, Mapping):
        add_legend(ax, lines)
    return ax


def cells_of(table: "pd.DataFrame", name: str) -> "pd.Series":
    if name not in table:
        raise ValueError(f"The table has no column {name!r}. It has: {', '.join(map(str, table.columns))}.")
    return table[name]


def numbers_of(table: "pd.DataFrame", name: str) -> np.ndarray:
    cells = cells_of(table, name)
    try:
        return cells.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {name!r} does not hold numbers.") from error
