"""A unit-wise bound for two layers, after Neyshabur, Li, Bhojanapalli, LeCun and Srebro (2018).

Proof, in the notation of docs/papers/neyshabur-2018.md:

1. Fix a limit αⱼ and βⱼ for every unit. The ramp loss is √2/γ-Lipschitz in the logits, so Maurer's vector contraction
   gives Rad ≤ (2/γn)·Σⱼ αⱼ·E sup ‖Σᵢ ξᵢ·relu(⟨uⱼ, xᵢ⟩)‖₂, where each ξᵢ holds k random signs.
2. Split the activation into its value at u⁰ⱼ and the change. The first part gives at most √k·‖H⁰_{:,j}‖₂. For the
   second, bound the mean square of each of the k coordinates: by contraction, each of its two signs contributes at most
   βⱼ²‖X‖². So Rad ≤ (2√k/γn)·Σⱼ αⱼ·(√2·βⱼ‖X‖ + ‖H⁰_{:,j}‖₂).
3. Raise each βⱼ^p to the next multiple of b^p/J. The multiples are positive integers with a sum of at most J + h, so
   binom(J + h − 1, h − 1) vectors of limits cover the whole ℓ_p ball. Each has an ℓ_p norm of at most (1 + μ)^{1/p}·b,
   and so an ℓ₂ norm of at most κb. The same holds for α/γ.
4. Take a union over the pairs of vectors, and apply Cauchy–Schwarz to the sum of step 2.

With `wide`, J = 2 and the binomial is h(h + 1)/2.
"""

import math
from fractions import Fraction

import numpy as np

from jaxbounds.extend import (
    Bound,
    Delta,
    Margin,
    Reference,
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
    outline,
    require,
    safe_log,
)

SOURCE = "Neyshabur, Li, Bhojanapalli, LeCun, Srebro 2018, arXiv 1805.12076"

_MU = 3 * math.sqrt(2) / 4 - 1


def _log_boxes(units: int, mu: float) -> float:
    """ln binom(J + h − 1, h − 1) with J = ⌈h/μ⌉: so many boxes cover an ℓ_p ball in h dimensions."""
    steps = float(math.ceil(units / Fraction(mu)))
    return float(np.log1p(steps / np.arange(1, units)).sum())


@host_formula("bounds.unit_wise")
def unit_wise(
    weights: Weights,
    sample: Sample,
    *,
    margin: Margin = None,
    delta: Delta = 0.05,
    reference: Reference = None,
    p: float = 2,
    mu: float = _MU,
    wide: bool = False,
) -> Bound:
    """Bounds the test error of a two-layer net by how far its units have moved, after Neyshabur 2018.

    test error ≤ R̂_γ + (4√k/n)·κa·(√2·κb·‖X‖ + ‖H⁰‖_F) + 3·√((ln(1/δ) + U)/2n), with probability 1 − δ.

    It is for f = V·relu(Ux) with h hidden units. Here a = ‖unit impacts‖_p/γ and b = ‖unit capacities‖_p, both
    rounded up, κ = h^{1/2 − 1/p}·(1 + μ)^{1/p}, and H⁰ holds the hidden activations at the reference. U pays for the
    rounding and includes 2·ln binom(⌈h/μ⌉ + h − 1, h − 1). Biases become the weights of a constant unit.
    Mark: derived, following the paper's proof.

    Args:
      sample: The result of `observe` on the training data, with the same `reference`.
      delta: The probability with which the bound may fail. To pick the best of several p and μ, split it among them.
      p: The norm taken over the units, at least 2.
      mu: μ > 0. A larger one makes U smaller and κ larger.
      wide: Take p = ln h and μ = h − 1, so that U grows as ln h rather than as h. It needs h ≥ 8.

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018,
      Theorems 2 and 5.
    """
    p, mu = checked_number("p", p, "[2, inf]"), checked_number("mu", mu, "(1e-100, inf)")
    if wide and (p, mu) != (2, _MU):
        raise ValueError("wide=True chooses p and mu itself; pass either it or them")
    chain, union = dense_chain(weights.net, widened=True), Union(sample, delta)
    chain.require_two_layers()
    chain.require_relu()
    (_, units, classes), n, first = chain.widths, sample.draws, outline(weights.net)[0]
    if wide:
        require(units >= 8, "at least 8 hidden units for wide=True", f"layer '{first.name}' has {first.units}")
        p, mu = math.log(units), units - 1.0

    log_hidden, status = chain.log_reference_activations(sample, reference)
    log_inputs = sample.log_input_norm + math.log(chain.input_scale)
    if chain.widened:
        log_inputs, log_hidden = (log_add(log, math.log(n) / 2, power=2) for log in (log_inputs, log_hidden))
    log_impacts = of_matrix(log_norm, chain, weights, 1, axis=0)
    log_capacities = of_matrix(log_norm, chain, weights.minus(reference), 0, carry=0, axis=1)
    log_a = union.round_up(log_sum(log_impacts, power=p) - safe_log(margin))
    log_b = union.round_up(log_sum(log_capacities, power=p))
    union.add(2 * _log_boxes(units, mu))

    log_kappa = (1 / 2 - 1 / p) * math.log(units) + math.log1p(mu) / p
    log_activations = log_add(math.log(2) / 2 + log_kappa + log_b + log_inputs, log_hidden)
    terms = {"p": p, "mu": mu, "log_impact_over_margin": log_a, "log_capacity": log_b, "log_input_norm": log_inputs}
    return union.bound(
        math.log(4 * math.sqrt(classes) / n) + log_kappa + log_a + log_activations,
        margin,
        terms={**terms, "log_reference_activations": log_hidden},  # type: ignore[dict-item]
        source=f"{SOURCE}, after Theorems 2 and 5",
        assumptions=["p and μ were chosen beforehand"],
        status=status,
    )
