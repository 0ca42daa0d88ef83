"""Lipschitz gains and activation radii, carried through the graph in logs."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import UnsupportedError, any_in_jax, finite_or_zero, jit_in_jax, listed, log_add, safe_log, xp
from jaxbounds.network._graph import Graph
from jaxbounds.network._net import Net


class Gains(NamedTuple):
    """Logarithms of Lipschitz constants in ℓ₂.

    Attributes:
      before: From the network's input to each layer's input, [layers].
      after: From each layer's output to the logits, [layers].
      total: From the input to the logits.
      after_shifts: From each of `Weights.shifts` to the logits.
    """

    before: jax.Array
    after: jax.Array
    total: jax.Array
    after_shifts: jax.Array


@jit_in_jax()
def gains(net: Net, log_norms: jax.Array) -> Gains:
    """How much a change can grow before each layer, after it, and through the whole net.

    Args:
      net: The result of `trace`. One with an operation of no known gain is refused.
      log_norms: The logarithm of each layer's operator norm.

    Returns:
      Logarithms of Lipschitz constants in ℓ₂: `before` and `after`, one for each layer, `total`, and
      `after_shifts`, one for each of `Weights.shifts`.
    """
    graph = net._graph
    node_gains, wiring = _node_gains(graph, log_norms), _wiring(graph)
    only_first = np.where(np.arange(len(graph.nodes)) == 0, 0, -np.inf).astype(log_norms.dtype)
    forward = _propagate(only_first, wiring.sources, wiring.readers, node_gains[wiring.readers], wiring.powers)
    # Backwards every reader adds its share, also at a concatenation: a change made at one value reaches all of them.
    readers, sources = wiring.readers[::-1], wiring.sources[::-1]
    backward = _propagate(only_first[::-1], readers, sources, node_gains[readers], np.ones(len(readers)))
    return Gains(forward[wiring.layer_inputs], backward[wiring.layers], forward[-1], backward[wiring.shifts])


@jit_in_jax("examples")
def log_radii(
    net: Net,
    log_norms: jax.Array,
    log_bias_norms: jax.Array,
    log_input_radius: jax.Array,
    examples: int,
    log_shift_norms: jax.Array | None = None,
) -> jax.Array:
    """How large each layer's inputs can be: ln of a bound on their Frobenius norm over `examples` inputs.

    It holds for every network whose operator norms and ℓ₂ bias norms are at most the given ones. A net with
    `Weights.shifts` is refused unless their ℓ₂ norms are given too.
    """
    graph, dtype = net._graph, log_norms.dtype
    node_gains, wiring = _node_gains(graph, log_norms), _wiring(graph)
    log_positions = np.log([layer.positions for layer in graph.layers]).astype(dtype)
    offsets = _replaced(wiring.log_offsets, wiring.layers, log_bias_norms + log_positions / 2)
    if graph.shifts:
        if log_shift_norms is None:
            names = listed([shift.name for shift in graph.shifts.values()])
            raise UnsupportedError(
                f"the net adds {names} outside its layers, which this does not pay for; bounds.spectral_margin does"
            )
        copies = [math.prod(graph.nodes[i].shape) / math.prod(shift.amount.shape) for i, shift in graph.shifts.items()]
        offsets = _replaced(offsets, wiring.shifts, log_shift_norms + np.log(copies).astype(dtype) / 2)
    start = xp.append(xp.asarray(log_input_radius, dtype), offsets[1:] + math.log(examples) / 2)
    radii = _propagate(start, wiring.sources, wiring.readers, node_gains[wiring.readers], wiring.powers)
    return radii[wiring.layer_inputs]


class _Wiring(NamedTuple):
    """A graph as arrays.

    Attributes:
      sources: The node that each edge leaves. `readers` holds the one that it reaches, and `powers` how it joins there.
      layers: The node of each layer. `layer_inputs` holds the one that it reads, and `shifts` that of each shift.
      log_gains: Each node's gain, and `log_offsets` its ‖f(0)‖, but for what depends on the weights.
    """

    sources: np.ndarray
    readers: np.ndarray
    powers: np.ndarray
    layers: np.ndarray
    layer_inputs: np.ndarray
    shifts: np.ndarray
    log_gains: np.ndarray
    log_offsets: np.ndarray


@functools.lru_cache(maxsize=8)
def _wiring(graph: Graph) -> _Wiring:
    edges = [(source, i, node.operation.joining_power) for i, node in enumerate(graph.nodes) for source in node.inputs]
    layers = [(layer.node, graph.source(layer)) for layer in graph.layers]
    fixed = [(node.operation.gain, node.operation.offset(node.shape)) for node in graph.nodes]
    indices = *np.array(edges, np.int32).T, *np.array(layers, np.int32).T, np.array(list(graph.shifts), np.int32)
    return _Wiring(*indices, *np.asarray(safe_log(np.array(fixed))).T)


def _replaced(array: Any, places: np.ndarray, values: jax.Array) -> jax.Array:
    """`array.at[places].set(values)`, for NumPy too."""
    order = np.arange(len(array), dtype=np.int32)
    order[places] = len(array) + np.arange(len(places))
    return xp.concatenate([array.astype(values.dtype), values])[order]


def _node_gains(graph: Graph, log_norms: jax.Array) -> jax.Array:
    graph.require_gains()
    return _replaced(_wiring(graph).log_gains, _wiring(graph).layers, log_norms)


def _split(logs: jax.Array) -> jax.Array:
    """Each log as a multiple of 1/64, which adds up exactly, and a small rest: deep nets then lose no digits."""
    coarse = lax.stop_gradient(jnp.round(logs * 64) / 64)
    finite = jnp.isfinite(coarse)
    return jnp.stack([coarse, jnp.where(finite, logs - jnp.where(finite, coarse, 0), 0)], -1)


def _propagate(
    start: Any, origins: np.ndarray, targets: np.ndarray, edge_gains: jax.Array, powers: np.ndarray
) -> jax.Array:
    """Edge by edge, target ← (target^p + (gain·origin)^p)^{1/p}. One loop, so that depth costs no compile time."""
    if not any_in_jax([start, edge_gains]):
        logs = start.copy()
        for origin, target, gain, power in zip(origins, targets, edge_gains, powers, strict=True):
            logs[target] = np.logaddexp(power * logs[target], power * (logs[origin] + gain)) / power
        return logs

    def follow(state: jax.Array, edge: Any) -> tuple[jax.Array, None]:
        origin, target, gain, power = edge
        held, arriving = state[target], state[origin] + gain
        coarse = jnp.maximum(held[0], arriving[0])
        base = finite_or_zero(coarse)
        rest = log_add(power * (held[0] - base + held[1]), power * (arriving[0] - base + arriving[1])) / power
        return state.at[target].set(jnp.stack([coarse, jnp.where(coarse == -jnp.inf, 0, rest)])), None

    edges = (origins, targets, _split(edge_gains), powers.astype(start.dtype))
    return lax.scan(follow, _split(start), edges)[0].sum(-1)
