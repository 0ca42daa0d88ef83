"""The mean loss as a function of one flat vector of weights, with its derivatives, in chunks of the data."""

import functools
import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxbounds._base import Folded, Params, as_float, fold, whole_number
from jaxbounds.linalg import Matvec
from jaxbounds.margins import Targets, error_of, loss_of
from jaxbounds.network import Examples, Leaves, Net, arrays_of, leaves_of, with_arrays
from jaxbounds.tracing import with_plain_convolutions

# The activations of a chunk, and those of a whole sample that is kept between products.
_CHUNK_ENTRIES, _KEPT_ENTRIES = 2**23, 2**24
_LARGEST_CHUNK = 1024


class Trainable:
    """The weights that descent moves. It lives inside one trace."""

    def __init__(self, net: Net, params: Params, role: str = "params", only: Container[str] | None = None) -> None:
        self.net, self.leaves = net, leaves_of(net, params, role)
        self.moving = {
            path: as_float(array)
            for path, array in arrays_of(net, self.leaves).items()
            if path in net._graph.layout.trainable and (only is None or path in only)
        }
        if not self.moving:
            raise ValueError("the net has no trainable weights: params holds only state, and what no gradient reaches")
        self.weights, self.unravel = ravel_pytree(self.moving)

    def outputs(self, moving: dict[str, jax.Array], x: Examples) -> jax.Array:
        graph = self.net._graph
        return as_float(graph.logits(graph.compute_weights(with_arrays(self.net, self.leaves, moving)), x))


def activations_of(net: Net) -> int:
    return sum(math.prod(node.shape) for node in net._graph.nodes)


def chunk_size(net: Net, batch_size: int | None) -> int:
    if batch_size is not None:
        return whole_number("batch_size", batch_size, 1)
    return max(1, min(_CHUNK_ENTRIES // activations_of(net), _LARGEST_CHUNK))


class Chunk(NamedTuple):
    """Some rows of a sample, each one's share of the mean, and the number of the first that no earlier chunk held."""

    x: Examples
    targets: Targets
    shares: jax.Array
    start: Any = None

    def part_of_mean(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.shares > 0, values * self.shares, 0).sum()


class Objective(Trainable):
    """L(w), the mean loss over the draws of a sample."""

    def __init__(self, net: Net, leaves: Leaves, x: Examples, targets: Targets, batch_size: int | None = None) -> None:
        super().__init__(net, leaves)
        self.largest_chunk = chunk_size(net, batch_size)
        is_small = not batch_size and len(x) * activations_of(net) <= _KEPT_ENTRIES
        self._is_kept = is_small or len(x) <= self.largest_chunk
        counted = jnp.ones(len(x), bool) if targets.counted is None else targets.counted
        shares = jnp.where(counted, 1 / counted.sum().astype(self.weights.dtype), 0)
        self.sample = Chunk(x, targets, shares)

    def sum_over_chunks(self, function: Callable[[Chunk], Any], largest: int | None = None) -> Any:
        """Adds up `function(chunk)`. A row that only fills a chunk up has no share."""

        @with_plain_convolutions
        def visit(rows: tuple[Chunk, jax.Array], new: jax.Array) -> Folded:
            (x, targets, shares, _), numbers = rows
            return Folded(sums=function(Chunk(x, targets, jnp.where(new, shares, 0), numbers[jnp.argmax(new)])))

        numbered = self.sample, jnp.arange(len(self.sample.x), dtype=jnp.int32)
        return fold(visit, numbered, largest or self.largest_chunk, traced=True).sums

    def losses(self, outputs: jax.Array, targets: Targets) -> jax.Array:
        return jax.vmap(functools.partial(loss_of, self.net))(outputs, targets)

    def _chunk_loss(self, moving: dict[str, jax.Array], chunk: Chunk) -> jax.Array:
        return chunk.part_of_mean(self.losses(self.outputs(moving, chunk.x), chunk.targets))

    def loss(self, weights: jax.Array) -> jax.Array:
        return self.sum_over_chunks(functools.partial(self._chunk_loss, self.unravel(weights)))

    def error(self, weights: jax.Array) -> jax.Array:
        moving, errors = self.unravel(weights), jax.vmap(functools.partial(error_of, self.net))
        return self.sum_over_chunks(
            lambda chunk: chunk.part_of_mean(errors(self.outputs(moving, chunk.x), chunk.targets.indices))
        )

    def loss_and_gradient(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        moving = self.unravel(weights)
        loss, gradient = self.sum_over_chunks(lambda chunk: jax.value_and_grad(self._chunk_loss)(moving, chunk))
        return loss, ravel_pytree(gradient)[0]

    def chunk_product(self, chunk: Chunk, *, gauss_newton: bool) -> Callable[[Any], Any]:
        """The product of a chunk's share of the Hessian, or of JᵀHJ, with a tree like `moving`."""
        if not gauss_newton:
            return jax.linearize(lambda moving: jax.grad(self._chunk_loss)(moving, chunk), self.moving)[1]
        outputs, forward = jax.linearize(lambda moving: self.outputs(moving, chunk.x), self.moving)
        _, bend = jax.linearize(jax.grad(lambda out: chunk.part_of_mean(self.losses(out, chunk.targets))), outputs)
        return lambda vector: jax.linear_transpose(forward, self.moving)(bend(forward(vector)))[0]

    def product(self, *, gauss_newton: bool = False) -> Matvec:
        """v ↦ ∇²L·v. A small sample's forward and backward pass are made once, and serve every product."""
        if self._is_kept:
            whole = self.chunk_product(self.sample, gauss_newton=gauss_newton)
            return with_plain_convolutions(lambda vector: ravel_pytree(whole(self.unravel(vector)))[0])

        def in_chunks(vector: jax.Array) -> jax.Array:
            tree = self.unravel(vector)
            total = self.sum_over_chunks(lambda chunk: self.chunk_product(chunk, gauss_newton=gauss_newton)(tree))
            return ravel_pytree(total)[0]

        return in_chunks
