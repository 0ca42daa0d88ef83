"""Sums over the rows that lie below each row in two orders at once, in n·log n, for many weightings together."""

import numpy as np

# Up to this many rows, comparing all pairs and multiplying matrices is faster than dividing further.
_LEAF = 256


def ranks_of(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values in order; of a matrix, its distinct rows."""
    return np.unique(values, axis=0 if values.ndim > 1 else None, return_inverse=True)[1].reshape(-1)


def dominated(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the sum of the `weights` of the rows that are strictly lower in both. Weights are counts.

    Returns:
      The rows' own weights and those sums, [rows, weightings], both in another order of the rows.
    """
    # Among rows that tie in the first, the second falls, so that none of them counts for a later one.
    order = np.lexsort((-second, first))
    second, weights = second[order], weights[order].astype(np.float32, copy=False)
    sums = np.empty_like(weights)

    def divide(start: int, stop: int) -> None:
        if stop - start <= _LEAF:
            own = second[start:stop]
            np.matmul(np.tril(own[None] < own[:, None]).astype(np.float32), weights[start:stop], out=sums[start:stop])
            return
        middle = (start + stop) // 2
        divide(start, middle)
        divide(middle, stop)
        rising = start + np.argsort(second[start:middle])
        running = np.zeros((middle - start + 1, weights.shape[1]), np.float32)
        for place, row in enumerate(rising):
            # Row by row, since NumPy's cumulative sum down the columns is several times slower.
            np.add(running[place], weights[row], out=running[place + 1])
        sums[middle:stop] += running[np.searchsorted(second[rising], second[middle:stop])]

    divide(0, len(second))
    return weights, sums


def tied_pairs(ranks: np.ndarray, weights: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The weight of the ordered pairs of rows with equal ranks. `squares` is that of each row with itself."""
    from scipy import sparse

    tied = np.flatnonzero(np.bincount(ranks)[ranks] > 1)
    if not tied.size:
        return squares
    own = weights[tied]
    groups = sparse.csr_array((np.ones(len(tied), np.float32), (ranks_of(ranks[tied]), np.arange(len(tied))))) @ own
    return squares + column_dots(groups, groups) - column_dots(own, own)


def column_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", first, second, dtype=np.float64)
