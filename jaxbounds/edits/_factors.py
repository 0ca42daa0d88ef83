"""Decomposes layers one at a time, by their weights alone or by their outputs on data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds._base import Folded, filtered_jit, fold, log_norm
from jaxbounds.linalg import Cut, Split, assemble, leading_basis, matmul, split_at
from jaxbounds.network import Examples, GraphLayer, Leaves, Net, bind

_CHUNK_ENTRIES = 2**22
# A layer with more outputs than this, and than inputs, is first turned so that it has only as many as inputs.
_MOST_OUTPUTS = 512


class Factors(NamedTuple):
    """A layer's A − M, the two factors that were found for it, and the size of each term that they hold."""

    matrix: jax.Array
    left: jax.Array
    right: jax.Array
    sizes: jax.Array


def splits(
    net: Net, leaves: Leaves, reference: Any, cuts: Mapping[int, Cut], inputs: Examples | None
) -> Iterator[tuple[int, Split, Factors]]:
    """Each layer's index, its split, and its factors. Layers alike compile once."""
    matrices = _offsets(net, leaves, reference, tuple(cuts))
    if inputs is not None:
        turned = {index: _narrowed(matrices[index]) for index in cuts}
        moments = _output_moments(net, leaves, {index: matrix for index, (matrix, _) in turned.items()}, inputs)
    for index, cut in cuts.items():
        matrix = matrices[index]
        parts, sizes = _plain(matrix, cut) if inputs is None else _guided(matrix, turned[index][1], moments[index], cut)
        yield index, parts, Factors(matrix, parts.left, parts.right, sizes)


@filtered_jit
def _offsets(net: Net, leaves: Leaves, reference: Any, indices: tuple[int, ...]) -> dict[int, jax.Array]:
    """The matrices A − M of these layers, [fan_in, outputs]."""
    difference = bind(net, leaves).minus(reference)
    return {index: difference.kernels[index].reshape(-1, difference.layers[index].outputs) for index in indices}


@filtered_jit
def _plain(matrix: jax.Array, cut: Cut) -> tuple[Split, jax.Array]:
    parts = split_at(matrix, cut)
    return parts, lax.stop_gradient(jnp.exp(log_norm(parts.left, 0) + log_norm(parts.right, 1)))


@filtered_jit
def _narrowed(matrix: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The matrix in orthonormal coordinates of the outputs that it can reach, and those coordinates."""
    if matrix.shape[1] <= max(_MOST_OUTPUTS, len(matrix)):
        return matrix, None
    turn, triangle = jnp.linalg.qr(matrix.T)
    return triangle.T, turn


@filtered_jit
def _guided(matrix: jax.Array, turn: jax.Array | None, moments: jax.Array, cut: Cut) -> tuple[Split, jax.Array]:
    basis, rank = leading_basis(moments, cut, squared=True)
    basis, rank = basis[:, : min(matrix.shape)], jnp.minimum(rank, min(matrix.shape))
    sizes = jnp.sqrt(jnp.maximum(lax.stop_gradient((basis * matmul(moments, basis)).sum(0)), 0))
    basis = basis if turn is None else matmul(turn, basis)
    return assemble(matrix, matmul(matrix, basis), basis.T, rank), sizes


@filtered_jit
def head_at(factors: Factors, rank: jax.Array) -> Split:
    """The split at a rank, from the factors of the whole matrix."""
    matrix, left, right, _ = factors
    kept = jnp.arange(len(right), dtype=rank.dtype) < rank
    return assemble(matrix, jnp.where(kept[None], left, 0), right, jnp.minimum(rank, len(right)))


@filtered_jit
def _output_moments(net: Net, leaves: Leaves, matrices: dict[int, jax.Array], inputs: Examples) -> dict[int, jax.Array]:
    """For each matrix, the mean of y·yᵀ over its outputs y on the patches that its layer reads in the whole net."""
    graph, weights = net._graph, bind(net, leaves)

    def outputs(example: Examples) -> dict[int, jax.Array]:
        activations = graph.activations(weights.values, example)

        # A cut mixes the filters of all groups, so each filter is tried on every group's patches.
        def of(layer: GraphLayer, read: jax.Array, matrix: jax.Array) -> jax.Array:
            kernel = matrix.reshape(*layer.kernel.shape[:-1], -1)
            return layer.operator.on_every_patch(kernel, read.astype(kernel.dtype)).reshape(-1, kernel.shape[-1])

        return {index: of(graph.layers[index], activations[index][0], matrix) for index, matrix in matrices.items()}

    def visit(chunk: Examples, counted: jax.Array) -> Folded:
        def moments(y: jax.Array) -> jax.Array:
            rows = jnp.where(counted[:, None, None], y, 0).reshape(-1, y.shape[-1])
            return matmul(rows.T, rows) / float(len(inputs) * y.shape[1])

        return Folded(sums=jax.tree.map(moments, jax.vmap(outputs)(chunk)))

    return fold(visit, inputs, _CHUNK_ENTRIES // graph.widest, traced=True).sums
