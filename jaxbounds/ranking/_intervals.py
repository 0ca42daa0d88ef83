"""Intervals for the scores.

Resampling cannot show what a sample has not seen: runs in perfect order stay so in every resample. So each interval
also covers a score interval, like Wilson's for a proportion, whose width comes from the number of runs alone.
"""

import statistics

import numpy as np

from jaxbounds.ranking._dominance import ranks_of


def resampled_counts(strata: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """How often each run is drawn from among those of its stratum. The first resample is the table itself."""
    rng, counts = np.random.default_rng(seed), np.ones((len(strata), 1 + resamples), np.float32)
    stratum = ranks_of(strata)
    for number, size in enumerate(np.bincount(stratum)):
        counts[stratum == number, 1:] = rng.multinomial(size, np.full(size, 1 / size), size=resamples).T
    return counts


def percentiles(values: np.ndarray, confidence: float) -> tuple[float, float]:
    defined = values[~np.isnan(values)]
    low, high = np.quantile(defined, [(1 - confidence) / 2, (1 + confidence) / 2]) if defined.size else (np.nan, np.nan)
    return low, high


def chance_variance(runs: int) -> float:
    """The variance of τ over all pairs of this many runs, if their order is random."""
    return 2 * (2 * runs + 5) / (9 * runs * (runs - 1)) if runs > 1 else np.nan


def chance_variance_within(sizes: np.ndarray) -> float:
    """Likewise over the pairs within strata that hold these numbers of runs."""
    pairs = sizes * (sizes - 1.0)
    return float((2 * (2 * sizes + 5) * pairs).sum() / (9 * pairs.sum() ** 2)) if pairs.any() else np.nan


def chance_variance_of_pairs(first: np.ndarray, second: np.ndarray) -> float:
    """Likewise over these pairs of runs. Two signs that share a run have a covariance of ±1/3."""
    if not first.size:
        return np.nan
    first, second = np.unique([first, second], axis=1)
    size = max(first.max(), second.max()) + 1
    surplus = np.bincount(first, minlength=size) - np.bincount(second, minlength=size)
    # Steps of one run, compared with each other, count as one pair that shares nothing.
    return float(len(first) + surplus @ surplus + 2 * np.sum(first == second)) / (3 * len(first) ** 2)


def deviations(confidence: float) -> float:
    """How many standard deviations a normal interval reaches on each side."""
    return -statistics.NormalDist().inv_cdf((1 - confidence) / 2)


def score_interval(tau: float, variance: float, confidence: float) -> tuple[float, float]:
    """The values t from which `tau` is no further than chance allows, taking its variance as (1 − t²)·`variance`."""
    spread = deviations(confidence) ** 2 * variance
    half = np.sqrt(spread * (spread + np.maximum(1 - tau**2, 0)))
    return (tau - half) / (1 + spread), (tau + half) / (1 + spread)


def covering(estimate: float, *intervals: tuple[float, float]) -> tuple[float, float, float]:
    """The estimate, and the least interval that holds it and the others. It is NaN if any of them is."""
    return estimate, np.min([estimate, *np.ravel(intervals)]), np.max([estimate, *np.ravel(intervals)])
