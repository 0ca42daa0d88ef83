"""How a budget of parameters is shared among the layers."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import filtered_jit, traced_number, xp
from jaxbounds.network import GraphLayer, Net, layers_of


def stored_size(layer: GraphLayer, rank: Any) -> Any:
    """The numbers that a layer of this rank takes: two factors for each matrix, or itself if that is fewer."""
    groups, inputs, outputs = layer.matrices
    return groups * xp.minimum(rank * (inputs + outputs), inputs * outputs)


def checked_budget(net: Net, indices: list[int], budget: Any) -> jax.Array:
    """A budget as a number of parameters, from a share or a count."""
    layers = [layers_of(net)[index] for index in indices]
    total = sum(layer.fan_in * layer.outputs for layer in layers)
    least = sum(int(stored_size(layer, 1)) for layer in layers)
    amount = traced_number("budget", budget)
    if not isinstance(budget, jax.core.Tracer) and (budget * total if budget <= 1 else budget) < least:
        raise ValueError(
            f"a budget of {budget:g} is less than rank 1 in every layer takes: {least:,} of {total:,} parameters, or "
            f"a share of {least / total:.3g}"
        )
    return jnp.where(amount <= 1, amount * total, amount)


@filtered_jit
def shared_ranks(
    net: Net, values: Mapping[int, jax.Array], budget: jax.Array, in_one_unit: bool
) -> dict[int, jax.Array]:
    """The ranks that lose least within a budget. A layer loses the Σσ² that is cut off, or else that share of its own.

    Each parameter is given a price, and each layer takes the rank that is best at that price. The price is then
    bisected, and what the budget has left goes to the layers in turn.
    """
    layers, longest = [layers_of(net)[index] for index in values], max(map(len, values.values()))
    sizes = jnp.stack([jnp.pad(v, (0, longest - len(v))) for v in values.values()])
    largest = sizes.max(None if in_one_unit else 1, keepdims=True)
    squares = jnp.square(sizes / jnp.where(largest > 0, largest, 1))
    tails = jnp.pad(lax.cumsum(squares, 1, reverse=True)[:, 1:], ((0, 0), (0, 1)))
    totals = squares.sum(None if in_one_unit else 1, keepdims=True)
    lost = lax.stop_gradient(tails / jnp.maximum(totals, 1)).astype(jnp.float32)
    sizes = jnp.stack([stored_size(layer, jnp.arange(1.0, longest + 1, dtype=jnp.float32)) for layer in layers])
    # float32 counts exactly up to 2²⁴.
    is_exact = (budget < 2**24) | (budget >= sizes[:, -1].sum())
    budget = jnp.where(is_exact, budget, budget * (1 - 1e-6)).astype(jnp.float32)

    def at(log_price: jax.Array) -> tuple[jax.Array, jax.Array]:
        best = jnp.argmin(lost + jnp.exp(log_price) * (sizes - sizes[:, -1:]), 1)
        return best, jnp.take_along_axis(sizes, best[:, None], 1)[:, 0]

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        fits = at(middle)[1].sum() <= budget
        return jnp.where(fits, ends[0], middle), jnp.where(fits, middle, ends[1])

    def top_up(spare: jax.Array, layer: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        options, spent = layer
        rank = jnp.maximum(jnp.sum(options <= spent + spare, dtype=jnp.int32), 1)
        return spare - (options[rank - 1] - spent), rank

    spent = at(lax.fori_loop(0, 40, halve, (jnp.float32(-60), jnp.float32(1)))[1])[1]
    ranks = lax.scan(top_up, budget - spent.sum(), (sizes, spent))[1]
    full = np.array([len(v) for v in values.values()], np.int32)
    ranks = jnp.where(budget >= sizes[:, 0].sum(), jnp.minimum(ranks, full), -1)
    return dict(zip(values, ranks, strict=True))
