"""The measures of Bartlett, Foster and Telgarsky (2017)."""

import dataclasses
from typing import Any

import numpy as np

from jaxbounds.extend import (
    Measure,
    Reference,
    Weights,
    gains,
    host_formula,
    is_dense_chain,
    log_sum,
    measure,
    operations,
    rounding_allowance,
    safe_log,
    xp,
)

SOURCE = "Bartlett, Foster, Telgarsky 2017, arXiv 1706.08498"


@host_formula("measures.lipschitz")
def lipschitz(weights: Weights, *, upper: bool = False) -> Measure:
    """Limits how far the logits can move when the input moves.

    The product of the layers' operator norms and the activations' slopes.

    On a graph, a sum adds its branches' gains and a concatenation takes their root sum of squares. Mark: printed
    for a chain, derived for other graphs. It is that of the logits, before a final softmax or log-softmax.

    Args:
      upper: Use upper bounds of the norms, so that the value is never below the network's Lipschitz constant in ℓ₂.
        The default uses estimates, which may each be low by 1e-4 (1e-3 for a convolution).

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": 0.5 * jnp.eye(2)}
      >>> net = jb.trace(lambda p, x: x + x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.measures.lipschitz(net, params).value:.3f}")
      1.500
    """
    norms = weights.upper_norms if upper else weights.norms
    log_value = gains(weights.net, safe_log(norms)).total
    if upper:
        log_value += rounding_allowance(safe_log(norms), 1 + len(norms) + len(operations(weights.net)))
    mark: Any = "printed" if is_dense_chain(weights.net) else "derived"
    result = measure(log_value=log_value, terms={"spectral_norm": norms}, source=SOURCE, mark=mark)
    # A product below the float range would otherwise come out as 0.
    least = xp.where(log_value == -np.inf, 0, float(np.finfo(weights.dtype).tiny))
    return dataclasses.replace(result, value=xp.maximum(result.value, least)) if upper else result


@host_formula("measures.spectral_complexity")
def spectral_complexity(weights: Weights, *, reference: Reference = None, entrywise: bool = False) -> Measure:
    """Measures the complexity by which the weights enter Bartlett 2017's bound.

    R = (Σ_i (P_i·Q_i·b_i)^{2/3})^{3/2}, with b_i = ‖A_i − M_i‖_{2,1}.

    P_i is the gain from the input to layer i and Q_i from there to the logits, so that on a chain R is
    Π s_i·ρ_i · (Σ (b_i/s_i)^{2/3})^{3/2}. Biases are left out. Mark: printed for a dense chain, derived otherwise.

    Args:
      reference: The M_i: None for zero, "identity", or a parameter tree such as the initial one.
      entrywise: Take the entrywise ℓ₁ norm for b_i, as the paper's figures do.

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, equation 1.2.
    """
    offset, gain = weights.minus(reference), gains(weights.net, safe_log(weights.norms))
    log_distances = offset.log_group_norms(1, 1) if entrywise else offset.log_norms_21
    log_parts = gain.before + gain.after + log_distances
    terms = {
        "spectral_norm": weights.norms,
        "log_distance": log_distances,
        "log_gain_before": gain.before,
        "log_gain_after": gain.after,
        "log_contribution": log_parts,
    }
    mark: Any = "printed" if is_dense_chain(weights.net) else "derived"
    return measure(log_value=log_sum(log_parts, power=2 / 3), terms=terms, source=SOURCE, mark=mark)
