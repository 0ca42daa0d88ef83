"""Norms and spectra of one concrete matrix, in NumPy, so that nothing is compiled.

Each function takes float32 or float64, gives float64, and agrees with its compiled counterpart.

The estimate takes all eigenvalues of the Gram matrix G in float64 up to a side of 128, and otherwise Lanczos with the
compiled stopping rule. The two usually agree to 1e-6, and to 1e-4 where the top values crowd. The upper bound makes the
same search, with G and its factorization in float64.

The singular values of float32 weights are the roots of G's eigenvalues in float64. They err by about 1e-8·‖W‖₂, which
is less than a float32 SVD does. Small or float64 matrices take an SVD in float64. Subnormal entries count in full.
"""

import functools
import math

import numpy as np

from jaxbounds.linalg._lanczos import host_top_eigenvalue
from jaxbounds.linalg._products import LONGEST_SUM
from jaxbounds.linalg._spectral_norm_upper import eigenvalue_ceiling, rounding_allowance

# Up to this side, LAPACK finds all the eigenvalues sooner than a loop in Python finds one.
_LARGEST_FOR_LAPACK = 128
_MOST_ENTRIES_FOR_AN_SVD = 2**12


def host_norm(w: np.ndarray, *, upper: bool = False, proved: bool = False) -> float:
    """`spectral_norm`, or `spectral_norm_upper`.

    The bound is checked in float64, so it always covers the worst case of rounding. By default it still carries the
    compiled bound's allowance, so that the two agree; with `proved` it carries only what it needs.
    """
    entries, scale = host_rescale(w)
    if not scale > 0:
        return scale
    if not upper:
        return scale * math.sqrt(_top_square(entries))
    (rows, columns), info = w.shape, np.finfo(w.dtype)
    allowance = rounding_allowance(rows, columns, np.float64 if proved else w.dtype) + proved * 8 * float(info.eps)
    matrix = _gram(entries)
    square = eigenvalue_ceiling(matrix, _top_of_gram(matrix, w.dtype), w.dtype) * (1 + allowance)
    return scale * math.sqrt(square) + 2 * math.sqrt(w.size) * float(info.tiny)


def host_singular_values(w: np.ndarray) -> np.ndarray:
    """`singular_values`. It also takes narrower floats and integers, and widens them a piece at a time."""
    if w.itemsize <= 4 and w.size > _MOST_ENTRIES_FOR_AN_SVD:
        # The root of float64's rounding is less than float32's, so this is both faster and closer than a float32 SVD.
        # Float64 holds the squares of all such entries, so they need no scale.
        with np.errstate(invalid="ignore"):
            squares = _gram(w)
        if not np.isfinite(squares.trace()):
            return np.full(len(squares), np.nan)
        return np.sqrt(np.maximum(np.linalg.eigvalsh(squares)[::-1], 0))
    entries, scale = host_rescale(w.astype(np.float64, copy=False))
    if not scale > 0:
        return np.full(min(w.shape), scale)
    values = np.linalg.svdvals(entries if len(w) >= w.shape[1] else entries.T)
    with np.errstate(over="ignore"):
        return scale * values


def host_rescale(w: np.ndarray) -> tuple[np.ndarray, float]:
    """`w` as `entries · scale`, where fourth powers of the entries stay in range.

    The scale is a power of two, or 0 if `w` is zero or empty, or NaN if it is not finite.
    """
    largest = float(np.maximum(w.max(initial=0), -w.min(initial=0)))
    if not 0 < largest < math.inf:
        return w, 0.0 if largest == 0 else math.nan
    exponent = math.frexp(largest)[1] - 1
    # Most weights need no copy.
    return (w, 1.0) if abs(exponent) <= 12 else (np.ldexp(w, -exponent), 2.0**exponent)


def _gram(w: np.ndarray) -> np.ndarray:
    """`gram` in float64, in the same pieces."""
    wide = w if len(w) <= w.shape[1] else w.T
    pieces = (wide[:, at : at + LONGEST_SUM].astype(np.float64) for at in range(0, wide.shape[1], LONGEST_SUM))
    return functools.reduce(np.add, (piece @ piece.T for piece in pieces))


def _top_square(w: np.ndarray) -> float:
    wide = w if len(w) <= w.shape[1] else w.T
    short, long = wide.shape
    if short <= _LARGEST_FOR_LAPACK or (short <= 1024 and long > 2 * LONGEST_SUM):
        return _top_of_gram(_gram(w), w.dtype)
    wide = wide if wide.flags.forc else wide.copy()
    return host_top_eigenvalue(lambda x: wide @ (x @ wide), short, wide)


def _top_of_gram(matrix: np.ndarray, dtype: np.dtype) -> float:
    if len(matrix) <= _LARGEST_FOR_LAPACK:
        return float(np.linalg.eigvalsh(matrix)[-1])
    matrix = matrix.astype(dtype, copy=False)
    return host_top_eigenvalue(matrix.dot, len(matrix), matrix)
