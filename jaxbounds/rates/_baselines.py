"""Rates that the papers compare against, built on operator norms, ranks and counts."""

import math

import numpy as np

from jaxbounds.extend import (
    Margin,
    Measure,
    Positive,
    Reference,
    Sample,
    Weights,
    checked_number,
    gains,
    host_formula,
    is_dense_chain,
    log_add,
    log_sum,
    measure,
    operations,
    outline,
    require_gains,
    safe_log,
    weight_count,
    without_noise,
    xp,
)
from jaxbounds.rates._layers import filter_spectra, log_frobenius_norms, reach, require_input_gain, shares


@host_formula("rates.pac_bayes_spectral")
def pac_bayes_spectral(
    weights: Weights, sample: Sample, *, margin: Positive = None, reference: Reference = None, measured: bool = False
) -> Measure:
    """Gives Neyshabur, Bhojanapalli and Srebro's rate from spectral and Frobenius norms.

    B·L·√W·(Σ_i (P_i·Q_i·‖A_i − M_i‖_F)²)^{1/2}/(γ√n), where W is the largest input or output of a layer.

    A matrix applied at O positions has √O times its kernel's Frobenius norm. With measured gains, the largest norm of
    the layer's input stands for B·P_i and its largest gain for Q_i.
    Mark: restated for a dense chain, derived otherwise.

    References:
      Neyshabur, Bhojanapalli, Srebro, A PAC-Bayesian approach to spectrally-normalized margin bounds, 2018.
    """
    sizes, width = reach(weights, sample, margin, measured=measured), _width(weights)
    log_distances = log_frobenius_norms(weights.minus(reference))
    log_before = sizes.largest if measured else gains(weights.net, safe_log(weights.norms)).before
    log_parts = log_before + sizes.after + log_distances
    log_size = math.log(len(outline(weights.net)) * math.sqrt(width)) - sample.log_draws / 2
    by_layer = {"log_read": log_before, "log_gain_after": sizes.after} if measured else {"spectral_norm": weights.norms}
    return measure(
        log_value=(0 if measured else sample.log_max_input_norm)
        + log_size
        + log_sum(log_parts, power=2)
        - safe_log(sizes.margin),
        terms={
            "margin": sizes.margin,
            "width": float(width),
            **by_layer,
            "log_distance": log_distances,
            "log_contribution": log_parts,
            "share": shares(log_parts, 2),
        },
        source="Neyshabur, Bhojanapalli, Srebro 2018",
        mark="restated" if is_dense_chain(weights.net) and not measured else "derived",
        assumptions=sizes.assumptions,
        status=sizes.status,
    )


@host_formula("rates.parameter_count")
def parameter_count(weights: Weights, sample: Sample, *, margin: Positive = None) -> Measure:
    """Gives the classical rate, which only counts the weights.

    √(N·L/n), from the VC dimension of a net of N weights and L layers. It does not depend on `margin`.

    Biases are left out of N, and a tied matrix counts once. Mark: restated.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.ones((100, 2))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(f"{jb.rates.parameter_count(net, params, jb.observe(net, params, x, None)).value:.3f}")
      0.200

    References:
      Bartlett, Harvey, Liaw, Mehrabian, Nearly-tight VC-dimension and pseudodimension bounds for piecewise linear
      neural networks, 2019.
    """
    count = float(weight_count(weights.net))
    return measure(
        log_value=(_log_count(weights) + math.log(len(weights.net.layer_names)) - sample.log_draws) / 2,
        terms={"weight_count": count},
        source="Bartlett, Harvey, Liaw, Mehrabian 2019",
        mark="restated",
        assumptions=["the activations are piecewise linear"],
    )


@host_formula("rates.initialization_distance")
def initialization_distance(
    weights: Weights, sample: Sample, *, margin: Margin = None, reference: Reference = None
) -> Measure:
    """Gives Long and Sedghi's rate, from the number of weights and how far they have moved.

    √(N·(β + ν·L + max(0, ln(B·β/γ)))/n), for N weights.

    β is the sum of the operator norms of the A_i − M_i, and 1 + ν is the largest of the M_i's, or 1 if that is more.
    B includes the model's fixed scalings, such as x/255. Mark: restated.

    References:
      Long, Sedghi, Generalization bounds for deep convolutional neural networks, 2020.
    """
    require_gains(weights.net)
    distances = weights.minus(reference).norms
    beta = distances.sum()
    nu = xp.zeros_like(beta) if reference is None else xp.maximum(0, reference.norms.max() - 1)
    scale = math.prod(each.gain for each in operations(weights.net) if each.scaling and each.unavoidable)
    log_reach = (
        sample.log_max_input_norm + (math.log(scale) if scale else -math.inf) + safe_log(beta) - safe_log(margin)
    )
    log_total = log_add(safe_log(beta), safe_log(nu * len(distances) + xp.maximum(0, log_reach)))
    return measure(
        log_value=(log_total + _log_count(weights) - sample.log_draws) / 2,
        terms={"margin": margin, "total_distance": beta, "reference_excess": nu, "spectral_distance": distances},
        source="Long, Sedghi 2020",
        mark="restated",
    )


@host_formula("rates.low_rank_layers")
def low_rank_layers(
    weights: Weights,
    sample: Sample,
    *,
    margin: Positive = None,
    c: float = 1.0,
    rank_tolerance: float | None = None,
    measured: bool = False,
) -> Measure:
    """Gives Pinto, Rangamani and Poggio's rate for nets whose layers have low rank.

    c^L·Lip·B·L·r·√(W/n)/γ, where r is the largest rank of a layer and W the largest input or output of one.

    Mark: printed as a Gaussian complexity of dense chains; the 1/γ, and its use on other nets, are derived.

    Args:
      c: A constant that the paper leaves open.
      rank_tolerance: Singular values below this share of a layer's largest count as zero. Without it every layer
        has full rank.
      measured: For Lip, take the largest gain from the input that `observe(gains=True)` measured. Tokens have none.

    References:
      Pinto, Rangamani, Poggio, On generalization bounds for neural networks with low rank layers, 2025, Theorem 7.
    """
    c, depth, width = checked_number("c", c, "(0, inf)"), len(outline(weights.net)), _width(weights)
    sizes = reach(weights, sample, margin, measured=measured)
    margin, log_lipschitz = sizes.margin, require_input_gain(sizes.total)
    if rank_tolerance is None:
        ranks = xp.array([min(layer.units, layer.fan_in) for layer in outline(weights.net)], np.int32)
    else:
        ranks = xp.sum(without_noise(filter_spectra(weights), rank_tolerance) != 0, 1, np.int32)
    log_size = depth * math.log(c) + math.log(depth * math.sqrt(width)) - sample.log_draws / 2
    log_rank = safe_log(ranks.max()).astype(log_lipschitz.dtype)
    return measure(
        log_value=log_size + log_lipschitz + sample.log_max_input_norm + log_rank - safe_log(margin),
        terms={"margin": margin, "width": float(width), "log_lipschitz": log_lipschitz, "rank": ranks},
        source="Pinto, Rangamani, Poggio 2025, Theorem 7, divided by the margin",
        assumptions=sizes.assumptions,
        status=sizes.status,
    )


def _log_count(weights: Weights) -> float:
    return float(safe_log(weight_count(weights.net)))


def _width(weights: Weights) -> int:
    return max(max(layer.input_size, layer.units * layer.positions) for layer in outline(weights.net))
