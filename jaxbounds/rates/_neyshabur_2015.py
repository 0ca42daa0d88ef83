"""The group-norm and path-norm rates of Neyshabur, Tomioka and Srebro (2015)."""

import math

from jaxbounds.extend import (
    Margin,
    Measure,
    Sample,
    UnsupportedError,
    Weights,
    checked_number,
    dense_chain,
    host_formula,
    log_sum,
    measure,
    operations,
    require,
    require_gains,
    safe_log,
)

SOURCE = "Neyshabur, Tomioka, Srebro 2015, arXiv 1503.00036"


@host_formula("rates.group_norm")
def group_norm(weights: Weights, sample: Sample, *, margin: Margin = None, p: float = 2, q: float = 2) -> Measure:
    """Gives Neyshabur 2015's rate from the layers' group norms.

    Γ_{p,q}·Ω·R_lin/γ, for a dense ReLU chain; at (p, q) = (1, ∞) also for odd activations such as tanh.

    Ω = Π_hidden 2·width^{max(0, 1 − 1/p − 1/q)}, or 1 for odd activations, and R_lin bounds the Rademacher
    complexity of linear functions with ‖w‖_p ≤ 1. Fixed scalar factors count; biases do not.
    Mark: printed; R_lin is derived.

    Args:
      p: The norm taken of each unit's incoming weights, from 1 to `math.inf`.
      q: The norm taken of those over a layer's units, from 1 to `math.inf`.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorems 1 and 12.
    """
    p, q, chain = checked_number("p", p, "[1, inf]"), checked_number("q", q, "[1, inf]"), dense_chain(weights.net)
    log_width, log_linear = chain.log_width_factor(p, q), chain.log_linear_complexity(sample, p)
    log_norms = chain.log_group_norms(weights, p, q)
    terms = {"margin": margin, "log_width_factor": log_width, "log_linear_complexity": log_linear}
    return measure(
        log_value=log_norms.sum() + log_width + log_linear - safe_log(margin),
        terms={**terms, "log_group_norm": log_norms},
        source=f"{SOURCE}, Theorem {1 if chain.is_relu else 12}",
        mark="printed",
    )


@host_formula("rates.path_norm")
def path_norm(weights: Weights, sample: Sample, *, margin: Margin = None) -> Measure:
    """Gives Neyshabur 2015's rate from the path norm.

    2^{L−1}·φ₁·B∞/(γ·√n), for any graph of ReLUs and linear steps. B∞ is the largest magnitude of an input's entry.

    L − 1 counts the ReLUs on the longest path, or in a dense chain the hidden layers. Mark: printed.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Corollary 7.
    """
    require_gains(weights.net)
    between = operations(weights.net)
    for each in between:
        is_relu = each.elementwise and each.homogeneous and each.gain == 1
        require(
            each.linear or is_relu,
            "only linear steps and activations such as ReLU",
            f"there is {each.label} {each.place}",
        )
    try:
        chain = dense_chain(weights.net)
        chain.require_relu()
        scale, depth = chain.input_scale, len(chain.widths) - 2
    except UnsupportedError:
        scale, depth = 1.0, max((each.depth for each in between), default=0)
    log_paths = log_sum(weights.log_path_norms(1, input_weight=1 / scale)[0])
    log_entry, log_width = sample.log_max_input_entry + math.log(scale), depth * math.log(2)
    terms = {"margin": margin, "log_width_factor": log_width, "log_path_norm": log_paths}
    return measure(
        log_value=log_width + log_paths + log_entry - safe_log(margin) - sample.log_draws / 2,
        terms={**terms, "log_max_input_entry": log_entry},
        source=f"{SOURCE}, Corollary 7",
        mark="printed",
    )
