"""The spectral margin bound of Bartlett, Foster and Telgarsky (2017): for any graph, and as the paper has it.

Proof of `spectral_margin`, in the notation of docs/papers/bartlett-2017.md:

1. On given inputs, the difference between a layer's output and its reference's is a signed mix of one unit-norm atom
   for each parameter. By Cauchy–Schwarz its total mass is at most zᵢ. This needs each tap to read an input at most
   once; padding that breaks this is traced as an operation with its own gain.
2. By Maurey's lemma, averages of (zᵢ/εᵢ)² atoms come within εᵢ of any such mix. With rounding to a whole number, that
   is a cover of log-size 2(zᵢ/εᵢ)² ln(2N).
3. Cover the layers in order, each on the approximate activations before it. Project those onto the ball of radius cᵢ:
   this keeps step 1 valid, and moves them no further from the true ones.
4. The logits are then off by at most Σ Qᵢεᵢ, and the ramp losses by √2/γ times that. For a total of ε, the best split
   gives a log-size of K²/ε².
5. Dudley's integral from α gives Rad ≤ 4α/√n + (12K/n)·ln(√n/α). Take α = 3K/√n.
"""

import math

import jax
import numpy as np

from jaxbounds.extend import (
    Bound,
    Delta,
    Margin,
    Reference,
    Sample,
    Union,
    Weights,
    dense_chain,
    gains,
    host_formula,
    log_add,
    log_norm,
    log_radii,
    log_sum,
    outline,
    require,
    rounding_allowance,
    safe_log,
    xp,
)

SOURCE = "Bartlett, Foster, Telgarsky 2017, arXiv 1706.08498"


@host_formula("bounds.spectral_margin")
def spectral_margin(
    weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05, reference: Reference = None
) -> Bound:
    """Bounds the test error by the layers' spectral norms and the margins, after Bartlett 2017.

    test error ≤ R̂_γ + (24K/n)·(1 + max(0, ln(n/3K))) + 3·√((ln(1/δ) + U)/2n), with probability 1 − δ.

    Here K = (2/γ)·√ln(2·largest layer's parameter count)·(Σ_i (Q_i·z_i)^{2/3})^{3/2} and
    z_i = ‖A_i − M_i‖_{2,1}·c_i + √(n·O_i)·‖a_i − a⁰_i‖₁, where c_i bounds the norm of layer i's inputs over the
    sample and Q_i is the gain from it to the logits. Operator norms are upper bounds, never estimates. Every
    measured number is rounded to a power of 1.01 and paid for in U, so γ and the checkpoint may be chosen freely
    after training. Gradients pass straight through that rounding. Mark: derived, following the paper's proof.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.tile(jnp.eye(2), (50_000, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> sample = jb.observe(net, params, x, x.argmax(1))
      >>> print(f"{jb.bounds.spectral_margin(net, params, sample).value:.1f}")
      1.7

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Theorem 1.1.
    """
    union, offset, layers, n = Union(sample, delta), weights.minus(reference), outline(weights.net), sample.draws
    biased = np.array([layer.bias is not None for layer in layers])
    log_margin = union.round_down(safe_log(margin))
    log_norms = union.round_up(safe_log(weights.upper_norms))
    log_distances = union.round_up(offset.log_norms_21)
    log_biases = union.round_up(weights.log_bias_norms(2), where=biased)
    log_bias_distances = union.round_up(offset.log_bias_norms(1), where=biased)
    log_shifts = union.round_up(_log_shift_norms(weights, 2)) if weights.shifts else None

    _, log_gain_after, _, after_shifts = gains(weights.net, log_norms)
    log_radius = log_radii(weights.net, log_norms, log_biases, sample.log_input_norm, n, log_shifts)
    log_copies = np.log([float(n) * layer.positions for layer in layers]).astype(log_norms.dtype)
    log_parts = log_gain_after + log_add(log_distances + log_radius, log_copies / 2 + log_bias_distances)
    sizes, all_parts = [layer.units * (layer.fan_in + (layer.bias is not None)) for layer in layers], log_parts
    if weights.shifts:
        # A shift outside the layers is covered as the bias of a layer whose kernel is a fixed identity.
        log_copies = np.log([float(n) * positions for _, positions in weights.shifts]).astype(log_norms.dtype)
        all_parts = xp.append(log_parts, after_shifts + log_copies / 2 + union.round_up(_log_shift_norms(offset, 1)))
        sizes += [amount.size for amount, _ in weights.shifts]
    log_k = math.log(2 * math.sqrt(math.log(2 * max(sizes)))) - log_margin + log_sum(all_parts, power=2 / 3)

    # K is 0 when every input is; the limit of K·ln(n/K) is then 0.
    log_ratio = math.log(n / 3) - xp.where(log_k == -np.inf, 0, log_k)
    log_capacity = math.log(24 / n) + log_k + xp.log1p(xp.maximum(0, log_ratio))
    terms = {
        "log_spectral_norm": log_norms,
        "log_distance": log_distances,
        "log_input_radius": log_radius,
        "log_gain_after": log_gain_after,
        "log_contribution": log_parts,
    }
    source = f"{SOURCE}, after the proof of Theorem 1.1"
    return union.bound(log_capacity, xp.exp(log_margin), terms=terms, source=source)


def _log_shift_norms(weights: Weights, p: float) -> jax.Array:
    return xp.stack([log_norm(amount, power=p) for amount, _ in weights.shifts])


@host_formula("bounds.spectral_margin_original")
def spectral_margin_original(
    weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05, reference: Reference = None
) -> Bound:
    """Bounds the test error as Bartlett 2017 states it.

    The paper's own bound with its own constants, for a dense chain with no biases and σ(0) = 0.

    With probability 1 − δ, the test error is at most

        R̂_γ + 8/n + (144·ln n·ln(2W)/(γn))·Πρ·(1 + ‖X‖)·(Σ_i [(1/L + b_i)·Π_{j≠i}(1/L + s_j)]^{2/3})^{3/2}
        + √(9/2n)·√(ln(1/δ) + ln(2n/γ) + 2·ln(2 + ‖X‖) + 2·Σ ln(2 + L·b_i) + 2·Σ ln(2 + L·s_i))

    where s_i is an upper bound of ‖A_i‖₂, b_i = ‖A_i − M_i‖_{2,1}, the ρ are the activations' slopes and W ≥ 3 is the
    largest width. `spectral_margin` covers more nets and is usually far smaller. Mark: restated.

    Args:
      margin: γ. By default the margin below which lie the errors and one further percent of the sample. The lemma
        needs γ ≤ n, so a larger one is lowered to n.

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Lemma A.9.
    """
    chain, depth, union, n = dense_chain(weights.net), len(outline(weights.net)), Union(sample, delta), sample.draws
    chain.require_no_biases()
    chain.require_zero_at_zero()
    width, margin = max(chain.widths), xp.minimum(margin, n)
    require(width >= 3, "a width of at least 3", f"no layer has more than {width} inputs or outputs")

    # What precedes the first layer belongs to the data; every later fixed factor is part of an activation.
    fixed = gains(weights.net, xp.zeros_like(weights.upper_norms))
    log_inputs, log_slopes = sample.log_input_norm + fixed.before[0], fixed.after[0]
    measured = xp.stack([safe_log(weights.upper_norms), weights.minus(reference).log_norms_21])
    log_norms, log_distances = padded = log_add(measured, -math.log(depth))
    log_parts = log_distances + log_norms.sum() - log_norms
    log_capacity = log_slopes + log_add(0.0, log_inputs) + log_sum(log_parts, power=2 / 3) - safe_log(margin)
    log_capacity += float(safe_log(144 * math.log(n) * math.log(2 * width) / n))
    log_capacity += rounding_allowance(padded, 8 * padded.size)

    log_counts = log_add(math.log(2), xp.append(measured + math.log(depth), log_inputs))
    union.add(math.log(2 * n) - safe_log(margin) + 2 * log_counts.sum())
    terms = {"log_capacity_term": log_capacity, "log_spectral_norm": measured[0], "log_distance": measured[1]}
    terms["log_contribution"] = log_parts
    source = f"{SOURCE}, Lemma A.9"
    return union.bound(log_add(math.log(8 / n), log_capacity), margin, terms=terms, source=source, mark="restated")
