"""The score of the PGDL competition: what a measure tells of the gap once any two hyperparameters are known."""

import itertools

import numpy as np

from jaxbounds.ranking._dominance import dominated, ranks_of

_MOST_CELLS = 1024


def conditional_information(measure: np.ndarray, gap: np.ndarray, settings: np.ndarray) -> float:
    """The least, over pairs of hyperparameters, of I(V_measure; V_gap | their values) / H(V_gap | their values).

    V is whether the first row of an ordered pair is the larger. `settings` holds an integer for each row and
    hyperparameter. A *cell* is the rows that share those two values, and each ordered pair of cells weighs the same.
    """
    known = ~np.isnan(measure)
    measure, gap, settings = ranks_of(measure[known]), ranks_of(gap[known]), settings[known]
    varied = [column for column in settings.T if len(set(column)) > 1]
    scores = []
    for columns in itertools.combinations(varied, min(2, len(varied))) if varied else ():
        cell = ranks_of(np.stack(columns, 1))
        if cell.max() + 1 == len(cell) or cell.max() >= _MOST_CELLS:
            continue
        members = np.eye(cell.max() + 1, dtype=np.float32)[cell]
        pairs = np.outer(*[members.sum(0, np.float64)] * 2)
        of_gap, of_measure, of_both = (
            np.matmul(own.T, below, dtype=np.float64) / pairs
            for own, below in (dominated(*two, members) for two in ((gap, gap), (measure, measure), (measure, gap)))
        )
        uncertainty = _entropy(of_gap)
        information = uncertainty + _entropy(of_measure) - _entropy(of_both, of_gap - of_both, of_measure - of_both)
        scores += [max(0, information / uncertainty)] if uncertainty else []
    return min(scores, default=np.nan)


def _entropy(*shares: np.ndarray) -> float:
    """Summed over the pairs of cells. The last outcome has the share that the others leave."""
    from scipy.special import entr

    return float(entr(np.maximum(np.stack([*shares, 1 - np.sum(shares, 0)]), 0)).sum())
