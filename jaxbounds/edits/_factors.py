"""Decomposes layers one at a time, by their weights alone, by their outputs on data, or by the loss."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import Folded, filtered_jit, fold, log_norm, log_sum, progress_bar
from jaxbounds.edits._by_loss import factors_by_loss
from jaxbounds.edits._moments import Guide, loss_moments
from jaxbounds.linalg import Cut, Split, assemble, gram_eigenpairs, leading_basis, matmul, split_at
from jaxbounds.margins import by_layer, find_padding, rows_of
from jaxbounds.network import Examples, GraphLayer, Leaves, Net, arrays_of, bind, plain_leaves

_CHUNK_ENTRIES = 2**22
# A layer with more outputs than this, and than inputs, is first turned so that it has only as many as inputs.
_MOST_OUTPUTS = 512
# Of each second moment, so that rounding cannot keep their matrix from having a Cholesky factor.
_DAMPING = 1e-4


class Factors(NamedTuple):
    """A layer's A − M, the two factors that were found for it, their rank, and the size of each of their terms.

    A layer with groups or experts has a matrix for each, along a first axis, and one size for their terms together.
    """

    matrix: jax.Array
    left: jax.Array
    right: jax.Array
    rank: jax.Array
    sizes: jax.Array


def as_matrices(layer: GraphLayer, kernel: jax.Array) -> jax.Array:
    """[fan_in, outputs], or one such matrix for each group."""
    groups, inputs, _ = layer.matrices
    return kernel.reshape(inputs, -1) if groups == 1 else kernel.reshape(inputs, groups, -1).swapaxes(0, 1)


def as_kernel(layer: GraphLayer, matrices: jax.Array) -> jax.Array:
    return jnp.moveaxis(matrices, 0, -2).reshape(*layer.kernel.shape[:-1], -1)


def splits(
    net: Net, leaves: Leaves, reference: Any, cuts: Mapping[int, Cut], guide: Any, *, progress: bool = False
) -> Iterator[tuple[int, Factors]]:
    """Each layer's index and its factors. `guide` is None, checked inputs, or a `Guide`. Layers alike compile once."""
    arrays = arrays_of(net, leaves)
    # A leaf that is its layer's matrix needs no copy.
    matrices = {i: arrays[path] for i, path in plain_leaves(net).items() if i in cuts and reference is None}
    matrices = {index: leaf for index, leaf in matrices.items() if leaf.dtype == np.float32}
    matrices |= _offsets(net, leaves, reference, tuple(index for index in cuts if index not in matrices))
    if isinstance(guide, Guide):
        moments = loss_moments(net, leaves, matrices, guide, progress=progress)
    elif guide is not None:
        guides = _guides(net, leaves, matrices, guide)
    with progress_bar("Layers", len(cuts), shown=progress) as advance:
        for index, cut in cuts.items():
            matrix = matrices[index]
            if isinstance(guide, Guide):
                left, right, rank, log_sizes = factors_by_loss(matrix, moments.pop(index), cut)
            else:
                left, right, rank, log_sizes = (
                    _plain(matrix, cut) if guide is None else _guided(matrix, *guides[index], cut)
                )
            yield index, Factors(matrix, left, right, rank, _together(log_sizes))
            advance(1)


@filtered_jit
def _offsets(net: Net, leaves: Leaves, reference: Any, indices: tuple[int, ...]) -> dict[int, jax.Array]:
    """The matrices A − M of these layers."""
    difference = bind(net, leaves).minus(reference)
    return {index: as_matrices(difference.layers[index], difference.kernels[index]) for index in indices}


@filtered_jit
def _together(log_sizes: jax.Array) -> jax.Array:
    return lax.stop_gradient(jnp.exp(log_sum(jnp.atleast_2d(log_sizes), 0, power=2)))


@filtered_jit
def _plain(matrix: jax.Array, cut: Cut) -> tuple[jax.Array, ...]:
    parts = split_at(matrix, cut)
    return parts.left, parts.right, parts.rank, log_norm(parts.left, -2) + log_norm(parts.right, -1)


def _guides(net: Net, leaves: Leaves, matrices: Mapping[int, jax.Array], inputs: Examples) -> dict[int, Any]:
    """For each matrix, orthonormal coordinates of its outputs, and the outputs' second moments in those.

    One huge activation would drown all the other moments in its rounding. So a first pass finds the coordinates in
    which it stands apart, and a second takes the moments there.
    """
    padding, turns = find_padding(net, inputs).rows, {index: _reachable(matrix) for index, matrix in matrices.items()}

    def moments() -> dict[int, jax.Array]:
        turned = {index: _turned(matrix, turns[index]) for index, matrix in matrices.items()}
        return _output_moments(net, leaves, turned, inputs, padding)

    turns = {index: _principal(turns[index], first) for index, first in moments().items()}
    return {index: (turns[index], second) for index, second in moments().items()}


@filtered_jit
def _reachable(matrix: jax.Array) -> jax.Array | None:
    """Orthonormal coordinates of the outputs that it can reach, if those are far fewer than all."""
    return None if matrix.shape[-1] <= max(_MOST_OUTPUTS, matrix.shape[-2]) else jnp.linalg.qr(matrix.mT)[0]


@filtered_jit
def _turned(matrix: jax.Array, turn: jax.Array | None) -> jax.Array:
    return matrix if turn is None else matmul(matrix, turn)


@filtered_jit
def _principal(turn: jax.Array | None, moments: jax.Array) -> jax.Array:
    axes = gram_eigenpairs(lax.stop_gradient(moments))[1]
    return axes if turn is None else matmul(turn, axes)


@filtered_jit
def _guided(matrix: jax.Array, turn: jax.Array, moments: jax.Array, cut: Cut) -> tuple[jax.Array, ...]:
    diagonal = lax.stop_gradient(jnp.diagonal(moments, axis1=-2, axis2=-1))
    scales, identity = jnp.sqrt(diagonal)[..., None], jnp.eye(moments.shape[-1], dtype=bool)
    divisors, identity = jnp.where(scales > 0, scales, 1), jnp.broadcast_to(identity, moments.shape)
    unit = moments / divisors / divisors.mT
    root = scales * jnp.linalg.cholesky(
        jnp.where(identity, unit + (scales == 0).astype(unit.dtype), unit * (1 - _DAMPING))
    )
    basis, rank = leading_basis(root, cut)
    basis, rank = basis[..., : min(matrix.shape[-2:])], jnp.minimum(rank, min(matrix.shape[-2:]))
    log_sizes, basis = log_norm(matmul(root.mT, basis), -2), matmul(turn, basis)
    return matmul(matrix, basis), basis.mT, rank, log_sizes


@filtered_jit
def at_rank(factors: Factors, rank: jax.Array) -> Factors:
    """From the factors of the whole matrix."""
    left = jnp.where(
        lax.broadcasted_iota(rank.dtype, factors.left.shape, factors.left.ndim - 1) < rank, factors.left, 0
    )
    lowered = jnp.where(factors.rank < 0, -1, jnp.minimum(rank, left.shape[-1]))
    return factors._replace(left=left, rank=lowered)


@filtered_jit
def as_split(factors: Factors) -> Split:
    return assemble(*factors[:4])


@filtered_jit
def _output_moments(
    net: Net, leaves: Leaves, matrices: dict[int, jax.Array], inputs: Examples, padding: Any
) -> dict[int, jax.Array]:
    """For each matrix, the mean of y·yᵀ over its outputs y on the patches that its layer reads in the whole net."""
    graph, weights = net._graph, bind(net, leaves)

    def outputs(example: Examples, padding: Any, counted: jax.Array) -> dict[int, tuple[jax.Array, jax.Array]]:
        activations, padded = graph.activations(weights.values, example), by_layer(net, padding)

        def of(index: int, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
            layer = graph.layers[index]
            y = layer.operator.apply(as_kernel(layer, matrix), activations[index][0].astype(matrix.dtype))
            kept = jnp.broadcast_to(counted, (*y.shape[:-1], 1))
            if padded is not None:
                kept &= layer.operator.spread_rows(rows_of(layer, padded[index]).astype(y.dtype)) == 0
            return jnp.where(kept, y, 0).reshape(-1, *matrix.shape[:-2], matrix.shape[-1]), kept.sum(dtype=y.dtype)

        return {index: of(index, matrix) for index, matrix in matrices.items()}

    def visit(chunk: tuple[Examples, Any], counted: jax.Array) -> Folded:
        def sums(y: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = jnp.moveaxis(y.reshape(-1, *y.shape[2:]), 0, -2)
            return matmul(rows.mT, rows), counts.sum()

        return Folded(sums={index: sums(*found) for index, found in jax.vmap(outputs)(*chunk, counted).items()})

    totals = fold(visit, (inputs, padding), _CHUNK_ENTRIES // graph.widest, traced=True).sums
    return {index: total / jnp.maximum(count, 1) for index, (total, count) in totals.items()}
