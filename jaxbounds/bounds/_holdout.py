"""The bound from examples that training never saw."""

import math
from typing import Any

import jax
import numpy as np

from jaxbounds.bounds._binomial import log_binomial_gap, log_kl_gap
from jaxbounds.extend import (
    Bound,
    Delta,
    Sample,
    Status,
    Weights,
    bound,
    checked_range,
    flag,
    host_formula,
    labelled_margins,
    log_add,
    require,
    stop_gradient,
    whole_number,
    xp,
)

# δ has been rounded to float32, perhaps up.
_ROUNDED_DELTA = 1e-7
_ABOUT: dict[str, Any] = {
    "mark": "restated",
    "assumptions": [
        "the examples are independent draws from the test distribution",
        "they played no part in training, and at most chose among the stated number of candidates",
    ],
}


@host_formula("bounds.holdout")
def holdout(
    weights: Weights,
    sample: Sample,
    *,
    delta: Delta = 0.05,
    candidates: int = 1,
    loss_range: tuple[float, float] | None = None,
) -> Bound:
    """Bounds the test error of any network by its mistakes on examples that training never saw.

    test error ≤ binomial_upper(errors, n, δ/candidates), with probability 1 − δ.

    Unlike the other bounds it needs examples that training never saw, and it holds for any network. A tie between
    logits counts as an error. Under a transformation the value is raised by 0.01% of the gap and a few units in
    the last place, so that float32 never leaves it low. It is never below the observed error. Its gradient is 0.

    A sequence's loss is the share of its counted positions that are wrong, and n counts sequences, never tokens. For
    sequences and for regression the limit is kl_upper(mean loss, ln(candidates/δ)/n).

    Args:
      sample: The result of `observe` on held-out data.
      candidates: How many checkpoints are evaluated on this sample. The bound then holds for all of them at once, so
        the best may be chosen.
      loss_range: To bound the sample's loss in place of its error: the lowest and the highest that any loss can be,
        fixed beforehand. A sample with a loss outside it is flagged.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.tile(jnp.eye(2), (50, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(f"{jb.bounds.holdout(net, params, jb.observe(net, params, x, x.argmax(1))).value:.4f}")
      0.0295

    References:
      Langford, Tutorial on practical prediction theory for classification, 2005.
      Hoeffding, Probability inequalities for sums of bounded random variables, 1963, Theorem 1.
    """
    fault = "none was given; pass loss_range=(lowest, highest), fixed before the data was seen"
    require(sample.margins is not None or sample.losses is None or loss_range is not None, "the loss's range", fault)
    if isinstance(candidates, jax.core.Tracer):
        log_candidates = xp.log(xp.where(candidates >= 1, candidates, np.nan).astype(delta.dtype))
    else:
        log_candidates = math.log(whole_number("candidates", candidates, 1))
    log_delta, n = stop_gradient(xp.log(delta)) - _ROUNDED_DELTA - log_candidates, sample.draws
    terms = {"delta": delta, "examples": xp.asarray(n, np.int32), "log_candidates": log_candidates}
    if loss_range is None and labelled_margins(sample).ndim == 1:
        errors = xp.sum(~(labelled_margins(sample) > 0), dtype=np.int32)
        terms = {"delta": delta, "errors": errors} | terms
        source = "Langford 2005, the test set bound"
        risk, log_gap = errors.astype(log_delta.dtype) / n, log_binomial_gap(errors, n, log_delta)
        return bound(risk, log_gap, terms=terms, source=source, **_ABOUT)
    low, high = (0, 1) if loss_range is None else checked_range(loss_range)
    # A loss that was clipped to the range in float32 can lie just outside it.
    low, high = min(low, float(np.float32(low))), max(high, float(np.float32(high)))
    risk, status = sample.error if loss_range is None else sample.loss, flag(False, Status.OK)
    if loss_range is not None:
        unknown, losses = xp.isnan(risk), xp.asarray(sample.losses)
        risk = xp.where(unknown, np.nan, sample.mean((losses - low) / (high - low)))
        status = flag(((losses < low) | (losses > high)).any(), Status.BAD_OPTION)
        terms["highest_loss"] = high
    risk = stop_gradient(risk).astype(log_delta.dtype)
    log_gap = log_kl_gap(risk, -log_delta / xp.asarray(n, log_delta.dtype)) + math.log(high - low)
    # For the rounding of moving the losses into [0, 1] and the risk back.
    log_gap = log_add(log_gap, math.log(5e-7 * abs(low))) if low else log_gap
    source = "Hoeffding 1963, Theorem 1"
    return bound(low + (high - low) * risk, log_gap, largest=high, terms=terms, source=source, status=status, **_ABOUT)
