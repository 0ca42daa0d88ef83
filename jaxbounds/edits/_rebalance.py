"""Rescalings of hidden units that leave a network's function as it is."""

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, checked_choice, checked_number, log_add, log_norm, safe_log
from jaxbounds.edits._write import with_weights
from jaxbounds.extend import Weights, dense_chain, formula, require, require_chain
from jaxbounds.network import Graph, GraphLayer, Net, layers_of, steps_behind, tied_layers

Method = Literal["unit", "layer", "convex"]
_Arrays = dict[int, jax.Array]


def rebalance(net: Net, params: Params, *, p: float = 2, method: Method = "unit", q: float = 2) -> Params:
    """Other parameters for the same function, with the scale spread evenly over its units or layers.

    The net must be a chain of positively homogeneous activations, such as ReLU, with no tied weights. It may have
    convolutions, whose units are their channels, and pooling. Every path norm stays as it is. Mark: printed.

    Args:
      p: The norm taken of one unit's weights.
      method: "unit" gives each hidden unit's incoming weights and bias an ℓ_p norm of 1; in a dense net without
        biases Γ_{p,∞} then falls to the largest single output's φ_p. "layer" gives all layers the same group norm,
        which minimises μ_{p,q} over scalings of whole layers. "convex", for two dense layers, gives each unit's
        incoming and outgoing weights the same norm, so that ‖U‖_F² + ‖V‖_F² = 2·Σ_j ‖u_j‖₂·‖v_j‖₂ at p = 2.
      q: The norm taken over a layer's units, for the method "layer".

    Returns:
      A tree like `params`. Under "unit" and "convex", a unit with no incoming weights loses its outgoing ones too.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> params = [jnp.array([[4.0, 0.5]]), jnp.array([[1.0], [6.0]])]
      >>> net = jb.trace(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], params, jnp.ones((1, 1)))
      >>> [f"{weight:.2f}" for weight in jb.rebalance(net, params)[1].ravel()]
      ['4.00', '3.00']

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorems 5 and 10.
    """
    checked_choice("method", method, ("unit", "layer", "convex"))
    p, q = checked_number("p", p, "[1, inf]"), checked_number("q", q, "[1, inf]")
    return with_weights(net, params, *_balanced(net, params, p, q, method))


@formula(name="rebalance", mask_arrays=False)
def _balanced(weights: Weights, p: float, q: float, method: Method) -> tuple[_Arrays, _Arrays]:
    net, graph = weights.net, weights.net._graph
    require_chain(net)
    _require_untied(net)
    if method == "convex":
        dense_chain(net).require_two_layers()
    kernels = dict(enumerate(weights._kernels.kernels))
    biases = {index: bias for index, bias in enumerate(weights._kernels.biases) if bias is not None}
    for index, (layer, reader) in enumerate(itertools.pairwise(graph.layers)):
        if method == "layer":
            log_divisors = jnp.broadcast_to(_log_layer_divisors(weights, p, q)[index], layer.outputs)
        else:
            log_divisors = log_norm(kernels[index].reshape(-1, layer.outputs), 0, power=p)
            if index in biases:
                log_divisors = log_add(log_divisors, safe_log(jnp.abs(biases[index])), power=p)
        if method == "convex":
            log_divisors = (log_divisors - log_norm(kernels[1], 1, power=p)) / 2
        dead = ~jnp.isfinite(log_divisors)
        log_divisors = jnp.where(dead, 0, log_divisors)
        shrink, grow = (jnp.where(dead, 0, jnp.exp(sign * log_divisors)) for sign in (-1, 1))
        kernels[index] *= jnp.broadcast_to(shrink, layer.kernel.shape)
        if index in biases:
            biases[index] *= shrink
        kernels[index + 1] *= reader.operator.spread(grow[_units_read(graph, layer, reader)], reader.kernel.shape)
    biases.pop(len(kernels) - 1, None)
    return kernels, biases


def _log_layer_divisors(weights: Weights, p: float, q: float) -> jax.Array:
    """What to divide each layer's output by, so that all get one group norm. A zero layer leaves all as they are."""
    logs = weights.log_group_norms(p, q)
    logs = jnp.where(jnp.isfinite(logs).all(), logs, 0)
    return jnp.cumsum(logs - logs.mean())


def _require_untied(net: Net) -> None:
    layers = layers_of(net)
    pairs = [(layers[group[0]], layers[group[1]]) for group in tied_layers(net)]
    owners: dict[frozenset[str], GraphLayer] = {}
    for layer in layers:
        # The slices of a scanned leaf are different biases.
        if layer.bias and layer.bias.leaves and all(step.name != "slice" for step in steps_behind([layer.bias])):
            pairs.append((owners.setdefault(layer.bias.leaves, layer), layer))
    for first, second in pairs:
        require(first is second, "untied weights", f"layers '{first.name}' and '{second.name}' share theirs")


def _channels(layer: GraphLayer, shape: tuple[int, ...]) -> np.ndarray:
    """The channel of each entry of a layer's input or output."""
    layout = layer.operator.channels(shape)
    return np.broadcast_to(np.arange(np.prod(layout)).reshape(layout), shape)


def _units_read(graph: Graph, layer: GraphLayer, reader: GraphLayer) -> np.ndarray:
    """For each input channel of `reader`, the unit of `layer` that it comes from."""
    hypothesis = "operations between layers that commute with scaling each unit, such as ReLU and pooling"
    units: Any = _channels(layer, layer.output_shape)
    for node in graph.nodes[layer.node + 1 : reader.node]:
        units, operation = node.operation.units(units), node.operation
        fault = "mixes units or shifts them" if operation.homogeneous else "is not positively homogeneous"
        require(
            units is not None, hypothesis, f"there is '{operation.label}' after layer '{layer.name}', which {fault}"
        )
    channels = _channels(reader, reader.input_shape)
    unit_of = np.zeros(channels.max() + 1, np.int32)
    unit_of[channels] = units
    fault = f"layer '{reader.name}' applies one weight to several units of layer '{layer.name}'"
    require(np.array_equal(unit_of[channels], units), "each weight to read one unit", fault)
    return unit_of
