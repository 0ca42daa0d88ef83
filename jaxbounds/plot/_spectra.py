"""Spectra: the decay of singular values, the power law in their tail, and the Hessian's density."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from jaxbounds.linalg import host_power_law
from jaxbounds.plot._axes import add_legend, axes_or_new, logarithm, on_log_scale, printable, with_omissions

_MAX_LEGEND = 8


def singular_value_decay(
    spectra: Mapping[str, ArrayLike] | Sequence[ArrayLike] | ArrayLike, *, ax: Axes | None = None, relative: bool = True
) -> Axes:
    """Draw singular values in descending order, a curve for each layer, from dark to light.

    Args:
        spectra: The result of `singular_values`, a mapping from labels to such arrays, or one array. With more than
            eight curves, the legend names eight that are evenly spaced.
        ax: The axes to draw on. By default, those of a new figure.
        relative: Divide each curve by its largest value.

    Returns:
        The axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxbounds import plot
        >>> ax = plot.singular_value_decay({"head": [4.0, 2.0, 1.0]}, ax=Figure().subplots())
        >>> ax.lines[0].get_ydata().round(2)
        array([1.  , 0.5 , 0.25])
    """
    if not isinstance(spectra, Mapping):
        several = isinstance(spectra, Sequence) and all(np.ndim(values) for values in spectra)
        layers = spectra if several and isinstance(spectra, Sequence) else [spectra]
        spectra = {f"layer {number}": np.asarray(values) for number, values in enumerate(layers, 1)}
    curves = {printable(label): np.asarray(values, np.float64) for label, values in spectra.items()}
    if not curves or any(values.ndim != 1 or not values.size for values in curves.values()):
        raise ValueError("spectra must hold one vector of singular values for each layer of one checkpoint.")

    ax = axes_or_new(ax)
    logs = [logarithm(-np.sort(-values)) for values in curves.values()]
    if relative:
        logs = [log - log[0] if np.isfinite(log[0]) else np.full_like(log, np.nan) for log in logs]
    heights = on_log_scale(ax, logs, "singular value, relative to the largest" if relative else "singular value")
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    for label, height, color in zip(curves, heights, colors, strict=True):
        marker = "." if height.size <= 32 else ""
        ax.plot(np.arange(1, height.size + 1), height, color=color, marker=marker, label=with_omissions(label, height))
    ax.set_xlabel("index")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines = ax.lines[-len(curves) :]
    add_legend(ax, [lines[round(i)] for i in np.linspace(0, len(lines) - 1, min(len(lines), _MAX_LEGEND))])
    return ax


def power_law_fit(values: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw how many of a layer's eigenvalues λ = σ² lie above each size, with the power law that was fitted to them.

    Args:
        values: One layer's singular values, such as an entry of `singular_values(net, params)`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> from jaxbounds import plot
        >>> plot.power_law_fit(np.arange(1, 201) ** -0.25, ax=Figure().subplots()).lines[1].get_label()[:7]
        'α = 3.0'
    """
    values = np.asarray(values, np.float64)
    if values.ndim != 1 or np.isnan((fit := host_power_law(values)).exponent):
        raise ValueError("values must be one layer's singular values: ten or more above 0.0032, and not all equal.")
    eigenvalues = np.sort(values[values > 0])[::-1] ** 2
    exponent, ends = float(fit.exponent), np.array([fit.smallest, fit.largest], np.float64) ** 2
    count = np.sum(values >= fit.smallest)
    ax = axes_or_new(ax)
    lines = ax.loglog(eigenvalues, np.arange(1, eigenvalues.size + 1), ".", markersize=4, label="eigenvalues")
    label = f"α = {exponent:.2f}, fitted to the largest {count}"
    lines += ax.loglog(ends, count * (ends / ends[0]) ** (1 - exponent), label=label)
    ax.set(xlabel="eigenvalue λ = σ²", ylabel="eigenvalues at least this large")
    ax.set_xlim(max(eigenvalues[-1], min(ends[0] / 30, np.median(eigenvalues))) / 1.3, ends[1] * 1.3)
    ax.set_ylim(bottom=0.5)
    add_legend(ax, lines)
    return ax


def spectral_density(densities: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the density of a Hessian's eigenvalues, on a logarithmic axis that shows the outliers.

    Args:
        densities: The result of `curvature.spectral_density`, or a mapping from each curve's label to one.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    named = densities if isinstance(densities, Mapping) else {"": densities}
    if not named or any(np.ndim(getattr(density, "grid", 0)) != 1 for density in named.values()):
        raise ValueError("densities must hold results of curvature.spectral_density, each of one checkpoint.")
    ax, lines, floor = axes_or_new(ax), [], np.inf
    for label, density in named.items():
        density = jax.device_get(density.check())
        lines += ax.semilogy(density.grid, density.value, linewidth=1, label=printable(label))
        # A tenth of the height of the largest eigenvalue's own bump.
        weights = np.take_along_axis(density.weights, np.argmax(density.eigenvalues, 1)[:, None], 1)
        floor = min(floor, max(weights.sum() / float(density.terms["width"]) / 25, float(density.value.max()) * 1e-12))
    ax.set(xlabel="eigenvalue", ylabel="density", ylim=(floor, 3 * max(line.get_ydata().max() for line in lines)))  # type: ignore[union-attr]
    if isinstance(densities, Mapping):
        add_legend(ax, lines)
    return ax
