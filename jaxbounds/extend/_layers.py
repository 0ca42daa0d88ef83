"""Each layer's weights, inputs and outputs, as plain arrays."""

from typing import Any, NamedTuple

import jax

from jaxbounds._base import Params, filtered_jit
from jaxbounds.extend._formula import host_formula
from jaxbounds.extend._weights import Layer, Weights
from jaxbounds.margins import checked_examples
from jaxbounds.network import Examples, Leaves, Net


@host_formula(mask_arrays=False)
def layers(weights: Weights) -> tuple[Layer, ...]:
    """Gives the weights that each layer really applies, in the order of `net.layer_names`.

    If your model multiplies a kernel by a mask, adds a LoRA update or follows it with batch norm, you get the result.

    Returns:
      An `extend.Layer` for each layer, with its `name`, `kind`, `kernel` (a row for each unit), `bias` and `positions`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.array([[1.0], [2.0]])}
      >>> (layer,) = jb.layers(jb.trace(lambda p, x: 3 * (x @ p["w"]), params, jnp.ones((1, 2))), params)
      >>> layer.kind, layer.kernel.tolist(), layer.bias
      ('dense', [[3.0, 6.0]], None)
    """
    return weights.layers


class LayerActivations(NamedTuple):
    input: jax.Array
    output: jax.Array


def activations(net: Net, params: Params, x: Any) -> tuple[LayerActivations, ...]:
    """Gives what each layer reads and writes on a batch, in the order of `net.layer_names`.

    Args:
      x: The inputs, [n, ...]. They go through all at once.

    Returns:
      A pair `(input, output)` for each layer, with the examples first and a matrix's or a convolution's channels last.
      The output includes the bias and any batch norm that was folded in, but not the activation function.
      An embedding reads indices.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> params, x = [jnp.array([[1.0, -1.0]]), jnp.ones((2, 1))], jnp.array([[2.0]])
      >>> net = jb.trace(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], params, x)
      >>> first, second = jb.activations(net, params, x)
      >>> first.output.tolist(), second.input.tolist()
      ([[2.0, -2.0]], [[2.0, 0.0]])
    """
    x = checked_examples(net, x)
    return _activations(net, net._graph.layout.match(params), x)


@filtered_jit
def _activations(net: Net, leaves: Leaves, x: Examples) -> tuple[LayerActivations, ...]:
    weights = net._graph.compute_weights(leaves)

    def of_one(example: Examples) -> tuple[LayerActivations, ...]:
        pairs = jax.tree.map(
            lambda v: v[0] if v.ndim > 1 and len(v) == 1 else v, net._graph.activations(weights, example)
        )
        return tuple(LayerActivations(*pair) for pair in pairs)

    return jax.vmap(of_one)(x)
