import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxbounds as jb
from jaxbounds import plot

# Matplotlib would fail on the first as a formula, and hide the second from a legend.
NAMES = (r"$\bad{$", "_hidden")


@pytest.fixture
def ax():
    ax = Figure(figsize=(4, 3), dpi=30).subplots()
    yield ax
    ax.figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def measure(**terms):
    return jb.Measure(np.float32(1), np.float32(0), 0, terms, jb.Claim("measures.own", "", "derived"), NAMES)


def test_singular_values_descend_from_one(ax):
    assert plot.singular_value_decay(dict(zip(NAMES, ([1, 4, 0], [0, 0]), strict=True)), ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 1], [2, 0.25], [3, np.nan]])
    assert legend(ax) == [f"{NAMES[0]} (1 zero or not finite)", "_hidden (2 zero or not finite)"]
    assert ax.get_yscale() == "log"


def test_a_deep_network_gets_a_short_legend(ax):
    plot.singular_value_decay((np.array([6.0, 3.0]),) * 15, ax=ax, relative=False)
    np.testing.assert_allclose(ax.lines[14].get_ydata(), [6, 3])
    assert legend(ax) == [f"layer {number}" for number in range(1, 16, 2)]


def test_factors_undo_logarithms_and_leave_out_scalars(ax):
    plot.layer_factors(measure(norm=np.array([2, 3]), log_gain=np.log([5, 7]), margin=np.array(1)), ax=ax)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [[2, 3], [5, 7]])
    assert legend(ax) == ["norm", "gain"]
    assert tuple(label.get_text() for label in ax.get_xticklabels()) == NAMES


def test_factors_past_the_float_range_are_drawn_as_exponents(ax):
    plot.layer_factors(measure(log_gain=np.log(10) * np.array([1, 1000])), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1, 1000])
    assert ax.get_ylabel() == "log10 of factor"


def test_a_column_against_the_step_has_a_curve_for_each_run(ax):
    steps = pd.array([20, 10, None, 10, 20], "Int64")
    table = pd.DataFrame({"run": np.repeat(NAMES, [3, 2]), "step": steps, NAMES[0]: [100, 1, 5, 2, np.inf]})
    plot.column(table, NAMES[0], ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[10, 1], [20, 100]])
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[10, 2]])
    assert (legend(ax), ax.get_yscale()) == (list(NAMES), "log")
    assert ax.get_ylabel().endswith("(2 of 5 rows left out)")


def test_a_column_against_the_width_joins_the_medians(ax):
    table = pd.DataFrame({"run": list("abcd"), "width": [8, 8, 8, 4], "gap": [-1, 2, 9, 3]})
    plot.column(table, "gap", against="width", ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[4, 3], [8, 2]])
    assert len(ax.collections[0].get_offsets()) == 4


@pytest.mark.parametrize(("statistic", "best"), [("tau", 1), ("worst_sign_error", 0)])
def test_the_ranking_puts_the_best_on_top(ax, statistic, best):
    value = np.array([0.2, 0.6, np.nan])
    columns = {statistic: value, f"{statistic}_low": value - 0.1, f"{statistic}_high": value + 0.2}
    plot.ranking(pd.DataFrame(columns, index=[*NAMES, "c"]), statistic=statistic, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == [NAMES[best], NAMES[1 - best], "c (undefined)"]
    np.testing.assert_allclose(ax.collections[0].get_segments()[0], [[value[best] - 0.1, 0], [value[best] + 0.2, 0]])
    assert ax.yaxis_inverted()


def test_mistakes_are_named():
    table = pd.DataFrame({"step": [np.nan], "a": [1.0], "status": ["ok"]})
    for name, cause in [("b", "no column 'b'"), ("a", "No row"), ("status", "does not hold numbers")]:
        with pytest.raises(ValueError, match=cause):
            plot.column(table, name)
    with pytest.raises(ValueError, match="are: norm"):
        plot.layer_factors(measure(norm=np.ones(2)), terms=["gain"])
    with pytest.raises(ValueError, match="one checkpoint"):
        plot.singular_value_decay([np.ones((2, 3))])


def test_a_power_law_is_fitted_with_no_compilation(ax, no_compilation):
    # The k-th eigenvalue is k^(−1/2), so the density falls as λ^−3.
    with no_compilation():
        plot.power_law_fit(np.arange(1, 212) ** -0.25, ax=ax)
    assert legend(ax)[1].startswith("α = 3.0")
