"""Per-layer norms and spectra, which need no gain and so work on any traced network."""

import jax

from jaxbounds.extend import (
    Weights,
    host_formula,
    outline,
)


@host_formula(mask_arrays=False)
def spectral_norms(weights: Weights, *, upper: bool = False) -> jax.Array:
    """The operator norm of each layer as it is applied, with batch norm and other scales folded in.

    Args:
      upper: Give numbers that are never below the true norms, instead of estimates that may be slightly low.

    Returns:
      An array in the order of `net.layer_names`, with NaN for a layer whose weights are not finite.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.diag(jnp.array([3.0, 1.0]))}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.spectral_norms(net, params)[0]:.3f}")
      3.000
    """
    return weights.upper_norms if upper else weights.norms


@host_formula(mask_arrays=False)
def singular_values(weights: Weights) -> tuple[jax.Array, ...]:
    """The singular values of each layer's filter matrix, in descending order.

    A convolution's filter matrix is its kernel reshaped to [outputs, taps × inputs]. Its singular values tell the
    kernel's rank, but the largest is not the layer's operator norm: `spectral_norms` gives that.

    Returns:
      One array a layer, in the order of `net.layer_names`.
    """
    return tuple(weights.singular_values[i, : min(layer.kernel.shape)] for i, layer in enumerate(outline(weights.net)))
