"""How far each input can move before its prediction can change."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import (
    Folded,
    Params,
    UnsupportedError,
    as_float,
    even_size,
    filtered_jit,
    fold,
    is_traced,
    rounded_up,
    to_host,
)
from jaxbounds.extend import Net, Weights, gains, log_add, log_norm, log_sum, outline, rounding_allowance, safe_log, xp
from jaxbounds.linalg import matmul
from jaxbounds.margins import checked_data, largest_chunk, logits_shape, observe
from jaxbounds.network import Examples, GraphLayer, Kernels, bind, check_net, walk

# Roundings in the operations next to a layer, such as activations, sums of branches and pooling.
_ROUNDINGS_BETWEEN = 256


def certified_radii(net: Net, params: Params, x: Any, y: Any) -> jax.Array:
    """For each example, an ℓ₂ distance within which every input is classified as its label; 0 if it is wrong.

    min over the other classes j of (f_y − f_j)/(P·‖w_y − w_j‖₂), where w_j is class j's weights in the last dense layer
    and P is an upper bound of the gain before that layer. A net that ends otherwise has √2 times its whole gain there.
    It allows for the worst case of rounding, which can leave 0 if the norms are large, and is never too large. It works
    under `jit`, `vmap` and `grad`, where bad weights or labels give 0. Mark: restated.

    Args:
      net: The result of `trace`: a classifier with known gains, and one label an example.
      x: The inputs. The radii are in their units, so preprocessing inside the model counts.
      y: Their labels.

    Returns:
      An array with a radius for each example.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.array([[3.0], [4.0]])}, jnp.array([[1.0, 3.0], [-1.0, 0.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> [f"{radius:.2f}" for radius in jb.certified_radii(net, params, x, [1, 1])]
      ['3.00', '0.00']

    References:
      Tsuzuku, Sato, Sugiyama, Lipschitz-margin training, 2018.
    """
    check_net(net)
    net._graph.require_gains()
    if y is None or len(logits_shape(net)) > 1:
        raise UnsupportedError("certified_radii needs a classifier and its labels, with one label for each example")
    x, targets = checked_data(net, x, y)
    kernels, sample, traced = bind(net, params), observe(net, params, x, y), is_traced((params, x, y))
    moved, size = kernels if traced else jax.device_put(kernels), even_size(len(x), largest_chunk(net, None))
    found = fold(lambda chunk, _: Folded(_features(moved, chunk)), x, size, traced=traced).rows
    if traced:
        features, log_reads = found
        radii = _radii(Weights(kernels), features, log_reads, targets.indices)
        return jnp.where(sample.status == 0, radii, 0)
    sample.check()
    with np.errstate(all="ignore"):
        radii = _radii(Weights(kernels), *to_host((*found, targets.indices)))
    return jax.device_put(-rounded_up(-radii, kernels.dtype))


def _head(net: Net) -> int | None:
    index = net._graph.last_step.layer
    is_dense = index is not None and outline(net)[index].kind == "dense" and outline(net)[index].positions == 1
    return index if is_dense else None


@filtered_jit
def _features(weights: Kernels, x: Examples) -> tuple[jax.Array, jax.Array]:
    """What the last dense layer reads, or else the logits; and ln of the norm of what each layer reads."""
    graph, head = weights.net._graph, _head(weights.net)

    def through_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, _: Any, read: jax.Array) -> Any:
        return layer.apply(kernel, bias, read), as_float(read)

    def of_example(example: Examples) -> tuple[jax.Array, jax.Array]:
        logits, reads = walk(graph, weights.values, example[None], through_layer)
        return as_float(logits if head is None else reads[head]).ravel(), jnp.stack(list(map(log_norm, reads)))

    return jax.vmap(of_example)(x)


def _radii(weights: Weights, features: Any, log_reads: Any, labels: Any) -> Any:
    head, layers, roundoff = _head(weights.net), outline(weights.net), float(np.finfo(weights.dtype).eps) / 2
    is_head = np.arange(len(layers)) == head
    log_norms = xp.where(is_head, 0, safe_log(weights.upper_norms))
    gain, raised = gains(weights.net, log_norms), rounding_allowance(log_norms, len(weights.net._graph.nodes))

    # A layer's sums of d terms err by at most d·u·(|W|·|h| + |a|), which then grows by the gain that follows.
    def logs(figure: Any) -> Any:
        return np.log([figure(layer) for layer in layers]).astype(log_norms.dtype)[None]

    products = weights.log_group_norms(2, 2)[None] + logs(lambda layer: layer.taps**2) / 2 + log_reads
    sizes = log_add(products, weights.log_bias_norms(2)[None] + logs(lambda layer: layer.positions) / 2)
    errors = sizes + logs(lambda layer: (layer.fan_in + _ROUNDINGS_BETWEEN) * roundoff) + gain.after[None]
    slack = xp.exp(log_sum(xp.where(is_head[None], -np.inf, errors), 1) + raised)
    # Unless the features are the inputs themselves, the operations just before the last layer round them too.
    if any(node.operation.label for node in weights.net._graph.nodes if node.layer is None and node.inputs):
        slack += _ROUNDINGS_BETWEEN * roundoff * xp.exp(log_norm(features, 1))

    kernel, bias = _last_layer(weights, head, features)
    logits, rows = matmul(features, kernel) + bias[None], xp.arange(len(labels))
    unit = (len(kernel) + 4) * float(np.finfo(features.dtype).eps) / 2
    lengths, gram = xp.exp(log_norm(kernel, 0)), matmul(kernel.T, kernel)
    both = lengths[labels][:, None] + lengths[None]
    squares = lengths[labels][:, None] ** 2 + lengths[None] ** 2 - 2 * gram[labels]
    distances = xp.exp(safe_log(xp.maximum(squares, 0) + 2 * unit * both**2) / 2)
    rounding = unit * (xp.exp(log_norm(features, 1))[:, None] * both + abs(bias[labels])[:, None] + abs(bias)[None])
    gaps = logits[rows, labels][:, None] - logits - rounding - distances * slack[:, None]
    log_each = safe_log(xp.where(gaps > 0, gaps, 1)) - safe_log(distances) - gain.total - raised
    each = xp.where(gaps > 0, xp.exp(log_each), 0)
    is_own = xp.arange(len(bias), dtype=labels.dtype)[None] == labels[:, None]
    return xp.where(is_own, np.inf, each).min(1) * (1 - 1e-4)


def _last_layer(weights: Weights, head: int | None, features: Any) -> tuple[Any, Any]:
    """Its kernel and bias, or those of the identity. One logit becomes two, of which the first is 0."""
    kernel: Any = np.eye(features.shape[1]) if head is None else weights._kernels.kernels[head]
    bias: Any = None if head is None else weights._kernels.biases[head]
    bias = np.zeros(kernel.shape[1]) if bias is None else bias
    place = jnp.asarray if isinstance(features, jax.Array) else np.asarray
    kernel, bias = (place(part, features.dtype) for part in (kernel, bias))
    return (kernel, bias) if len(bias) > 1 else (xp.pad(kernel, ((0, 0), (1, 0))), xp.pad(bias, (1, 0)))
