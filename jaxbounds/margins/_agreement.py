"""Compares the graph with the model itself on real data, so that a misreading is flagged whatever its cause.

The graph takes one example at a time. The model is run on some of the same examples in pairs, in the opposite order.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import as_float, filtered_jit, is_traced, take_rows, to_host, xp
from jaxbounds.network import Examples, Leaves, Net

_WITNESSES = 32
_MOST_ENTRIES = 2**22
# Two examples are compared for each so many, within limits.
_EXAMPLES_PER_PAIR, _PAIRS = 85, (2, 24)
# Shares of the largest output. Rounding adds up over the layers, and differently in the two programs.
_TOLERANCE, _ROUNDINGS = 2e-3, 32


def witness_of(outputs: jax.Array) -> jax.Array:
    """All of one example's outputs if they are few, and otherwise a fixed choice."""
    if outputs.size <= _WITNESSES:
        return lax.stop_gradient(outputs.ravel())
    return lax.stop_gradient(
        outputs.ravel()[np.random.default_rng(0).integers(outputs.size, size=_WITNESSES, dtype=np.int32)]
    )


def pairs_for(examples: int) -> int:
    return min(math.ceil(examples / 2), int(np.clip(examples // _EXAMPLES_PER_PAIR, *_PAIRS)))


def is_misread(net: Net, leaves: Leaves, x: Examples, witness: Any, pairs: int) -> jax.Array:
    """Whether the model gives other outputs than the graph's `witness`, on pairs from all over the sample."""
    graph, places = net._graph, np.linspace(len(x) - 1, 0, 2 * pairs).round().astype(np.int32)
    rows = [take_rows(array, places) for array in jax.tree.leaves(x)]
    theirs = _model_witnesses(net, leaves, rows)
    rows, theirs = (rows, theirs) if is_traced(theirs) else to_host((rows, theirs))
    tolerance = max(_TOLERANCE, _ROUNDINGS * graph.original.precision)
    differs = _differ(witness[places], theirs.astype(witness.dtype), tolerance)
    # A net that was traced with whole numbers takes fractions too, which the model's program would cut off.
    for array, kind in zip(rows, graph.inputs.kinds.values(), strict=True):
        if not jnp.issubdtype(kind.dtype, jnp.floating):
            differs &= (array.astype(kind.dtype).astype(array.dtype) == array).all()
    return differs


# A program of its own, so that the model is not compiled again for each size of chunk.
@filtered_jit
def _model_witnesses(net: Net, leaves: Leaves, rows: list[jax.Array]) -> jax.Array:
    graph, count = net._graph, len(rows[0])
    arrays, rows = lax.stop_gradient((leaves.arrays, rows))

    def of_pair(pair: list[jax.Array]) -> jax.Array:
        return jax.vmap(witness_of)(as_float(graph.original.of_pair(arrays, pair)).reshape(2, -1))

    if count == 2:
        return of_pair(rows)
    pairs = [array.reshape(count // 2, 2, *array.shape[1:]) for array in rows]
    found = jax.vmap(of_pair)(pairs) if count * graph.widest <= _MOST_ENTRIES else lax.map(of_pair, pairs)
    return found.reshape(count, -1)


def _differ(ours: jax.Array, theirs: jax.Array, tolerance: float) -> jax.Array:
    """One example in many may differ, since rounding can tip a choice such as that of an expert."""
    # A masked logit is often a huge number, the same in both, which must not set the scale.
    masked = (ours == theirs) & (theirs <= -1e4)
    scale = xp.where(xp.isfinite(theirs) & ~masked, abs(theirs), 0).max()
    same = (abs(ours - theirs) <= tolerance * scale) | (ours == theirs) | (xp.isnan(ours) & xp.isnan(theirs))
    return 4 * xp.sum(~same.all(1)) >= len(ours)
