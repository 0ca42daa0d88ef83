"""Distributions of margins."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxbounds.margins import Sample, labelled_margins
from jaxbounds.plot._axes import add_legend, axes_or_new

Margins = ArrayLike | Sample | Sequence[ArrayLike | Sample]


def margin_distributions(
    margins: Mapping[str, Margins] | Margins,
    *,
    ax: Axes | None = None,
    bins: int = 30,
    cumulative: bool = False,
    xlabel: str = "margin",
) -> Axes:
    """Draw the distribution of one set of margins, or of several on one scale.

    Normalized margins can differ by orders of magnitude, so each set gets bins over its own range, and its density is
    scaled to a peak of 1. Margins that are not finite are left out, and counted in the legend.

    Args:
        margins: One array shaped [n], or a mapping from each curve's label to its array. For sequences, give the
            `Sample` in place of the array: each position that counts is drawn. For several seeds, give a list of
            those, or their stack from `vmap` or `sweep`: the curve is then their median, in a band that holds them all.
        ax: The axes to draw on. By default, those of a new figure.
        bins: The number of bins for each density.
        cumulative: Draw the share of margins at or below each value, in place of the density.
        xlabel: The label of the horizontal axis.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxbounds import plot
        >>> ax = plot.margin_distributions({"true": [2.0, 3.0], "random": [-0.5, 1.0]}, ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['true', 'random']

    References:
        Bartlett, Foster and Telgarsky, Spectrally-normalized margin bounds for neural networks, arXiv 1706.08498.
    """
    named = margins if isinstance(margins, Mapping) else {"margins": margins}
    curves = {str(label): _by_seed(values) for label, values in named.items()}
    if not curves:
        raise ValueError("margins is empty. Pass an array, or a mapping from labels to arrays.")
    for label, values in ((label, values) for label, seeds in curves.items() for values in seeds):
        if values.ndim != 1 or values.size == 0:
            raise ValueError(
                f"{label!r} has shape {values.shape}, but must be one checkpoint's margins, shaped [n], or those of "
                "several seeds. For sequences, pass the Sample."
            )

    ax = axes_or_new(ax)
    lines, has_notes = [], False
    for label, seeds in curves.items():
        finite = [np.sort(values[np.isfinite(values)]) for values in seeds]
        total, drawn = sum(map(len, seeds)), sum(map(len, finite))
        notes = [f"{len(seeds)} seeds"] * (len(seeds) > 1) + [f"{total - drawn} of {total} not finite"] * (
            drawn < total
        )
        edges, heights = _steps([values for values in finite if values.size], bins, cumulative)
        label, has_notes = label + f" ({'; '.join(notes)})" * bool(notes), has_notes or bool(notes)
        (line,) = ax.step(edges, np.median(heights, 0), where="post", label=label)
        if len(seeds) > 1 or not cumulative:
            low = heights.min(0) if len(seeds) > 1 else 0
            ax.fill_between(edges, low, heights.max(0), step="post", color=line.get_color(), alpha=0.25, linewidth=0)
        lines.append(line)
    ax.axvline(0, color="0.5", linewidth=0.8, linestyle=":")  # errors lie to its left
    ax.set(xlabel=xlabel, ylabel="share of examples" if cumulative else "density, relative to its peak")
    ax.set_ylim(0, 1.25)  # room for the legend
    ax.set_yticks([0, 0.5, 1])
    if isinstance(margins, Mapping) or has_notes:
        add_legend(ax, lines)
    return ax


def _by_seed(given: Any) -> list[np.ndarray]:
    if isinstance(given, Sample) and np.ndim(given.status) == 1:
        given = [jax.tree.map(lambda part, seed=seed: part[seed], given) for seed in range(len(given.status))]
    if isinstance(given, Sequence) and given and all(isinstance(one, Sample) or np.ndim(one) for one in given):
        return list(map(_margins_of, given))
    margins = _margins_of(given)
    return list(margins) if margins.ndim == 2 and margins.size else [margins]


def _margins_of(values: ArrayLike | Sample) -> np.ndarray:
    if not isinstance(values, Sample):
        return np.asarray(values, np.float64)
    margins = np.asarray(labelled_margins(values), np.float64)
    return margins[~np.isnan(margins)] if not np.ndim(values.status) and not values.status else margins


def _steps(seeds: list[np.ndarray], bins: int, cumulative: bool) -> tuple[np.ndarray, np.ndarray]:
    """The corners of staircases that start at height 0, with a row of heights for each seed's sorted margins."""
    if not seeds:
        return np.zeros(0), np.zeros((1, 0))
    pooled = np.sort(np.concatenate(seeds))
    if cumulative:
        shares = [np.r_[0, np.searchsorted(margins, pooled, "right") / margins.size] for margins in seeds]
        return np.r_[pooled[0], pooled], np.stack(shares)
    edges = np.histogram_bin_edges(pooled, bins)
    shares = [np.r_[0, np.histogram(margins, edges)[0] / margins.size, 0] for margins in seeds]
    return np.r_[edges[0], edges], np.stack(shares) / np.max(shares)
