"""The leading terms of bounds, as papers plot them. A rate guarantees nothing.

Each takes `(net, params, sample, *, margin=None, …)` and returns a `Measure`. They share these arguments.

- `sample` is the result of `observe` on the training data.
- `margin` is γ. By default it is the margin below which lie the errors and one further percent of the sample.
- `reference` is None for zero, "identity", or a parameter tree such as the initial one.
"""

from jaxbounds.rates._bartlett import normalized_margins, spectral_log_covering_number, spectral_margin
from jaxbounds.rates._baselines import initialization_distance, low_rank_layers, pac_bayes_spectral, parameter_count
from jaxbounds.rates._distances import all_layer_margin, all_layer_margins, input_margins
from jaxbounds.rates._golowich import frobenius_product, l1_product, size_independent
from jaxbounds.rates._ledent import rank_sparse
from jaxbounds.rates._measured import (
    input_margin,
    measured_lipschitz,
    measured_spectral_complexity,
    median_all_layer_margin,
    median_input_margin,
)
from jaxbounds.rates._neyshabur_2015 import group_norm, path_norm
from jaxbounds.rates._neyshabur_2018 import unit_wise

__all__ = [
    "all_layer_margin",
    "frobenius_product",
    "group_norm",
    "initialization_distance",
    "l1_product",
    "low_rank_layers",
    "pac_bayes_spectral",
    "parameter_count",
    "path_norm",
    "rank_sparse",
    "size_independent",
    "spectral_margin",
    "unit_wise",
]
