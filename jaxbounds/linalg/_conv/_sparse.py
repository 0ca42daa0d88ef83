"""A convolution's norm by Lanczos on the host, where the operator is one dense product between sparse ones.

Gathering every tap of every output would copy the input once for each tap. So only some axes are gathered before the
product. The taps of the others come out of it as further channels, and are added up afterwards.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._lanczos import host_top_eigenvalue

# Copying a number takes about as long as this many multiplications.
_PRODUCTS_PER_COPY = 40


def host_top_square(kernel: np.ndarray, geometry: ConvGeometry, tolerance: float) -> float:
    """The squared norm, from below."""
    rank, groups = kernel.ndim - 2, geometry.groups
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1)
    before = _axes_to_gather(geometry, kernel.shape[-3], kernel.shape[-1])
    after = tuple(axis for axis in range(rank) if axis not in before)
    weights = kernel.transpose(rank + 1, *before, rank, *after, rank + 2)
    weights = weights.reshape(groups, math.prod(weights.shape[1 : len(before) + 2]), -1)
    gathers, spreads = _copies(geometry, before, to_outputs=True), _copies(geometry, after, to_outputs=False)
    forward = [*gathers, weights, *(matrix.T for matrix in reversed(spreads))]
    backward = [*spreads, weights.mT, *(matrix.T for matrix in reversed(gathers))]
    inputs = math.prod(geometry.input_shape) * kernel.shape[-3] * groups
    outputs = math.prod(geometry.output_shape) * kernel.shape[-1] * groups
    factors = forward + backward if inputs <= outputs else backward + forward
    if not after and inputs <= outputs and weights.shape[1] < 2 * weights.shape[2]:
        # The two dense factors meet in the middle, and their product is smaller than they are.
        factors[rank : rank + 2] = [weights @ weights.mT]

    def matvec(x: np.ndarray) -> np.ndarray:
        for factor in factors:
            if isinstance(factor, np.ndarray):
                x = x.reshape(groups, -1, factor.shape[1]) @ factor
            else:
                x = factor @ x.reshape(factor.shape[1], -1)
        return x.ravel()

    return host_top_eigenvalue(matvec, min(inputs, outputs), weights, tolerance)


def _axes_to_gather(geometry: ConvGeometry, inputs: int, outputs: int) -> tuple[int, ...]:
    def cost(is_gathered: tuple[bool, ...]) -> int:
        positions = np.where(is_gathered, geometry.output_shape, geometry.input_shape).prod()
        rows = inputs * np.where(is_gathered, geometry.kernel_shape, 1).prod()
        columns = outputs * np.where(is_gathered, 1, geometry.kernel_shape).prod()
        return positions * (rows * columns + _PRODUCTS_PER_COPY * (rows + columns))

    best = min(itertools.product((False, True), repeat=len(geometry.input_shape)), key=cost)
    return tuple(axis for axis, is_gathered in enumerate(best) if is_gathered)


@functools.lru_cache(maxsize=8)
def _copies(geometry: ConvGeometry, axes: tuple[int, ...], *, to_outputs: bool) -> list[Any]:
    """For each axis, from the last, a sparse matrix that takes (group, *grid) to (group, *new grid, tap).

    It copies each input to the outputs that read it, or each output to the inputs that it reads.
    """
    # It takes a tenth of a second to import.
    from scipy.sparse import csr_array

    matrices, grid = [], list(geometry.input_shape if to_outputs else geometry.output_shape)
    for axis in reversed(axes):
        reads = geometry.reads(axis)
        taps, outputs = np.nonzero(reads >= 0)
        targets, sources = (outputs, reads[taps, outputs]) if to_outputs else (reads[taps, outputs], outputs)
        old = np.arange(geometry.groups * math.prod(grid)).reshape(-1, grid[axis], math.prod(grid[axis + 1 :]))
        grid[axis] = (geometry.output_shape if to_outputs else geometry.input_shape)[axis]
        new = np.arange(len(old) * grid[axis] * old.shape[2]).reshape(len(old), grid[axis], -1)
        rows, columns = (new[:, targets] * len(reads) + taps[:, None]).ravel(), old[:, sources].ravel()
        ones = np.ones(len(rows), np.float32)
        matrices.append(csr_array((ones, (rows, columns)), shape=(new.size * len(reads), old.size)))
    return matrices
