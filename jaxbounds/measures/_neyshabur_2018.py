"""The per-unit figures of Neyshabur, Li, Bhojanapalli, LeCun and Srebro (2018)."""

import jax

from jaxbounds.extend import (
    Reference,
    Weights,
    dense_chain,
    host_formula,
    log_norm,
    of_matrix,
    xp,
)


@host_formula()
def unit_capacities(weights: Weights, *, reference: Reference = None) -> jax.Array:
    """Tells how much each hidden unit of a two-layer net has learned.

    β_j = ‖u_j − u⁰_j‖₂, how far each hidden unit of f = V·σ(Ux) has moved. Biases are left out.

    Mark: restated.

    Args:
      net: The result of `trace`, for two dense layers.
      reference: U⁰: None for zero, "identity", or a parameter tree such as the initial one.

    Returns:
      One number a hidden unit; all are NaN if the weights or the reference are not finite.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> params = [jnp.array([[3.0, 1.0], [4.0, 0.0]]), jnp.ones((2, 1))]
      >>> net = jb.trace(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], params, jnp.ones((1, 2)))
      >>> [f"{capacity:.2f}" for capacity in jb.unit_capacities(net, params)]
      ['5.00', '1.00']

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018.
    """
    chain = dense_chain(weights.net)
    chain.require_two_layers()
    return xp.exp(of_matrix(log_norm, chain, weights.minus(reference), 0, axis=1))


@host_formula()
def unit_impacts(weights: Weights) -> jax.Array:
    """Tells how strongly each hidden unit of a two-layer net acts on the logits.

    α_j = ‖v_j‖₂, the norm of each hidden unit's outgoing weights in f = V·σ(Ux), with any fixed factor on them.

    Mark: restated.

    Args:
      net: The result of `trace`, for two dense layers.

    Returns:
      One number a hidden unit; all are NaN if the weights are not finite.

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018.
    """
    chain = dense_chain(weights.net)
    chain.require_two_layers()
    return xp.exp(of_matrix(log_norm, chain, weights, 1, axis=0))
