"""What every plot shares: axes, users' text shown as it is written, and a scale for numbers of any size."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from jaxbounds._base import cell_text

AS_WRITTEN: dict[str, Any] = {"parse_math": False, "usetex": False}
# Past this power of ten, matplotlib's margins and ticks can overflow.
_MAX_EXPONENT = 100


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    # Importing pyplot brings in a window system, which callers with axes of their own may not want.
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def add_legend(ax: Axes, artists: Sequence[Artist], **place: Any) -> None:
    """Show labels as they are written. Left alone, matplotlib parses "$…$" and hides those that begin with "_"."""
    legend = ax.legend(artists, [" "] * len(artists), frameon=False, **place)
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set(text=artist.get_label(), **AS_WRITTEN)


def printable(label: object) -> str:
    """File names may hold control characters and undecodable bytes, which no font has."""
    return cell_text(str(label))


def name_ticks(axis: Axis, names: Iterable[object], **style: Any) -> None:
    labels = [printable(name) for name in names]
    axis.set_ticks(range(len(labels)), labels, **AS_WRITTEN, **style)


def on_log_scale(ax: Axes, logs: Sequence[np.ndarray], label: str) -> list[np.ndarray]:
    """Sets up the vertical axis for these natural logarithms, and returns the heights to draw them at."""
    exponents = [np.where(np.isfinite(log), log, np.nan) / math.log(10) for log in logs]
    if any((np.abs(exponent) > _MAX_EXPONENT).any() for exponent in exponents):
        ax.set_ylabel(f"log10 of {label}", **AS_WRITTEN)
        return exponents
    if not all(np.isnan(exponent).all() for exponent in exponents):
        ax.set_yscale("log")
    ax.set_ylabel(label, **AS_WRITTEN)
    return [10**exponent for exponent in exponents]


def logarithm(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(values)


def with_omissions(label: str, heights: np.ndarray) -> str:
    omitted = np.isnan(heights).sum()
    return f"{label} ({omitted} zero or not finite)" if omitted else label
