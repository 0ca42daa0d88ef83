"""The rates of Golowich, Rakhlin and Shamir (2018), for chains of layers."""

import math

import numpy as np

from jaxbounds.extend import (
    Margin,
    Measure,
    Sample,
    Weights,
    host_formula,
    measure,
    operations,
    require,
    require_chain,
    require_gains,
    safe_log,
    xp,
)
from jaxbounds.rates._layers import log_frobenius_norms

SOURCE = "Golowich, Rakhlin, Shamir 2018"


@host_formula("rates.frobenius_product")
def frobenius_product(weights: Weights, sample: Sample, *, margin: Margin = None) -> Measure:
    """Gives Golowich, Rakhlin and Shamir's rate from the layers' Frobenius norms.

    x̄·√L·Γ/(γ√n), where Γ = Π‖A_i‖_F and x̄ = ‖X‖/√n, for a chain with activations such as ReLU.

    A matrix applied at O positions has √O times its kernel's Frobenius norm. The gains of pooling and of fixed
    scalings count towards Γ. Mark: restated.

    References:
      Golowich, Rakhlin, Shamir, Size-independent sample complexity of neural networks, 2018.
    """
    log_fixed, log_norms = _log_fixed_gain(weights, euclidean=True), log_frobenius_norms(weights)
    log_size = log_fixed + math.log(len(log_norms)) / 2 - sample.log_draws
    log_value = sample.log_input_norm + log_size + log_norms.sum() - safe_log(margin)
    terms = {"margin": margin, "log_fixed_gain": log_fixed, "log_frobenius_norm": log_norms}
    return measure(log_value=log_value, terms=terms, source=SOURCE, mark="restated")


@host_formula("rates.size_independent")
def size_independent(weights: Weights, sample: Sample, *, margin: Margin = None) -> Measure:
    """Gives Golowich, Rakhlin and Shamir's rate that need not grow with the net's size.

    (B·Γ/γ)·min{√max(1, ln(Γ/Πs_i))/n^{1/4}, √(L/n)}, whose first branch is free of depth and width.

    Γ and the nets that it covers are those of `frobenius_product`. Mark: restated.

    References:
      Golowich, Rakhlin, Shamir, Size-independent sample complexity of neural networks, 2018.
    """
    log_fixed, log_norms = _log_fixed_gain(weights, euclidean=True), log_frobenius_norms(weights)
    log_ratio = xp.where(weights.norms == 0, 0, log_norms - safe_log(weights.norms)).sum()
    depth_free = xp.log(xp.maximum(1, log_ratio)) / 2 - sample.log_draws / 4
    log_decay = xp.minimum(depth_free, (math.log(len(log_norms)) - sample.log_draws) / 2)
    log_value = sample.log_max_input_norm + log_fixed + log_norms.sum() + log_decay - safe_log(margin)
    terms = {"margin": margin, "log_fixed_gain": log_fixed, "log_decay": log_decay}
    terms |= {"log_frobenius_norm": log_norms, "spectral_norm": weights.norms}
    return measure(log_value=log_value, terms=terms, source=SOURCE, mark="restated")


@host_formula("rates.l1_product")
def l1_product(weights: Weights, sample: Sample, *, margin: Margin = None) -> Measure:
    """Gives Golowich, Rakhlin and Shamir's rate from the units' ℓ₁ norms.

    B∞·√L·Γ/(γ√n), where Γ = Π‖A_i‖_{1,∞} and B∞ is the largest entry of an input, for a chain with σ(0) = 0.

    The ℓ∞ gains of activations, pooling and fixed scalings count towards Γ. Mark: restated.

    References:
      Golowich, Rakhlin, Shamir, Size-independent sample complexity of neural networks, 2018.
    """
    log_fixed, log_norms = _log_fixed_gain(weights, euclidean=False), weights.log_group_norms(1, math.inf)
    log_size = log_fixed + (math.log(len(log_norms)) - sample.log_draws) / 2
    log_value = sample.log_max_input_entry + log_size + log_norms.sum() - safe_log(margin)
    terms = {"margin": margin, "log_fixed_gain": log_fixed, "log_group_norm": log_norms}
    return measure(log_value=log_value, terms=terms, source=SOURCE, mark="restated")


def _log_fixed_gain(weights: Weights, *, euclidean: bool) -> float:
    """ln of the gain, in ℓ₂ or ℓ∞, of all that is not a layer. Refuses a net that the theorem does not cover."""
    require_chain(weights.net)
    require_gains(weights.net)
    between = operations(weights.net)
    for each in between:
        fault = f"there is {each.label} {each.place}"
        require(each.homogeneous or not euclidean, "positively homogeneous activations, such as ReLU", fault)
        require(not each.at_zero, "activations with σ(0) = 0", fault)
    with np.errstate(divide="ignore"):
        return float(np.log([each.gain if euclidean else each.max_gain for each in between]).sum())
