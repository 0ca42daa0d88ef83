"""Group-norm and path-norm bounds after Neyshabur, Tomioka and Srebro (2015), for biases and many classes.

The notation is that of docs/papers/neyshabur-2015.md. Proof of `group_norm`:

1. A net with biases is a net without them on the input (x, 1), with hidden matrices [[A, a], [0, 1]] and the last one
   [A, a]. Widths and d then count the constant unit.
2. Each output of f/γ has Γ ≤ g. By the paper's Theorem 1, such functions have a Rademacher complexity of at most
   g·Ω·R_lin: a layer does best to repeat one unit, which gives the power of the width, and removing its ReLU costs 2.
3. What remains is linear, with complexity E‖Σ ±x‖_{p*}/n. The three cases of R_lin bound this by Massart's lemma, by
   the smoothness of ℓ_{p*}, and by Jensen's inequality on each coordinate.
4. The margin is one output less a maximum of others, which costs a factor of at most 2k; with one logit it costs
   nothing. The gap is twice the result. Only g is measured, and γ lies inside it.

The path norm. Rebalancing the units leaves the function alone and brings Γ_{1,∞} down to the largest φ₁ of a single
output. So the case (1, ∞) holds with g = ⌈that φ₁/γ⌉.

Odd activations, such as tanh, at (1, ∞). A unit is then a multiple of a convex mix of a symmetric class, so a layer
costs only its norm and its activation's slope (Theorem 12), and Ω is the product of the slopes. Scale cannot move
between layers, so each layer's norm is rounded and paid for. There must be no biases.

Norms of the inputs. A `Sample` keeps Σ‖x‖_q² at q = 2, 3, 4, 5, 6, 11 and ∞. For other 1 < p < 2, its logarithm is
interpolated linearly in 1/q. By Hölder's inequality that logarithm is convex, so the result can only be too high. With
both biases and a factor c on the input, ‖(cx, 1)‖_q is replaced by the smaller of max(c, 1)·‖(x, 1)‖_q and
(c²‖x‖_q² + 1)^{1/2}, in total over the sample. For p = 1 and p ≥ 2 nothing is approximated.

Proof of `convex_net`, with A = Σⱼ ‖uⱼ‖₂‖vⱼ‖₂, which includes the norm of the output's bias. The nets with A ≤ g·γ are
g·γ times the convex hull of single units with ‖u‖₂ = ‖v‖₂ = 1, so one unit decides.

1. One logit. Write relu(t) = (t + |t|)/2. The linear half has a Rademacher average of at most ‖X‖. For the other let
   Z(ε) = sup_u Σ εᵢ|⟨u, xᵢ⟩|. Its mean is at most ‖X‖ by contraction, and its variance at most 2‖X‖₂² by the
   Efron–Stein inequality. The sign of v is free, and the larger of Z(ε) and Z(−ε) has a mean of at most ‖X‖ + √2‖X‖₂.
   If |t| has a weight β > ½ in the activation, as in the absolute value, √2·β takes the place of 1/√2.
2. k logits. Pass to Gaussian averages, at a factor √(π/2), and remove the ramp of the margin, which is √2/γ-Lipschitz.
   With a = relu(Xu), ‖v⊗a − v′⊗a′‖² = ‖a − a′‖² + ⟨a, a′⟩·‖v − v′‖² ≤ ‖X(u − u′)‖² + ‖X‖₂²·‖v − v′‖². The
   Sudakov–Fernique inequality then bounds the average by ‖X‖ + √k·‖X‖₂.

With `refined=True` two steps are sharper, which matters when the bound is below 1.

1. Adding one number to all logits changes no margin. So v may be taken orthogonal to (1, …, 1), and √k gives way to the
   mean length of a Gaussian vector of k − 1 entries, √2·Γ(k/2)/Γ((k − 1)/2). That is 2.918 for ten classes.
2. Let c be the gap without conf, and s² = (ln(2/δ) + U)/2n, where U is the cost of the union. The gap is then
   (s + √(c + s²))² + s. By McDiarmid's inequality, the gap exceeds c̄ + s with a probability of at most e^(−2ns²),
   where c̄ is twice the expected Rademacher average of the loss. For a loss between 0 and 1, 2n times the sample's own
   average is a self-bounding function of the sample (Boucheron, Lugosi and Massart 2003, Concentration inequalities
   using the entropy method). So c̄ ≤ c + 2s·√c̄ fails with at most the same probability. Solve that for c̄.

For ‖X‖₂, `observe` keeps the inputs' Gram matrix, which costs n·d² operations. It does so only for two dense layers on
d ≤ 2,048 inputs; beyond that ‖X‖ stands in for ‖X‖₂. The Gram matrix's norm is raised by n·2⁻²³·‖X‖², which covers its
rounding in any order of summation.
"""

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
