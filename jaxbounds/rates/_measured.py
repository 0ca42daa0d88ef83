"""The figures from measured gains that `evaluate` gives where a net has no worst-case gains.

For each example x and layer i, `observe(gains=True)` measures two numbers.
- a_i(x) is the ℓ₂ norm of the layer's input. An embedding reads one-hot vectors, and an expert that is picked by index
  reads what is routed to it.
- g_i(x) is the ℓ₂ norm of the margin's gradient at the layer's output, with the runner-up class held fixed. For a
  sequence the margin is its mean margin. For regression the gradient is that of the loss.

The measured gain is J_i = g_i/√2, or g_i if there is one logit. It is at most the worst-case gain, where that exists.
The rates take maxima and root mean squares (rms) of these over the sample. Mark: derived, after Wei and Ma (2019).
"""

import math

import jax
import numpy as np

from jaxbounds.extend import Measure, Reference, Sample, Weights, default_margin, host_formula, measure, safe_log, xp
from jaxbounds.rates._bartlett import spectral_margin
from jaxbounds.rates._baselines import low_rank_layers
from jaxbounds.rates._distances import all_layer_margins, input_margins


@host_formula("measures.measured_lipschitz")
def measured_lipschitz(weights: Weights, sample: Sample) -> Measure:
    """The largest gain from the input that was measured."""
    rate = low_rank_layers(weights.net, weights, sample, margin=1.0, measured=True)
    return measure(log_value=rate.terms["log_lipschitz"])


@host_formula("measures.measured_spectral_complexity")
def measured_spectral_complexity(weights: Weights, sample: Sample, *, reference: Reference = None) -> Measure:
    """(Σ_i (rms a_i·max J_i·b_i)^{2/3})^{3/2}: the spectral rate without its margin and its √n."""
    rate = spectral_margin(weights.net, weights, sample, margin=1.0, reference=reference, measured=True)
    return measure(log_value=rate.log_value + sample.log_draws / 2)


@host_formula("measures.input_margin")
def median_input_margin(weights: Weights, sample: Sample) -> Measure:
    return measure(_lower_median(input_margins(weights.net, weights, sample)))


@host_formula("measures.all_layer_margin")
def median_all_layer_margin(weights: Weights, sample: Sample) -> Measure:
    return measure(_lower_median(all_layer_margins(weights.net, weights, sample)))


@host_formula("rates.input_margin")
def input_margin(weights: Weights, sample: Sample) -> Measure:
    """‖X‖/(m·n), the rate of a linear classifier whose geometric margin m is the default one of the input margins."""
    distances = input_margins(weights.net, weights, sample)
    margin, status = default_margin(xp.where(distances < math.inf, distances, np.nan))
    return measure(log_value=sample.log_input_norm - safe_log(margin) - sample.log_draws, status=status)


def _lower_median(values: jax.Array) -> jax.Array:
    """Of those that are not NaN, which sort last."""
    return xp.sort(values)[(xp.sum(~xp.isnan(values)) - 1) // 2]
