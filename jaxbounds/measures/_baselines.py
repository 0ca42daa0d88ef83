"""Measures that the papers compare against."""

import numpy as np

from jaxbounds.extend import Measure, Reference, Weights, host_formula, log_sum, measure, outline, xp


@host_formula("measures.distance")
def distance(weights: Weights, *, reference: Reference = None) -> Measure:
    """Measures how far training has moved the weights.

    (Σ_i ‖A_i − M_i‖_F²)^{1/2}, the Euclidean distance of the effective kernels from a reference. Mark: restated.

    Biases and frozen layers are left out, and a tied matrix counts once for each use.

    Args:
      reference: The M_i: None for zero, "identity", or a parameter tree such as the initial one.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.diag(jnp.array([4.0, 5.0]))}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.measures.distance(net, params, reference='identity').value:.3f}")
      5.000
    """
    frozen = np.array([layer.frozen for layer in outline(weights.net)])
    logs = xp.where(frozen, -np.inf, weights.minus(reference).log_group_norms(2, 2))
    source = "Neyshabur, Li, Bhojanapalli, LeCun, Srebro 2018, arXiv 1805.12076"
    return measure(log_value=log_sum(logs, power=2), terms={"log_distance": logs}, source=source, mark="restated")
