"""Which columns of a table order the checkpoints as the generalization gap does."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbounds._base import checked_number, whole_number
from jaxbounds.ranking._concordance import Comparison, mean_of_defined, pairs_varying, tau_within
from jaxbounds.ranking._information import conditional_information
from jaxbounds.ranking._intervals import (
    chance_variance_within,
    covering,
    deviations,
    percentiles,
    resampled_counts,
    score_interval,
)
from jaxbounds.ranking._rows import floats, gap_kind, gaps, measure_names, settings_of, sizes_of, tidy, usable_rows

if TYPE_CHECKING:
    import pandas as pd

BASELINE, ACROSS = "1/√n", "tau_across_sizes"


def rank_measures(
    table: "pd.DataFrame",
    *,
    hyperparameters: Sequence[str] | Mapping[str, Mapping[str, Any]] | os.PathLike[str] = (),
    columns: Sequence[str] | None = None,
    min_gap_difference: float = 0.0,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
    gap: str | None = None,
    sample_size: str | None = None,
) -> "pd.DataFrame":
    """Scores each column by how well it orders the rows by their gap, `test_error − train_error`.

    Rows whose status is not "ok", in any case, are left out, as is a NaN from its own column. Infinity ranks
    highest. A measure that stays constant while the gap moves has no `tau`, a `tau.NAME` of 0 and a sign error of ½.
    In the sign error every pair weighs the same, and those with equal gaps do not count.

    The interval of a τ is the least that covers two others. One lies between the percentiles of the resamples. The
    other holds each t with (τ − t)² ≤ z²(1 − t²)v, where z is the normal quantile and v is the variance of τ if the
    runs are in random order: 2(2m + 5) / 9m(m − 1) for all pairs of m runs. One run gives no interval.

    A resampled maximum is biased upwards, so for the sign error runs are drawn within each setting. The estimate is
    widened by the largest change that any pair of settings shows, and by what chance allows with that pair's number of
    runs. With one seed of each setting it has no interval, and each comparison scores 0, ½ or 1.

    For `cmi` the rows are grouped by the values of two hyperparameters. Each pair of groups gives the mutual
    information between "the first row's measure is larger" and "its gap is larger", and their sum is divided by the sum
    of the second one's entropies. The score is the least over the pairs of hyperparameters, averaged over sample sizes.

    For m rows, `tau` and its interval take time in proportion to m·log m. The scores by hyperparameter take time in
    proportion to the number of pairs that differ in one hyperparameter.

    Args:
      table: The result of `evaluate` with test data, or several of them concatenated. A checkpoint counts once.
      hyperparameters: The names of the table's columns that hold them, or a mapping such as
        `{"run_a": {"lr": 0.1, "width": 64}, …}` by run or by the name of its folder; leave the seed out of
        those. Or a CSV or JSON file with a column `run`, or "names" for runs called like `lr0.1_width64`; from those
        two a `seed` is dropped.
      columns: Those to score. By default every numeric one but errors, losses, margin, step, hyperparameters,
        `layers.…`, and those that are made from the test set, such as `bounds.holdout`.
      min_gap_difference: The sign error counts only pairs whose gaps differ by more than this.
      resamples: How often the runs are drawn with replacement, each with all its rows. 0 gives no intervals.
      confidence: The coverage of the intervals. Few runs give a wide one, even if they are in perfect order.
      seed: Fixes the resamples.
      gap: "error", or "loss" for `test_loss − train_loss`. By default the error, if the table has one.
      sample_size: The column or hyperparameter that holds n; by default `train_size`. Only rows of one n are compared.

    Returns:
      A row for each column, the best `tau` first: `rows` and `runs` used, and `tau`, Kendall's τ_b. With
      hyperparameters also `tau.NAME`, the mean τ_b where that one alone varies; `granulated_tau`, the mean of
      those; and `worst_sign_error`, the largest share of pairs ordered wrongly between two settings that differ in
      one hyperparameter; and `cmi`, the score of the PGDL competition, from 0 to 1. Each is NaN where it is undefined,
      and each but `cmi` has an interval in `…_low` and `…_high`. Where n differs, `tau_across_sizes` compares all
      pairs, and the row `1/√n` has the value to beat there.

    Examples:
      >>> import pandas as pd, jaxbounds as jb
      >>> table = pd.DataFrame({"train_error": 0.0, "test_error": [0.1, 0.2, 0.3], "a": [3, 2, 1], "b": [1, 3, 2]})
      >>> jb.rank_measures(table)["tau"].round(2).to_dict()
      {'b': 0.33, 'a': -1.0}

    References:
      Jiang, Neyshabur, Mobahi, Krishnan and Bengio, Fantastic generalization measures and where to find them.
      Dziugaite et al., In search of robust measures of generalization, arXiv 2010.11924.
    """
    import pandas as pd

    confidence, resamples = checked_number("confidence", confidence, "(0, 1)"), whole_number("resamples", resamples, 0)
    min_gap_difference = checked_number("min_gap_difference", min_gap_difference, "[0, inf]")
    table = tidy(table)
    kind = gap_kind(table, gap)
    rows = usable_rows(table, kind)
    settings = settings_of(rows, hyperparameters)
    names = measure_names(rows, columns, [*settings, sample_size or ""])
    moved = gaps(rows, kind)
    run = pd.factorize(rows["run"])[0]
    codes = np.array([pd.factorize(values)[0] for values in settings.values()]).reshape(-1, len(rows)).T
    sizes = sizes_of(rows, settings, sample_size)
    size = pd.factorize(sizes, use_na_sentinel=False)[0]
    pairs = {name: pairs_varying(np.c_[codes, size], index) for index, name in enumerate(settings)}
    counts = resampled_counts(np.zeros(run.max() + 1), resamples, seed)
    # The worst case needs every setting in every resample, so for it runs are drawn within their settings.
    strata = codes[np.unique(run, return_index=True)[1]] if pairs else np.zeros(run.max() + 1)
    seed_counts = resampled_counts(strata, resamples, seed)
    overall_tau, across = tau_within(size, moved, run, counts), tau_within(0 * size, moved, run, counts[:, :1])

    def scores(measure: np.ndarray) -> dict[str, float]:
        used = run[~np.isnan(measure)]
        resampled = slice(1, None) if len(set(used)) > 1 else slice(0)
        by_size = np.bincount(np.unique([size[~np.isnan(measure)], used], axis=1)[0])
        taus = {"tau": (overall_tau(measure), chance_variance_within(by_size))}
        compared = {name: Comparison(pair, measure, moved, run, min_gap_difference) for name, pair in pairs.items()}
        if pairs:
            taus |= _varied_taus(compared, counts)
        statistics = {
            name: covering(tau[0], percentiles(tau[resampled], confidence), score_interval(tau[0], chance, confidence))
            for name, (tau, chance) in taus.items()
        }
        if pairs:
            worst, rises, falls = np.fmax.reduce([one.sign_errors(seed_counts) for one in compared.values()], axis=0)
            # A resampled maximum is biased upwards. A band round all environments at once is not.
            resampled = resampled if (seed_counts != 1).any() else slice(0)
            rise, fall = (percentiles(change[resampled], confidence)[1] for change in (rises, falls))
            counted = compared.values() if rises[resampled].size else ()
            each = [environment for one in counted for environment in one.environments()]
            band = tuple(np.clip(worst[0] + np.array([-rise, fall]), 0, 1))
            statistics["worst_sign_error"] = covering(worst[0], band, _worst_interval(each, confidence))
        cells = {
            name + end: value
            for name, values in statistics.items()
            for end, value in zip(("", "_low", "_high"), values, strict=True)
        }
        if pairs:
            strata_rows = (size == each for each in range(size.max() + 1))
            cmi = [conditional_information(measure[own], moved[own], codes[own]) for own in strata_rows]
            cells["cmi"] = float(mean_of_defined(np.array(cmi)[:, None])[0])
        cells |= {ACROSS: across(measure)[0]} if size.any() else {}
        return {"rows": len(used), "runs": len(set(used)), **cells}

    measures = {name: floats(rows[name]) for name in names} | ({BASELINE: sizes**-0.5} if size.any() else {})
    ranking = pd.DataFrame(list(map(scores, measures.values())), index=pd.Index(list(measures), name="column"))
    return ranking.sort_values("tau", ascending=False, kind="stable")


def _varied_taus(compared: Mapping[str, Comparison], counts: np.ndarray) -> dict[str, tuple[np.ndarray, float]]:
    """Each τ in every resample, with its variance by chance."""
    taus = {f"tau.{name}": (one.tau(counts), one.chance_variance()) for name, one in compared.items()}
    variances = [variance for tau, variance in taus.values() if not np.isnan(tau[0])]
    mean = mean_of_defined(np.array([tau for tau, _ in taus.values()]))
    # The τ share their runs, so their errors are not taken to cancel.
    return {"granulated_tau": (mean, float(np.mean(variances)) if variances else np.nan), **taus}


def _worst_interval(taus: Sequence[tuple[float, float]], confidence: float) -> tuple[float, float]:
    """Of the largest sign error, which is (1 − τ) / 2, from each environment's τ and its variance by chance."""
    if not taus:
        return np.nan, np.nan
    # Any environment may be the one that raises the lower end by chance, so they share its risk.
    reach = deviations(1 - (1 - confidence) / len(taus))
    highest = min(tau + reach * variance**0.5 for tau, variance in taus)
    lowest = min(score_interval(*tau, confidence)[0] for tau in taus)
    return max(0, (1 - highest) / 2), min(1, (1 - lowest) / 2)
