"""The kit with which you write a measure, a rate or a bound of your own. The package's own use it too."""

from jaxbounds._base import (
    Bound,
    Claim,
    Measure,
    Status,
    UnsupportedError,
    checked_number,
    device_allowance,
    flag,
    log_add,
    log_norm,
    log_sum,
    rounding_allowance,
    safe_log,
    stop_gradient,
    whole_number,
    xp,
)
from jaxbounds.extend._chain import DenseChain, dense_chain, of_matrix
from jaxbounds.extend._formula import Delta, Margin, Positive, Reference, formula, host_formula
from jaxbounds.extend._hypotheses import (
    is_dense_chain,
    operations,
    require,
    require_chain,
    require_gains,
    require_no_hidden_weights,
    weight_count,
)
from jaxbounds.extend._layers import activations, layers
from jaxbounds.extend._reference import has_seen, is_own_reference, require_unseen
from jaxbounds.extend._results import as_arrays, bound, measure
from jaxbounds.extend._staged import Staged
from jaxbounds.extend._union import Union
from jaxbounds.extend._weights import (
    Layer,
    Weights,
    biased_singular_values,
    end_to_end_singular_values,
    filter_norms,
    outline,
)
from jaxbounds.linalg import log_cover_sizes, without_noise
from jaxbounds.margins import (
    Sample,
    checked_range,
    choose_margin,
    class_labels,
    count_errors,
    counted_mean,
    default_margin,
    labelled_margins,
    measured_gains,
    noisy_predictions,
    predictions,
)
from jaxbounds.network import Net, gains, log_radii, matrix_norm

__all__ = [
    "Bound",
    "Claim",
    "Delta",
    "DenseChain",
    "Layer",
    "Margin",
    "Measure",
    "Net",
    "Positive",
    "Reference",
    "Sample",
    "Status",
    "Union",
    "UnsupportedError",
    "Weights",
    "bound",
    "checked_number",
    "checked_range",
    "choose_margin",
    "class_labels",
    "count_errors",
    "default_margin",
    "dense_chain",
    "device_allowance",
    "flag",
    "formula",
    "gains",
    "is_dense_chain",
    "labelled_margins",
    "log_add",
    "log_cover_sizes",
    "log_norm",
    "log_radii",
    "log_sum",
    "measure",
    "measured_gains",
    "noisy_predictions",
    "operations",
    "predictions",
    "require",
    "require_chain",
    "require_gains",
    "require_no_hidden_weights",
    "rounding_allowance",
    "safe_log",
    "weight_count",
    "whole_number",
    "without_noise",
]
