"""Sums over all paths of a graph, by one forward pass in logs."""

from typing import Any

import jax
import numpy as np

from jaxbounds._base import any_in_jax, filtered_jit, log_add, log_sum, safe_log, to_host, xp
from jaxbounds.network._graph import Node
from jaxbounds.network._kernels import Kernels
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._walk import walk


def log_path_norms(weights: Kernels, p: float, input_weight: float) -> tuple[jax.Array, jax.Array]:
    """ln (Σ_paths Π|w|^p)^{1/p}: of the paths that end at each logit, and of all that end at each layer."""
    weights.net._graph.require_gains()
    if not any_in_jax(weights.kernels) and all(layer.operator.kind != "conv" for layer in weights.layers):
        return to_host(_log_paths(weights, p, safe_log(input_weight)))
    # As arrays, so that one program serves every p.
    found = _compiled(weights, np.asarray(p, weights.dtype), safe_log(input_weight).astype(weights.dtype))
    return found if weights.is_traced else to_host(found)


def _log_paths(weights: Kernels, p: Any, log_input: Any) -> tuple[jax.Array, jax.Array]:
    graph, loops = weights.net._graph, any_in_jax([p])

    def through_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, _: Any, logs: jax.Array) -> Any:
        logs = layer.operator.log_paths(kernel, p, logs)
        if bias is not None:
            logs = log_add(logs, p * safe_log(abs(bias)).reshape(layer.operator.channels(logs.shape)))
        return logs, log_sum(logs)

    def through(node: Node, *inputs: jax.Array) -> jax.Array:
        return xp.broadcast_to(node.operation.log_paths(p, *inputs), node.shape)

    start = graph.inputs.bundle([xp.broadcast_to(p * log_input, (1, *k.shape)) for k in graph.inputs.kinds.values()])
    by_output, by_layer = walk(graph, weights.values, start, through_layer, through, loops=loops)
    return by_output.ravel() / p, xp.asarray(by_layer) / p


_compiled = filtered_jit(_log_paths)
