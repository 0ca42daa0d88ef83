import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxbounds import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_density_of_each_set_on_its_own_bins(ax):
    assert plot.margin_distributions({"wide": [0, 1, 1, 4], "narrow": [0, 0.01]}, ax=ax, bins=2) is ax
    np.testing.assert_allclose(ax.lines[0].get_data(), [[0, 0, 2, 4], [0, 1, 1 / 3, 0]])
    np.testing.assert_allclose(ax.lines[1].get_data(), [[0, 0, 0.005, 0.01], [0, 1, 1, 0]])
    assert legend_of(ax) == ["wide", "narrow"]


def test_cumulative_share_on_new_axes():
    matplotlib.use("agg")
    ax = plot.margin_distributions(np.array([3, -1, 2, 5]), cumulative=True)
    plt.close(ax.figure)
    np.testing.assert_allclose(ax.lines[0].get_data(), [[-1, -1, 2, 3, 5], [0, 0.25, 0.5, 0.75, 1]])


def test_margins_that_are_not_finite_are_counted(ax):
    plot.margin_distributions({"some": [1, np.nan, np.inf], "diverged": [np.nan]}, ax=ax)
    assert legend_of(ax) == ["some (2 of 3 not finite)", "diverged (1 of 1 not finite)"]


def test_labels_stay_text(ax):
    labels = ["_run", r"$\notacommand$", "<b>"]
    plot.margin_distributions(dict.fromkeys(labels, (1.0, 2.0)), ax=ax)
    ax.figure.savefig(io.BytesIO())  # raises if a label is parsed as mathematics
    assert legend_of(ax) == labels


@pytest.mark.parametrize("margins", [{}, [], np.ones((2, 3, 4))])
def test_wrong_shapes_are_refused(ax, margins):
    with pytest.raises(ValueError, match=r"empty|shaped \[n\]"):
        plot.margin_distributions(margins, ax=ax)


def test_several_seeds_are_a_median_in_a_band():
    from matplotlib.figure import Figure

    from jaxbounds import plot

    seeds = [np.array([0.0, 1, 2, 3]), np.array([1.0, 2, 3, 4]), np.array([2.0, 3, 4, 5])]
    for given in (seeds, np.stack(seeds)):
        ax = plot.margin_distributions({"true": given}, cumulative=True, ax=Figure().subplots())
        x, y = ax.lines[0].get_data()
        corners = ax.collections[0].get_paths()[0].vertices
        assert y[x == 2][-1] == 0.5 and {0.25, 0.75} <= set(corners[corners[:, 0] == 2, 1])
        assert ax.get_legend().get_texts()[0].get_text() == "true (3 seeds)"
