"""Matplotlib plots. Each draws on the axes that it is given, or on new ones, and returns them."""

from jaxbounds.plot._factors import layer_factors, layer_shares
from jaxbounds.plot._layers import height_for, layers
from jaxbounds.plot._margins import margin_distributions
from jaxbounds.plot._spectra import power_law_fit, singular_value_decay, spectral_density
from jaxbounds.plot._tables import column, ranking, truncation_curve

__all__ = [
    "column",
    "layer_factors",
    "layer_shares",
    "layers",
    "margin_distributions",
    "power_law_fit",
    "ranking",
    "singular_value_decay",
    "spectral_density",
    "truncation_curve",
]
