"""The rate, the covering number and the normalized margins of Bartlett, Foster and Telgarsky (2017)."""

import math

import jax
import numpy as np

from jaxbounds import measures
from jaxbounds.extend import (
    Measure,
    Positive,
    Reference,
    Sample,
    Weights,
    dense_chain,
    gains,
    host_formula,
    is_dense_chain,
    labelled_margins,
    log_sum,
    measure,
    outline,
    safe_log,
    stop_gradient,
    xp,
)
from jaxbounds.rates._layers import reach, shares

SOURCE = "Bartlett, Foster, Telgarsky 2017, arXiv 1706.08498"


@host_formula("rates.spectral_margin")
def spectral_margin(
    weights: Weights,
    sample: Sample,
    *,
    margin: Positive = None,
    reference: Reference = None,
    entrywise: bool = False,
    unrolled: bool = False,
    measured: bool = False,
) -> Measure:
    """Gives Bartlett 2017's rate, from the spectral complexity and the margin.

    ‖X‖·R/(γ·n), where R is `measures.spectral_complexity`.

    With measured gains it is (Σ_i (rms a_i·max J_i·b_i)^{2/3})^{3/2}/(γ√n), where a_i is the norm of layer i's input
    and J_i the gain from its output to the margin. Mark: printed for a dense chain, derived otherwise.

    Args:
      entrywise: Take the entrywise ℓ₁ norm of A_i − M_i, as the paper's figures do.
      unrolled: Count a convolution as the matrix that it unrolls to, with each filter once for every position.
      measured: Use the gains that `observe(gains=True)` measured on the sample in place of worst-case ones. Then it
        applies to any differentiable model, attention included.

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Theorem 1.1.
    """
    sizes, offset = reach(weights, sample, margin, measured=measured), weights.minus(reference)
    log_distances = offset.log_group_norms(1 if entrywise else 2, 1) if entrywise or unrolled else offset.log_norms_21
    if unrolled:
        copies = np.log([layer.positions if layer.kind == "conv" else 1 for layer in outline(weights.net)])
        log_distances = log_distances + copies.astype(log_distances.dtype)
    if measured:
        log_parts = sizes.typical + sizes.after + log_distances
        log_total, terms = log_sum(log_parts, power=2 / 3), {"log_read": sizes.typical}
    else:
        log_before = gains(weights.net, safe_log(weights.norms)).before
        log_parts = log_before + sizes.after + log_distances
        log_r = log_sum(log_parts, power=2 / 3)
        log_total = sample.log_input_norm + log_r - sample.log_draws / 2
        terms = {
            "log_input_norm": sample.log_input_norm,
            "log_spectral_complexity": log_r,
            "spectral_norm": weights.norms,
        }
        terms |= {"log_distance": log_distances, "log_gain_before": log_before}
    terms |= {"log_distance": log_distances, "log_gain_after": sizes.after, "log_contribution": log_parts}
    terms["share"] = shares(log_parts, 2 / 3)
    return measure(
        log_value=log_total - safe_log(sizes.margin) - sample.log_draws / 2,
        terms={"margin": sizes.margin, **terms},
        source=f"{SOURCE}, Theorem 1.1",
        mark="printed" if is_dense_chain(weights.net) and not measured else "derived",
        assumptions=sizes.assumptions,
        status=sizes.status,
    )


@host_formula()
def normalized_margins(
    weights: Weights, sample: Sample, *, reference: Reference = None, entrywise: bool = False
) -> jax.Array:
    """Each margin divided by R·‖X‖/n, which makes margins comparable between networks and data sets.

    R is `measures.spectral_complexity`, with the same `reference` and `entrywise`. Mark: printed for a dense chain,
    derived otherwise. A convolution counts with the norm of its kernel, where the paper takes that of the matrix which
    it unrolls to, so these margins are larger than the paper's.

    Returns:
      One number an example; all are NaN if the weights or the sample are flagged. Where R is 0, as at the
      reference, a margin other than 0 becomes infinite.
    """
    margins = labelled_margins(sample)
    complexity = measures.spectral_complexity(weights.net, weights, reference=reference, entrywise=entrywise)
    log_divisor = complexity.log_value + sample.log_input_norm - sample.log_draws
    degenerate = log_divisor == -np.inf
    # In two halves, since the divisor may be past the float range when the quotient is not.
    root = xp.exp(-xp.where(degenerate, 0, log_divisor) / 2)
    limit = xp.where(margins == 0, 0, xp.copysign(np.inf, stop_gradient(margins)))
    return xp.where(degenerate, limit, margins * root * root)


@host_formula()
def spectral_log_covering_number(
    weights: Weights, sample: Sample, *, radius: Positive = 1.0, reference: Reference = None
) -> Measure:
    """Counts how many different functions the nets with these norms can compute on a sample.

    ln 𝒩 = ‖X‖²·R²·ln(2W²)/ε², the log-size of an ε-cover of the outputs of all nets with these norms or less.

    R is `measures.spectral_complexity` and W the largest width. The net must be a dense chain with no biases and
    σ(0) = 0. The paper's proof drops a ceiling, for which a factor of 2 makes up. Mark: printed.

    Args:
      sample: The result of `observe`; it needs no labels.
      radius: ε, in the Frobenius norm of the [n, k] matrix of outputs.

    Returns:
      A `Measure` whose `value` is ln 𝒩.

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Theorem 3.3.
    """
    chain = dense_chain(weights.net)
    chain.require_no_biases()
    chain.require_zero_at_zero()
    complexity = measures.spectral_complexity(weights.net, weights, reference=reference)
    log_r, log_atoms = complexity.log_value, math.log(2 * max(chain.widths) ** 2)
    return measure(
        log_value=2 * (sample.log_input_norm + log_r - safe_log(radius)) + math.log(log_atoms),
        terms={"log_spectral_complexity": log_r, **complexity.terms},
        source=f"{SOURCE}, Theorem 3.3",
        mark="printed",
    )
