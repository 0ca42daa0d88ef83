"""Group-norm and path-norm bounds after Neyshabur, Tomioka and Srebro (2015), for biases and many classes."""

import math
from typing import Any

import jax

from jaxbounds.extend import (
    Bound,
    Delta,
    DenseChain,
    Margin,
    Sample,
    Union,
    Weights,
    checked_number,
    dense_chain,
    host_formula,
    log_add,
    log_norm,
    log_sum,
    of_matrix,
    rounding_allowance,
    safe_log,
    xp,
)

SOURCE = "Neyshabur, Tomioka, Srebro 2015, arXiv 1503.00036"

# The logarithm of one weight is below this in magnitude, and each layer of a path adds one.
_LOG_RANGE = 100


def _log_capacity(
    chain: DenseChain, sample: Sample, union: Union, log_factors: jax.Array, p: float, q: float
) -> tuple[jax.Array, dict[str, Any]]:
    """ln of 4k·g·Ω·R_lin, where g is the product of the factors, each rounded up and paid for; and its terms."""
    log_g, classes = union.round_up(log_factors).sum(), chain.widths[-1]
    log_width, log_linear = chain.log_width_factor(p, q), chain.log_linear_complexity(sample, p)
    terms = {"log_norm_over_margin": log_g, "log_width_factor": log_width, "log_linear_complexity": log_linear}
    return math.log(2 if classes == 1 else 4 * classes) + log_g + log_width + log_linear, terms


@host_formula("bounds.group_norm")
def group_norm(
    weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05, p: float = 2, q: float = 2
) -> Bound:
    """Bounds the test error by the layers' group norms, after Neyshabur 2015.

    test error ≤ R̂_γ + 4k·g·Ω·R_lin + 3·√((ln(1/δ) + U)/2n), with probability 1 − δ, for a dense ReLU chain.

    Here g is ‖A_L‖_{p,∞}·Π_{i<L} ‖A_i‖_{p,q}/γ, rounded up and paid for in U; Ω and R_lin are those of
    `rates.group_norm`; one logit has 2 for 4k. Biases become the weights of a constant unit. At (p, q) = (1, ∞) it
    also holds for odd activations such as tanh, without biases. Mark: derived, from the paper's Rademacher bound.

    Args:
      delta: The probability with which the bound may fail. To pick the best of several (p, q), split it among them.
      p: The norm taken of each unit's incoming weights, from 1 to `math.inf`.
      q: The norm taken of those over a layer's units, from 1 to `math.inf`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.tile(jnp.eye(2), (5_000, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> sample = jb.observe(net, params, x, x.argmax(1))
      >>> print(f"{jb.bounds.group_norm(net, params, sample).value:.2f}")
      0.13

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorems 1 and 12.
    """
    p, q = checked_number("p", p, "[1, inf]"), checked_number("q", q, "[1, inf]")
    chain, union = dense_chain(weights.net, widened=True), Union(sample, delta)
    log_last = of_matrix(log_norm, chain, weights, -1, axis=1, power=p).max()
    log_norms = xp.append(chain.log_group_norms(weights, p, q)[:-1], log_last)
    log_factors = xp.append(log_norms[:-1], log_last - safe_log(margin))
    if chain.is_relu:
        # Homogeneous activations let scale move between layers, so that only the product has to be paid for.
        log_factors = log_factors.sum() + rounding_allowance(log_norms, 8 * log_norms.size)
    log_capacity, terms = _log_capacity(chain, sample, union, log_factors, p, q)
    if not chain.is_relu:
        chain.require_no_biases(" when the activations are odd")
    return union.bound(
        log_capacity,
        margin,
        terms={**terms, "log_group_norm": log_norms},
        source=f"{SOURCE}, after Theorem {1 if chain.is_relu else 12}",
        assumptions=["p and q were chosen beforehand"],
    )


@host_formula("bounds.path_norm")
def path_norm(weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05) -> Bound:
    """Bounds the test error by the path norm, after Neyshabur 2015.

    `bounds.group_norm` at (p, q) = (1, ∞) for the best rescaling of the units, for a dense ReLU chain.

    Its g is the largest ℓ₁ path norm of a single output, divided by γ, and its Ω is 2^{L−1}. Mark: derived.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Corollary 7.
    """
    chain, union = dense_chain(weights.net, widened=True), Union(sample, delta)
    chain.require_relu()
    by_output, by_layer = weights.log_path_norms(1, input_weight=1 / chain.input_scale)
    log_g = by_output.max() - safe_log(margin) + rounding_allowance(by_layer, _LOG_RANGE * by_layer.size)
    log_capacity, terms = _log_capacity(chain, sample, union, log_g, 1, math.inf)
    terms["log_path_norm"] = by_output.max()
    return union.bound(log_capacity, margin, terms=terms, source=f"{SOURCE}, after Corollary 7")


def _log_unit_norms(chain: DenseChain, weights: Weights) -> jax.Array:
    """ln ‖u_j‖₂ and, below it, ln ‖v_j‖₂."""
    return xp.stack([of_matrix(log_norm, chain, weights, index, axis=1 - index) for index in (0, 1)])


def log_convex_norm(chain: DenseChain, weights: Weights) -> jax.Array:
    """ln Σ_j ‖u_j‖₂·‖v_j‖₂ over the hidden units. The output's bias belongs to a constant unit."""
    return log_sum(_log_unit_norms(chain, weights).sum(0))


def log_convex_price(chain: DenseChain, sample: Sample, refined: bool = False) -> jax.Array:
    """ln of what each unit of A/γ adds to `convex_net`."""
    (frobenius, spectral), classes = chain.log_data_norms(sample), chain.widths[-1]
    factor, weight = 2 * math.sqrt(math.pi), math.sqrt(classes)
    if classes == 1:
        factor, weight = 2, math.sqrt(2) * max(chain.kink, 0.5)
    elif refined:  # the mean length of a Gaussian vector of k − 1 entries
        weight = math.sqrt(2) * math.exp(math.lgamma(classes / 2) - math.lgamma((classes - 1) / 2))
    return math.log(factor) + log_add(frobenius, spectral + math.log(weight)) - sample.log_draws


@host_formula("bounds.convex_net")
def convex_net(
    weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05, refined: bool = False
) -> Bound:
    """Bounds the test error of a ReLU net with one hidden layer, whatever its width. It can be well below 1.

    With A = Σ_j ‖u_j‖₂·‖v_j‖₂ over the hidden units, and g = A/γ rounded up and paid for, the gap is
    2g·(‖X‖ + ‖X‖₂/√2)/n for one logit, and 2√π·g·(‖X‖ + √k·‖X‖₂)/n for k, plus the confidence term. ‖X‖ and ‖X‖₂ are
    the Frobenius and spectral norms of the inputs. `training.convex_net_penalty` trains for it. Mark: derived.

    Args:
      margin: γ, which you may choose freely. By default the margin below which lie the errors and one further percent
        of the sample; a larger one is usually far better.
      refined: Use a number just below √(k − 1) for √k, and a confidence term that shrinks with the gap. That is better
        for gaps below about ½. Decide before you see the data, or halve δ.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> params, x = [jnp.eye(2), jnp.array([[-1.0], [1.0]])], jnp.tile(jnp.eye(2), (5_000, 1))
      >>> net = jb.trace(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], params, x)
      >>> print(f"{jb.bounds.convex_net(net, params, jb.observe(net, params, x, x.argmax(1))).value:.2f}")
      0.13

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorem 10.
    """
    chain, union = dense_chain(weights.net, widened=True), Union(sample, delta)
    chain.require_two_layers()
    chain.require_relu()
    log_size, log_price = log_convex_norm(chain, weights), log_convex_price(chain, sample, refined)
    # A unit's two norms may be far larger than their product.
    parts = abs(xp.nan_to_num(_log_unit_norms(chain, weights), neginf=0)).max(1)
    log_g = union.round_up(log_size - safe_log(margin) + rounding_allowance(xp.append(parts, safe_log(margin)), 16))
    terms = {"log_convex_norm": log_size, "log_norm_over_margin": log_g, "log_price": log_price}
    return union.bound(log_g + log_price, margin, refined=refined, terms=terms, source=f"{SOURCE}, after Theorem 10")
