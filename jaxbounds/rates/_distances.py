"""Distances to the decision boundary, to first order, and the rate of Wei and Ma (2020)."""

import jax
import numpy as np

from jaxbounds.extend import (
    Measure,
    Positive,
    Reference,
    Sample,
    Weights,
    choose_margin,
    counted_mean,
    default_margin,
    host_formula,
    labelled_margins,
    log_sum,
    measure,
    measured_gains,
    safe_log,
    xp,
)
from jaxbounds.rates._layers import MEASURED, require_input_gain, shares


@host_formula()
def input_margins(weights: Weights, sample: Sample) -> jax.Array:
    """Estimates how far each input is from the boundary with its runner-up class: margin/‖∂margin/∂x‖₂.

    It certifies nothing, since the true distance may be far smaller: `certified_radii` gives a guarantee.

    It is 0 where the margin is not positive, and otherwise +inf where the gradient is 0. A sequence has the mean of
    its counted positions' margins, and NaN if it has none. A net that reads tokens is refused. Mark: restated.

    Args:
      sample: The result of `observe(..., gains=True)`.

    Returns:
      One number for each example; all are NaN if the weights or the sample are flagged.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.array([[3.0], [4.0]])}, jnp.array([[1.0, 3.0], [-1.0, 0.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> [f"{d:.2f}" for d in jb.input_margins(net, params, jb.observe(net, params, x, [1, 1], gains=True))]
      ['3.00', '0.00']

    References:
      Jiang, Krishnan, Mobahi, Bengio, Predicting the generalization gap in deep networks with margin distributions,
      2019.
    """
    return _distances(_own_margins(sample), require_input_gain(measured_gains(sample).input_gradients))


@host_formula()
def all_layer_margins(weights: Weights, sample: Sample) -> jax.Array:
    """Estimates the least change to all layers together that flips each prediction: margin/(Σ_i (a_i·g_i)²)^{1/2}.

    Each layer's output is moved in proportion to a_i, the norm of its input, and g_i is the norm of the margin's
    gradient there. The arguments and the special cases are those of `input_margins`, and tokens are no obstacle.
    Mark: restated.

    References:
      Wei, Ma, Improved sample complexities for deep networks and robust classification via an all-layer margin, 2020.
    """
    margins, found = _own_margins(sample), measured_gains(sample)
    return _distances(margins, log_sum(found.reads + found.gradients, 1, power=2))


@host_formula("rates.all_layer_margin")
def all_layer_margin(
    weights: Weights, sample: Sample, *, margin: Positive = None, reference: Reference = None
) -> Measure:
    """Gives Wei and Ma's rate, which applies to any differentiable classifier.

    Σ_i ‖A_i − M_i‖_{1,1}/(m·√n), where m is an all-layer margin. It asks nothing of what lies between the layers.

    The margins are those of `all_layer_margins`, which are estimates, so this is a rate and never a bound.
    Mark: restated.

    Args:
      sample: The result of `observe(..., gains=True)` on the training data.
      margin: m. By default the all-layer margin below which lie the errors and one further percent of the finite ones.

    References:
      Wei, Ma, Improved sample complexities for deep networks and robust classification via an all-layer margin, 2020.
    """
    distances = all_layer_margins(weights.net, weights, sample)
    finite = xp.where(xp.isfinite(distances), distances, np.nan)
    margin, status = default_margin(finite) if margin is None else choose_margin(sample, margin)
    log_distances = weights.minus(reference).log_group_norms(1, 1)
    return measure(
        log_value=log_sum(log_distances) - safe_log(margin) - sample.log_draws / 2,
        terms={"margin": margin, "log_contribution": log_distances, "share": shares(log_distances, 1)},
        source="Wei, Ma 2020",
        mark="restated",
        assumptions=[MEASURED],
        status=status,
    )


def _own_margins(sample: Sample) -> jax.Array:
    rows = labelled_margins(sample).reshape(sample.size, -1)
    return counted_mean(rows, ~xp.isnan(rows), 1)


def _distances(margins: jax.Array, log_gradients: jax.Array) -> jax.Array:
    positive, flat = margins > 0, log_gradients == -np.inf
    ratios = xp.exp(safe_log(xp.where(positive, margins, 1)) - xp.where(flat, 0, log_gradients))
    return xp.where(positive, xp.where(flat, np.inf, ratios), xp.where(xp.isnan(margins), np.nan, 0))
