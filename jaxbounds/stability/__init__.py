"""The stability of gradient descent, after Taheri 2025. Everything here is an estimate, and never a `Bound`."""

from jaxbounds._base import Estimate
from jaxbounds.stability._conditions import Conditions, conditions
from jaxbounds.stability._curvature import gradient_bound, least_loss_eigenvalue, model_hessian_norm
from jaxbounds.stability._gap import gap_curve, gap_estimate, noisy_label_estimate, radius_gap_estimate, step_size_limit
from jaxbounds.stability._ntk import NtkMargin, ntk_margin

__all__ = [
    "Conditions",
    "Estimate",
    "NtkMargin",
    "conditions",
    "gap_curve",
    "gap_estimate",
    "gradient_bound",
    "least_loss_eigenvalue",
    "model_hessian_norm",
    "noisy_label_estimate",
    "ntk_margin",
    "radius_gap_estimate",
    "step_size_limit",
]
