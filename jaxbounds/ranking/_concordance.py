"""Kendall's τ and the sign error, as sums over pairs of rows.

A resample of the runs is a count for each run, and a pair weighs the product of its runs' counts. So the rows are
compared once for all resamples. `counts` is shaped [runs, resamples] throughout.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxbounds.ranking._dominance import column_dots, dominated, ranks_of, tied_pairs
from jaxbounds.ranking._intervals import chance_variance_of_pairs

_BLOCK = 2**21


def _signs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    # Comparing, unlike subtracting, ties infinity with itself.
    return (first > second).astype(np.int8) - (first < second)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0))


def tau_within(
    strata: np.ndarray, gap: np.ndarray, run: np.ndarray, counts: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a measure to its τ_b over the pairs that share a stratum, for each resample."""
    members = [strata == stratum for stratum in np.unique(strata)]
    summers = [_pair_sums(gap[rows], run[rows], counts) for rows in members]

    def tau(measure: np.ndarray) -> np.ndarray:
        agreement, *untied = sum(sums(measure[rows]) for sums, rows in zip(summers, members, strict=True))  # type: ignore[misc]
        return _ratio(agreement, np.sqrt(untied[0] * untied[1]))

    return tau


def _pair_sums(gap: np.ndarray, run: np.ndarray, counts: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a measure to its agreement with the gap, and the pairs that each of the two does not tie."""

    @functools.lru_cache(maxsize=1)
    def shared(known: bytes) -> tuple[np.ndarray, ...]:
        """What is the same for all measures that are known in these rows."""
        rows = np.frombuffer(known, bool)
        ranks, weights = ranks_of(gap[rows]), counts[run[rows]].astype(np.float32, order="C")
        squares = column_dots(weights, weights)
        return ranks, weights, weights.sum(0, np.float64) ** 2, squares, tied_pairs(ranks, weights, squares)

    def sums(measure: np.ndarray) -> np.ndarray:
        known = ~np.isnan(measure)
        if not known.any():
            return np.zeros((3, counts.shape[1]))
        gap_ranks, weights, pairs, squares, in_gap = shared(known.tobytes())
        ranks = ranks_of(measure[known])
        in_measure = tied_pairs(ranks, weights, squares)
        in_both = tied_pairs(ranks_of(ranks * len(ranks) + gap_ranks), weights, squares)
        untied = pairs - in_measure - in_gap + in_both
        agreement = 4 * column_dots(*dominated(ranks, gap_ranks, weights)) - untied
        return np.stack([agreement, pairs - in_measure, pairs - in_gap])

    return sums


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The pairs of rows that differ in one hyperparameter alone.

    Attributes:
      group: Numbers the settings of the other hyperparameters.
      environment: Numbers the pairs of settings; those of one environment differ only in their seeds.
    """

    first: np.ndarray
    second: np.ndarray
    group: np.ndarray
    environment: np.ndarray


def pairs_varying(settings: np.ndarray, varied: int) -> Pairs:
    """`settings` holds an integer for each row and hyperparameter."""
    value, held = settings[:, varied], np.where(np.arange(settings.shape[1]) == varied, 0, settings)
    group = ranks_of(held)
    members = (np.flatnonzero(group == number) for number in range(group.max() + 1))
    first, second = np.concatenate([rows[np.argwhere(value[rows, None] < value[rows])] for rows in members]).T
    setting = ranks_of(settings)
    return Pairs(first, second, group[first], ranks_of(setting[first] * len(settings) + setting[second]))


class Comparison:
    """How a measure and the gap order those of the pairs in which the measure is known."""

    def __init__(
        self, pairs: Pairs, measure: np.ndarray, gap: np.ndarray, run: np.ndarray, min_difference: float
    ) -> None:
        known = ~np.isnan(measure[pairs.first]) & ~np.isnan(measure[pairs.second])
        first, second = pairs.first[known], pairs.second[known]
        self._group, self._environment = pairs.group[known], pairs.environment[known]
        self._runs = run[np.stack([first, second])]
        self._measure_signs, self._gap_signs = _signs(measure[first], measure[second]), _signs(gap[first], gap[second])
        self._agreement = self._measure_signs * self._gap_signs
        # The pairs that count for the sign error.
        self._clear = np.round(np.abs(gap[first] - gap[second]), 12) > min_difference

    def _sums(self, terms: Sequence[np.ndarray], into: np.ndarray, counts: np.ndarray) -> Iterator[list[np.ndarray]]:
        """Each term of the pairs, added into its bin: [bins, resamples], for a few resamples at a time."""
        from scipy import sparse

        run_pairs, run_pair = np.unique(self._runs[0] * len(counts) + self._runs[1], return_inverse=True)
        matrices = [sparse.csr_array((term.astype(np.float64), (into, run_pair))) for term in terms]
        size = max(1, _BLOCK // max(len(run_pairs), into.max() + 1))
        for start in range(0, counts.shape[1], size):
            part = counts[:, start : start + size]
            weights = part[run_pairs // len(counts)] * part[run_pairs % len(counts)]
            yield [matrix @ weights for matrix in matrices]

    def tau(self, counts: np.ndarray) -> np.ndarray:
        """For each resample, the mean τ_b of the groups."""
        if not self._runs.size:
            return np.full(counts.shape[1], np.nan)
        terms = [self._agreement, np.abs(self._measure_signs), np.abs(self._gap_signs)]
        # A measure that stays put while the gap moves scores 0; a group whose gap stays put is no evidence.
        taus = (
            mean_of_defined(_ratio(agreement, np.sqrt(np.maximum(measure_untied, 1) * gap_untied)))
            for agreement, measure_untied, gap_untied in self._sums(terms, self._group, counts)
        )
        return np.concatenate(list(taus))

    def chance_variance(self) -> float:
        """That of τ over the pairs whose gaps differ."""
        return chance_variance_of_pairs(*self._runs[:, self._gap_signs != 0])

    def environments(self) -> Iterator[tuple[float, float]]:
        """Each environment's τ over its pairs that count, with its variance by chance."""
        order = np.flatnonzero(self._clear)[np.argsort(self._environment[self._clear])]
        for own in np.split(order, np.unique(self._environment[order], return_index=True)[1])[1:]:
            yield self._agreement[own].mean(), chance_variance_of_pairs(*self._runs[:, own])

    def sign_errors(self, counts: np.ndarray) -> np.ndarray:
        """For each resample: the largest sign error of an environment, and the largest rise and fall from the first."""
        if not self._runs.size:
            return np.full((3, counts.shape[1]), np.nan)
        mistakes, parts, observed = self._clear * (1 - self._agreement) / 2, [], None
        for wrong, total in self._sums([mistakes, self._clear], self._environment, counts):
            errors = _ratio(wrong, total)
            observed = errors[:, :1] if observed is None else observed
            parts.append(np.fmax.reduce([errors, errors - observed, observed - errors], axis=1))
        return np.concatenate(parts, axis=1)
