"""Schatten quasi-norms and ranks of a network's layers, after Ledent, Alves and Lei (2025)."""

import jax

from jaxbounds.extend import (
    Measure,
    Weights,
    checked_number,
    filter_norms,
    host_formula,
    log_norm,
    measure,
    safe_log,
    without_noise,
    xp,
)

SOURCE = "Ledent, Alves, Lei 2025, arXiv 2510.21945"


@host_formula("measures.schatten_product")
def schatten_product(weights: Weights, *, p: float = 1.0, rank_tolerance: float | None = None) -> Measure:
    """Measures the size of the weights in a way that favours layers of low rank.

    Π_i (Σ_j σ_j(A_i)^p)^{1/p}, the product of the filter matrices' Schatten norms. Mark: restated.

    Args:
      p: A number in (0, ∞]. Below 1 it gives quasi-norms, which favour low rank.
      rank_tolerance: Singular values below this share of a layer's largest count as zero. Without it, a small p
        counts rounding noise.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.diag(jnp.array([9.0, 4.0]))}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.measures.schatten_product(net, params, p=0.5).value:.2f}")
      25.00

    References:
      Ledent, Alves, Lei, Generalization bounds for rank-sparse neural networks, 2025.
    """
    logs = _log_schatten_norms(weights, checked_number("p", p, "(0, inf]"), rank_tolerance)
    return measure(log_value=logs.sum(), terms={"log_schatten_norm": logs}, source=SOURCE, mark="restated")


@host_formula(mask_arrays=False)
def stable_ranks(weights: Weights) -> jax.Array:
    """Counts roughly how many of each layer's singular values are large.

    ‖A‖_F²/σ₁² of each layer's filter matrix, in the order of `net.layer_names`; 0 for a zero layer.

    It needs no SVD: σ₁ is the estimate of `linalg.spectral_norm`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.diag(jnp.array([2.0, 1.0]))}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.stable_ranks(net, params)[0]:.3f}")
      1.250
    """
    return _ratio(weights.log_group_norms(2, 2), filter_norms(weights), 2)


@host_formula(mask_arrays=False)
def soft_ranks(weights: Weights, *, p: float = 1.0, rank_tolerance: float | None = None) -> jax.Array:
    """Counts each layer's large singular values, smoothly.

    Σ_j (σ_j/s)^p of each layer, in the order of `net.layer_names`; it tends to the rank as p tends to 0.

    The σ_j are the filter matrix's singular values and s is the layer's operator norm, so a convolution's soft rank
    can be below 1. A zero layer gives 0. `p` is finite, and otherwise as in `measures.schatten_product`, as is
    `rank_tolerance`. Mark: restated.
    """
    p = checked_number("p", p, "(0, inf)")
    return _ratio(_log_schatten_norms(weights, p, rank_tolerance), weights.norms, p)


def _log_schatten_norms(weights: Weights, p: float, rank_tolerance: float | None) -> jax.Array:
    return log_norm(without_noise(weights.singular_values, rank_tolerance), 1, power=p)


def _ratio(log_norms: jax.Array, divisors: jax.Array, p: float) -> jax.Array:
    return xp.exp(p * (log_norms - safe_log(xp.where(divisors == 0, 1, divisors))))
