"""The per-layer factors of a measure, rate or bound."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from jaxbounds._base import Bound, Measure, whole_number
from jaxbounds.plot._axes import (
    AS_WRITTEN,
    add_legend,
    axes_or_new,
    logarithm,
    name_ticks,
    on_log_scale,
    with_omissions,
)

_MOST_NAMES = 24


def layer_factors(result: Measure | Bound, *, terms: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw the per-layer terms of a result on one logarithmic axis, to show which layers make it large.

    A term named `log_…` is drawn, and labelled, as the number that it is the logarithm of.

    Args:
        result: A measure, rate or bound of one checkpoint.
        terms: Names from `result.terms`. By default, all that have a number for each layer, but `share`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> from matplotlib.figure import Figure
        >>> params = {"w": 3 * jnp.eye(2)}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> ax = jb.plot.layer_factors(jb.measures.lipschitz(net, params), ax=Figure().subplots())
        >>> ax.lines[0].get_ydata().round(2)
        array([3.])
    """
    if not isinstance(result, Measure | Bound) or np.ndim(result.value):
        raise ValueError("result must be one checkpoint's Measure or Bound; pick one from a sweep with jax.tree.map.")
    per_layer = [name for name, term in result.terms.items() if np.shape(term) == (len(result.layer_names),)]
    names = [name for name in per_layer if name != "share"] if terms is None else terms
    names = [names] if isinstance(names, str) else list(names)
    if not names or not set(names) <= set(per_layer):
        raise ValueError(f"The per-layer terms of {result.claim.name} are: {', '.join(per_layer) or 'none'}.")

    ax = axes_or_new(ax)
    values = {name: np.asarray(result.terms[name], np.float64) for name in names}
    logs = [value if name.startswith("log_") else logarithm(value) for name, value in values.items()]
    lines = []
    for name, height, marker in zip(names, on_log_scale(ax, logs, "factor"), itertools.cycle("os^Dv")):
        label = with_omissions(name.removeprefix("log_").replace("_", " "), height)
        lines += ax.plot(height, marker=marker, fillstyle="none", linewidth=1, label=label)
    crowded = sum(map(len, result.layer_names)) > 50
    name_ticks(ax.xaxis, result.layer_names, **({"rotation": 90, "fontsize": "small"} if crowded else {}))
    every = math.ceil(len(result.layer_names) / _MOST_NAMES)
    for place, text in enumerate(ax.get_xticklabels()):
        text.set_visible(place % every == 0)
    ax.set_xlim(-0.5, 1.45 * len(result.layer_names) - 0.5)  # room for the legend
    ax.set_title(result.claim.name, **AS_WRITTEN)
    add_legend(ax, lines)
    return ax


def layer_shares(result: Measure, *, most: int = 15, ax: Axes | None = None) -> Axes:
    """Draw which layers carry a rate: each one's share of the sum over layers that the rate is made from.

    Args:
        result: One checkpoint's rate that has the term `share`: `rates.spectral_margin`, `pac_bayes_spectral`,
            `rank_sparse` or `all_layer_margin`, with measured gains or without.
        most: How many layers get a bar of their own, the largest at the top. The others share one.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> from matplotlib.figure import Figure
        >>> params, x = [jnp.eye(2), 3 * jnp.eye(2)], jnp.eye(2)
        >>> net = jb.trace(lambda p, x: x @ p[0] @ p[1], params, x)
        >>> rate = jb.rates.all_layer_margin(net, params, jb.observe(net, params, x, [0, 1], gains=True))
        >>> [f"{bar.get_width():.2f}" for bar in jb.plot.layer_shares(rate, ax=Figure().subplots()).patches]
        ['0.75', '0.25']
    """
    shares = np.asarray(getattr(result, "terms", {}).get("share", ()), np.float64)
    if shares.ndim != 1 or not shares.size:
        raise ValueError("result must be one checkpoint's rate with the term 'share', such as rates.spectral_margin.")
    result.check()
    order, rest = np.split(np.argsort(-shares, kind="stable"), [whole_number("most", most, 1)])
    names, widths = [result.layer_names[index] for index in order], list(shares[order])
    ax = axes_or_new(ax)
    if rest.size:
        names, widths = [*names, f"the other {rest.size}"], [*widths, shares[rest].sum()]
    ax.barh(range(len(names)), widths, color=["C0"] * len(order) + ["0.7"] * bool(rest.size))
    name_ticks(ax.yaxis, names, fontsize="small")
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel="share of the sum over layers")
    ax.set_title(result.claim.name, **AS_WRITTEN)
    return ax
