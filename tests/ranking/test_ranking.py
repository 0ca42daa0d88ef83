import io
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbounds as jb
from jaxbounds.ranking import _concordance, _intervals, _scores

HYPERPARAMETERS = ["width", "optimizer"]


@pytest.fixture
def table():
    """Two steps of each of 12 runs. Few distinct values, in sixteenths, give many exact ties."""
    rng = np.random.default_rng(0)
    grid = itertools.product([8, 16, 32], ["sgd", "adam"], [0, 1], [10, 20])
    table = pd.DataFrame([(f"runs/{w}{o}{seed}", w, o, step) for w, o, seed, step in grid])
    table.columns = ["run", *HYPERPARAMETERS, "step"]
    gap = rng.integers(0, 5, len(table))
    table = table.assign(status="ok", train_error=1 / 16, test_error=(1 + gap) / 16, noisy=gap + rng.integers(0, 4, 24))
    return table.assign(perfect=np.exp(gap), backwards=-gap, constant=1.0).sample(frac=1, random_state=0)


def enumerated(table, min_difference=0.0):
    """Each statistic of the column `noisy`, pair by pair."""
    rows, taus, errors = table.to_dict("records"), {}, {}
    for varied, held in itertools.permutations(HYPERPARAMETERS):
        groups = {}
        for a, b in itertools.permutations(rows, 2):
            if a[held] == b[held] and a[varied] < b[varied]:
                measure, gap = np.sign(a["noisy"] - b["noisy"]), a["test_error"] - b["test_error"]
                groups.setdefault(a[held], []).append((measure, np.sign(gap)))
                if abs(gap) > min_difference:
                    errors.setdefault((a[held], a[varied], b[varied]), []).append((1 - measure * np.sign(gap)) / 2)
        signs = [np.transpose(pairs) for pairs in groups.values()]
        scores = [m @ g / np.sqrt((m @ m) * (g @ g)) if m.any() else 0 for m, g in signs if g.any()]
        taus[f"tau.{varied}"] = np.mean(scores) if scores else np.nan
    return {
        "tau": stats.kendalltau(table["noisy"], table["test_error"]).statistic,
        "granulated_tau": np.nanmean(list(taus.values())),
        "worst_sign_error": max(map(np.mean, errors.values())),
        **taus,
    }


@pytest.mark.parametrize("min_difference", [0, 1 / 16])
def test_statistics_equal_an_enumeration(table, min_difference):
    scores = jb.rank_measures(table, hyperparameters=HYPERPARAMETERS, min_gap_difference=min_difference, resamples=0)
    expected = enumerated(table, min_difference)
    assert scores.loc["noisy", list(expected)].to_dict() == pytest.approx(expected)
    assert list(scores.index) == ["perfect", "noisy", "backwards", "constant"]
    known = scores.loc[["perfect", "backwards", "constant"], ["tau", "granulated_tau", "worst_sign_error"]]
    np.testing.assert_allclose(known, [[1, 1, 0], [-1, -1, 1], [np.nan, 0, 0.5]])
    assert scores["tau_low"].isna().all()


def test_resampling_equals_copying_whole_runs(table, monkeypatch):
    monkeypatch.setattr(_scores, "score_interval", lambda tau, *_: (tau, tau))
    monkeypatch.setattr(_concordance, "_BLOCK", 200)
    scores = jb.rank_measures(table, hyperparameters=HYPERPARAMETERS, resamples=20, confidence=0.8, seed=3)
    runs = [rows for _, rows in table.groupby("run")]
    draws = np.random.default_rng(3).multinomial(12, np.full(12, 1 / 12), size=20)
    resampled = pd.DataFrame([enumerated(pd.concat([runs[i] for i in np.repeat(range(12), n)])) for n in draws])
    assert scores["worst_sign_error"].between(scores["worst_sign_error_low"], scores["worst_sign_error_high"]).all()
    for name in resampled.columns.drop("worst_sign_error"):
        interval = scores.loc["noisy", [f"{name}_low", f"{name}_high"]]
        np.testing.assert_allclose(interval, resampled[name].quantile([0.1, 0.9]), atol=1e-12)


def test_the_sign_errors_interval_comes_from_the_seeds():
    # One of two wide runs is ordered wrongly, so resamples give 0, ½ and 1 with chances ¼, ½ and ¼.
    table = pd.DataFrame({"width": [1, 2, 2], "train_error": 0, "test_error": [0.1, 0.2, 0.2], "a": [1, 0, 2]})
    names = ["worst_sign_error_low", "worst_sign_error", "worst_sign_error_high"]
    for rows, confidence, expected in [(3, 0.9, [0, 0.5, 1]), (2, 0.9, [np.nan, 1, np.nan])]:
        scores = jb.rank_measures(table[:rows], hyperparameters=["width"], confidence=confidence)
        np.testing.assert_allclose(scores.loc["a", names], expected)


def test_flagged_rows_and_missing_cells_are_left_out(table):
    spoiled = [table[:5].assign(status="diverged", noisy=99), table[:5].assign(noisy=np.nan)]
    with pytest.warns(UserWarning, match="5 of 34 rows are left out .* 'diverged'"):
        scores = jb.rank_measures(pd.concat([table, *spoiled]), hyperparameters=HYPERPARAMETERS)
    expected = {**enumerated(table), "rows": 24, "runs": 12}
    assert scores.loc["noisy", list(expected)].to_dict() == pytest.approx(expected)
    assert scores.loc["perfect", "rows"] == 29


def test_hyperparameters_by_the_name_of_a_runs_folder(table):
    by_run = {row.run[5:]: {"width": [row.width] * 2, "optimizer": row.optimizer} for row in table.itertuples()}
    scores = jb.rank_measures(table.drop(columns=HYPERPARAMETERS), hyperparameters=by_run)
    pd.testing.assert_frame_equal(scores, jb.rank_measures(table, hyperparameters=HYPERPARAMETERS))


def test_infinity_ranks_highest_and_rounding_breaks_no_tie():
    table = pd.DataFrame({"train_error": [0, 0.1, 0.2], "test_error": [0.1, 0.3, 0.4], "a": [1, np.inf, np.inf]})
    scores = jb.rank_measures(table.assign(run="only", lr=0.1), hyperparameters=["lr"]).loc["a"]
    assert scores["tau"] == 1
    assert scores[["tau_low", "tau.lr", "granulated_tau", "worst_sign_error"]].isna().all()


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"test_error": np.nan}, {}, "given test data"),
        ({"status": "done"}, {}, "24 have the status 'done'"),
        ({}, {"hyperparameters": ["depth"]}, "no column depth"),
        ({}, {"hyperparameters": {"8sgd0": {"lr": 1}}}, "no entry for the run runs/16adam0"),
        ({}, {"columns": ["optimizer"]}, "does not hold numbers"),
        ({}, {"confidence": 95}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(table, changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        jb.rank_measures(table.assign(**changes), **options)


def test_few_runs_in_perfect_order_say_little():
    def scores(runs):
        order = np.arange(runs)
        table = pd.DataFrame({"train_error": 0, "test_error": order / runs, "a": order, "wide": order >= runs / 2})
        return jb.rank_measures(table, hyperparameters=["wide"], resamples=50).loc["a"]

    # Kendall's variance for six runs is 34/270, and (1 − t)² = 1.96²·(1 − t²)·34/270 has the root 0.348.
    few, many = scores(6), scores(60)
    assert few[["tau_low", "tau", "tau_high"]].tolist() == pytest.approx([0.348, 1, 1], abs=1e-3)
    # Three runs all lie above three others once in 20 by chance.
    assert max(few["tau.wide_low"], few["granulated_tau_low"]) < 0.1
    assert few["worst_sign_error"] == few["worst_sign_error_low"] == 0 < 0.45 < few["worst_sign_error_high"]
    assert many["tau_low"] > 0.9 > 0.1 > many["worst_sign_error_high"]


def test_the_variance_by_chance_equals_an_enumeration():
    first, second = np.array([[0, 0, 1, 3], [1, 2, 2, 2]])
    orders = np.array(list(itertools.permutations(range(4))))
    expected = np.sign(orders[:, first] - orders[:, second]).mean(1).var()
    assert _intervals.chance_variance_of_pairs(first, second) == pytest.approx(expected)


@pytest.mark.parametrize("correlation", [0.0, 0.95])
def test_the_interval_of_six_runs_covers_the_true_tau(correlation):
    rng = np.random.default_rng(0)
    draws = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], (150, 6))
    tables = (pd.DataFrame(draw, columns=["test_error", "a"]).assign(train_error=0) for draw in draws)
    scores = pd.concat(jb.rank_measures(table, resamples=50) for table in tables)
    tau = 2 / np.pi * np.arcsin(correlation)
    assert ((scores["tau_low"] <= tau) & (tau <= scores["tau_high"])).mean() >= 0.93


@pytest.mark.parametrize("delimiter", [", ", " ; ", ","])
def test_a_table_that_was_saved_again_has_the_same_scores(table, tmp_path, delimiter):
    table = table.rename(columns={"noisy": "measures.noisy"}).assign(format_version=1).reset_index(drop=True)
    table.loc[0, "measures.noisy"] = np.nan
    text = table.to_csv(index=False).replace(",ok,", ",OK,", 5).replace(",ok,", ",Ok ,", 5).replace(",", delimiter)
    (tmp_path / "t.csv").write_text(text)
    expected = jb.rank_measures(table, hyperparameters=HYPERPARAMETERS, resamples=9)
    for again in (jb.read_table(tmp_path / "t.csv"), pd.read_csv(io.StringIO(text), sep=delimiter.strip())):
        pd.testing.assert_frame_equal(jb.rank_measures(again, hyperparameters=HYPERPARAMETERS, resamples=9), expected)


def test_runs_are_compared_only_within_their_sample_size(tmp_path):
    import pandas as pd
    from scipy.stats import kendalltau

    import jaxbounds as jb

    sizes, gaps, noise = np.repeat([100, 400], 5), np.r_[20:25, 10:15] / 100, np.array([1, 3, 2, 5, 4, 5, 4, 3, 1, 2])
    table = pd.DataFrame(
        {"train_error": 0.0, "test_error": gaps, "train_size": sizes, "rate": (10 + noise) / sizes**0.5}
    )
    scores = jb.rank_measures(table)
    # Of the 20 pairs within a size, 8 + 1 agree and 2 + 9 do not.
    assert scores.tau["rate"] == pytest.approx(-0.1)
    expected = {
        name: kendalltau(values, gaps).statistic for name, values in [("rate", table.rate), ("1/√n", sizes**-0.5)]
    }
    assert scores.tau_across_sizes.to_dict() == pytest.approx(expected)
    named = jb.rank_measures(table.rename(columns={"train_size": "n"}), hyperparameters=["n"], sample_size="n")
    assert named.tau["rate"] == pytest.approx(-0.1) and np.isnan(named["tau.n"]["rate"])
    jb.report(table, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "No column is shown to predict" in page and "1/√n alone has τ = 0.75" in page
