"""The unit-wise rate of Neyshabur, Li, Bhojanapalli, LeCun and Srebro (2018)."""

import math
from typing import Any

from jaxbounds.extend import (
    Margin,
    Measure,
    Reference,
    Sample,
    Weights,
    dense_chain,
    host_formula,
    log_add,
    log_norm,
    matrix_norm,
    measure,
    of_matrix,
    safe_log,
)

SOURCE = "Neyshabur, Li, Bhojanapalli, LeCun, Srebro 2018, arXiv 1805.12076"


@host_formula("rates.unit_wise")
def unit_wise(
    weights: Weights, sample: Sample, *, margin: Margin = None, reference: Reference = None, spectral: bool = False
) -> Measure:
    """Gives Neyshabur 2018's rate for two layers, which can fall as the net gets wider.

    √k·‖V‖_F·(‖U − U⁰‖_F·‖X‖ + ‖H⁰‖_F)/(γ·n) + √(h/n), for f = V·relu(Ux) with h hidden units.

    H⁰ holds the hidden activations at the reference. Biases count only there. Mark: restated.

    Args:
      sample: The result of `observe` on the training data, with the same `reference`.
      reference: U⁰: None for zero, "identity", or a parameter tree such as the initial one.
      spectral: Take ‖U⁰‖₂·‖X‖ for ‖H⁰‖_F, as the paper's Table 1 does. The sample then needs no reference.

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018,
      Theorem 2.
    """
    chain = dense_chain(weights.net)
    chain.require_two_layers()
    chain.require_relu()
    (_, units, classes), log_n = chain.widths, sample.log_draws
    log_inputs = sample.log_input_norm + math.log(chain.input_scale)
    status: Any
    if spectral and reference is not None:
        log_hidden, status = safe_log(of_matrix(matrix_norm, chain, reference, 0)) + log_inputs, 0
    else:
        log_hidden, status = chain.log_reference_activations(sample, reference)
    log_capacity = of_matrix(log_norm, chain, weights.minus(reference), 0)
    log_impact = of_matrix(log_norm, chain, weights, 1)
    log_norm_term = log_impact + log_add(log_capacity + log_inputs, log_hidden) - safe_log(margin)
    log_norm_term += math.log(classes) / 2 - log_n
    log_width_term = (math.log(units) - log_n) / 2
    terms = {
        "margin": margin,
        "log_norm_term": log_norm_term,
        "log_width_term": log_width_term,
        "log_capacity": log_capacity,
        "log_impact": log_impact,
        "log_input_norm": log_inputs,
        "log_reference_activations": log_hidden,
    }
    source = f"{SOURCE}, {'Table 1' if spectral else 'Theorem 2'}"
    log_value = log_add(log_norm_term, log_width_term)
    return measure(log_value=log_value, terms=terms, source=source, mark="restated", status=status)
