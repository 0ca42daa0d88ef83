"""Second moments of each layer's inputs, and of the loss's gradient at its outputs."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Folded, as_float, chunks_of, even_size, filtered_jit, fold, is_traced, progress_bar
from jaxbounds.linalg import matmul
from jaxbounds.margins import (
    IGNORED,
    Loss,
    Targets,
    by_layer,
    checked_data,
    checked_targets,
    find_padding,
    logits_shape,
    loss_of,
    rows_of,
)
from jaxbounds.network import Examples, GraphLayer, Leaves, Net, bind, layers_of, stored_matrices, walk

# The numbers that all the nodes hold for a chunk, most of which a backward pass keeps.
_CHUNK_ENTRIES = 2**26


class Guide(NamedTuple):
    """The data whose loss a cut spares. With no labels, `draws` holds the random numbers that they are made from."""

    x: Examples
    targets: Targets
    draws: Any


class Moments(NamedTuple):
    """Sums over `count` positions, with a first axis for the groups.

    Attributes:
      inputs: Σ x·xᵀ, or for an embedding its diagonal.
      gradients: Σ g·gᵀ; or, if the matrix W has more outputs than inputs, the smaller Σ W·g·gᵀ·Wᵀ.
      squares: The diagonal of Σ g·gᵀ.
    """

    inputs: jax.Array
    gradients: jax.Array
    squares: jax.Array
    rows: jax.Array


def checked_guide(net: Net, x: Any, labels: Any, loss: Loss | None) -> Guide:
    if labels is not None:
        return Guide(*checked_data(net, x, labels, loss, norms=True), None)
    x, rng = checked_data(net, x, None)[0], np.random.default_rng(0)
    padding, positions = find_padding(net, x), logits_shape(net)[:-1]
    if loss is not None:
        draws: Any = np.moveaxis(rng.standard_normal((*net.output_shape, len(x)), np.float32), -1, 0)
        targets = checked_targets(net, draws, len(x), loss)
        return Guide(x, Targets(padding=padding.rows, loss=targets.loss), draws)
    # The examples come last, so that a position gets the same number however long the padding is.
    draws = np.moveaxis(rng.random((*positions, len(x)), np.float32), -1, 0)
    if padding.outputs is not None:
        draws = jnp.where(padding.outputs.reshape(draws.shape), np.nan, draws)
    return Guide(x, Targets(padding=padding.rows), draws)


def _drawn(net: Net, logits: jax.Array, targets: Targets, draws: jax.Array) -> Targets:
    if targets.loss is not None:
        return dataclasses.replace(targets, values=net._graph.original.finish(logits) + draws.astype(logits.dtype))
    logits = logits.reshape(logits_shape(net))
    shares = jax.nn.softmax(logits if logits.shape[-1] > 1 else jnp.concatenate([0 * logits, logits], -1))
    labels = jnp.sum(jnp.cumsum(shares, -1)[..., :-1] < draws[..., None].astype(shares.dtype), -1, jnp.int32)
    return dataclasses.replace(targets, indices=jnp.where(jnp.isnan(draws), IGNORED, labels))


@filtered_jit
def _signals(
    net: Net, leaves: Leaves, guide: Guide, counted: jax.Array, indices: tuple[int, ...], readers: tuple[int, ...]
) -> dict[int, Any]:
    """For each of these layers: what it reads if it is among the `readers`, its output's gradient, and what counts."""
    graph, weights = net._graph, bind(net, leaves)
    chosen = {graph.layers[index]: index for index in indices}

    def objective(probes: dict[int, jax.Array], example: Guide) -> tuple[jax.Array, Any]:
        def through_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, _: Any, read: jax.Array) -> Any:
            output = layer.apply(kernel, bias, read)
            return (output + probes[chosen[layer]].astype(output.dtype), read) if layer in chosen else (output, None)

        logits, reads = walk(graph, weights.values, example.x[None], through_layer, differentiated=True)
        logits, targets = as_float(logits).reshape(net.output_shape), example.targets
        if example.draws is not None:
            targets = _drawn(net, jax.lax.stop_gradient(logits), targets, example.draws)
        return loss_of(net, logits, targets), reads

    def of_example(example: Guide, counted: jax.Array) -> dict[int, Any]:
        probes = {index: jnp.zeros(layer.output_shape, weights.dtype) for layer, index in chosen.items()}
        gradients, reads = jax.grad(objective, has_aux=True)(probes, example)
        padded, found = by_layer(net, example.targets.padding), {}
        counted &= example.targets.indices is None or (example.targets.indices != IGNORED).any()
        for layer, index in chosen.items():
            kept = jnp.broadcast_to(counted, (*layer.output_shape[:-1], 1))
            if padded is not None:
                kept &= layer.operator.spread_rows(rows_of(layer, padded[index]).astype(weights.dtype)) == 0
            found[index] = reads[index] if index in readers else None, gradients[index], kept
        return found

    return jax.vmap(of_example)(guide, counted)


def _patches(operator: Any, shape: tuple[int, ...], read: jax.Array) -> jax.Array:
    """What each output position reads, with the groups' inputs one after another along the last axis."""
    if operator.kind != "conv":
        return read
    fan_in = math.prod(shape[:-1])
    identity = jnp.tile(jnp.eye(fan_in, dtype=read.dtype), operator.groups).reshape(*shape[:-1], -1)
    return operator.apply(identity, read.reshape(-1, *read.shape[2:]))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _added(kind: Any, as_table: bool, is_transposed: bool, sums: Any, matrix: jax.Array, signal: Any) -> Moments:
    """`sums` with one chunk's. `matrix` is that of the first layer that uses these weights, which may be a table."""
    (operator, shape), (read, gradient, kept), dtype = kind, signal, matrix.dtype
    kept = kept.reshape(-1, 1)

    def rows(array: jax.Array) -> jax.Array:
        flat = jnp.where(kept, array.reshape(len(kept), -1).astype(dtype), 0)
        return flat.reshape(len(kept), operator.groups, -1).swapaxes(0, 1)

    gradients = rows(gradient)
    inputs: Any = None
    if read is not None and operator.kind == "embedding":
        inputs = jnp.zeros(shape[0], dtype).at[read.astype(jnp.int32).ravel()].add(kept[:, 0].astype(dtype))[None]
    elif read is not None:
        patches = rows(_patches(operator, shape, as_float(read)))
        patches, gradients = (gradients, patches) if is_transposed else (patches, gradients)
        inputs = jnp.square(patches).sum(1) if as_table else matmul(patches.mT, patches)
    is_wide = matrix.shape[-1] > matrix.shape[-2] and not as_table
    pulled = matmul(gradients, matrix.reshape(-1, *matrix.shape[-2:]).mT) if is_wide else gradients
    found = Moments(inputs, matmul(pulled.mT, pulled), jnp.square(gradients).sum(1), kept.sum(dtype=dtype))
    return found if sums is None else jax.tree.map(jnp.add, sums, found)


def _uses(net: Net, index: int) -> dict[int, bool]:
    """The layers whose moments count for this one's matrix, and whether each applies its transpose."""
    layers, stored = layers_of(net), stored_matrices(net)
    own, found = [each for each in stored if each.layer == index], {index: False}
    for other in stored if len(own) == 1 else ():
        is_transposed, layer = other.is_transposed != own[0].is_transposed, layers[other.layer]
        shape = layers[index].kernel.shape[:: -1 if is_transposed else 1]
        kinds = (layers[index].operator.kind, layer.operator.kind, is_transposed)
        is_alike = kinds[1:] == (kinds[0], False) or (kinds[0] != "conv" and kinds[1] == "dense")
        if (other.stack, other.place) == (own[0].stack, own[0].place) and layer.kernel.shape == shape and is_alike:
            found[other.layer] = is_transposed
    return found


def loss_moments(
    net: Net, leaves: Leaves, matrices: Mapping[int, jax.Array], guide: Guide, *, progress: bool
) -> dict[int, list[Moments]]:
    """For each matrix, the moments of each of its uses. They are constants to a derivative."""
    layers, uses = layers_of(net), {index: _uses(net, index) for index in matrices}
    leaves, matrices, guide = jax.lax.stop_gradient((leaves, dict(matrices), guide))
    indices = tuple(sorted({user for users in uses.values() for user in users}))
    # Layers that read the same array, as queries, keys and values do, share its moments.
    firsts: dict[Any, int] = {}
    reader = {
        index: firsts.setdefault((net._graph.source(layers[index]), layers[index].operator), index)
        for index, users in uses.items()
        if len(users) == 1 and layers[index].operator.kind == "dense"
    }
    readers = tuple(index for index in indices if reader.get(index, index) == index)

    def add(sums: dict[Any, Moments], chunk: Guide, counted: Any) -> dict[Any, Moments]:
        signals = _signals(net, leaves, chunk, counted, indices, readers)
        for index, users in uses.items():
            for user, is_transposed in users.items():
                about = (layers[user].operator, layers[user].kernel.shape), layers[index].operator.kind == "embedding"
                sums[index, user] = _added(
                    *about, is_transposed, sums.get((index, user)), matrices[index], signals[user]
                )
        return sums

    size = even_size(len(guide.x), _CHUNK_ENTRIES // sum(math.prod(node.shape) for node in net._graph.nodes))
    sums: dict[Any, Moments] = {}
    if is_traced((leaves, matrices, guide)):
        sums = fold(lambda *chunk: Folded(sums=add({}, *chunk)), guide, size, traced=True).sums
    else:
        with progress_bar("Gradients", len(guide.x), shown=progress) as advance:
            for chunk, counted in chunks_of(guide, size):
                jax.block_until_ready(add(sums, chunk, counted))
                advance(int(counted.sum()))
    sums |= {(i, i): sums[i, i]._replace(inputs=sums[first, first].inputs) for i, first in reader.items()}
    return {index: [sums[index, user] for user in users] for index, users in uses.items()}
