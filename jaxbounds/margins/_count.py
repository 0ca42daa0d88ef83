"""Counting errors: the pass of `observe` without its norms, which would cost more than the count."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxbounds._base import Params, Status, is_traced
from jaxbounds.margins._door import checked_data
from jaxbounds.margins._labels import IGNORED, Loss, Targets
from jaxbounds.margins._pass import pass_status, plan_for, score_rows
from jaxbounds.network import Examples, Net, bind


class Errors(NamedTuple):
    """The result of `count_errors`.

    Attributes:
      total: The sum over the draws of a loss from 0 to 1. It is an `int` where each loss is 0 or 1.
      draws: The number of independent draws.
      status: What `observe` would give.
    """

    total: int | float
    draws: int
    status: int


def checked_range(loss_range: Any) -> tuple[float, float]:
    """Checks the range of a loss, which a bound needs."""
    if np.shape(loss_range) != (2,) or not -math.inf < float(loss_range[0]) < float(loss_range[1]) < math.inf:
        raise ValueError(
            "a bound on a loss needs loss_range=(lowest, highest): two finite numbers, fixed before the data was seen, "
            f"between which every possible loss lies. It is {loss_range!r}."
        )
    return float(loss_range[0]), float(loss_range[1])


def checked_loss_range(y: Any, loss: Loss | None, loss_range: Any) -> tuple[float, float]:
    """The range of what is counted, which for errors is 0 to 1."""
    if y is None:
        raise ValueError("counting errors needs the labels y")
    if loss is None and loss_range is not None:
        raise ValueError("loss_range is the range of loss, which was not given")
    return (0, 1) if loss is None else checked_range(loss_range)


def _errors_of(margins: Any, indices: np.ndarray) -> np.ndarray:
    """For each draw, the share of its counted positions at which the margin is not positive."""
    counted, wrong = (array.reshape(len(indices), -1) for array in (indices != IGNORED, ~(margins > 0)))
    return (wrong & counted).sum(1)[counted.any(1)] / counted.sum(1)[counted.any(1)]


def count_errors(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    batch_size: int | None = None,
    loss: Loss | None = None,
    loss_range: tuple[float, float] | None = None,
) -> Errors:
    """Counts a net's errors on the host, outside `jit`, faster than `observe`. Ties and NaN are errors.

    A sequence counts with the share of its counted positions that are wrong. With `loss`, an example counts with its
    loss as a share of `loss_range`.

    Returns:
      The `total`, the number of `draws`, and the `status` that `observe` would give.
    """
    low, high = checked_loss_range(y, loss, loss_range)
    x, targets = checked_data(net, x, y, loss)
    weights, plan = bind(net, params), plan_for(net, len(x), batch_size)
    if is_traced((weights, x, targets)):
        raise ValueError("errors are counted on the host; call this outside jit, vmap and grad")
    scores = score_rows(weights, x, targets, plan)[0]
    with np.errstate(all="ignore"):
        status = int(pass_status(weights, x, targets, scores, plan))
    if loss is None:
        errors = _errors_of(scores.margins, targets.indices)
        return Errors(int(errors.sum()) if targets.counted is None else math.fsum(errors), len(errors), status)
    shares = (np.asarray(scores.losses, np.float64) - low) / (high - low)
    outside = Status.BAD_OPTION if ((shares < 0) | (shares > 1)).any() else 0
    return Errors(math.fsum(shares) if not status else math.nan, len(shares), status | outside)


def row_errors(
    net: Net, params: Params, x: Examples, targets: Targets, *, batch_size: int | None, loss_range: Any
) -> np.ndarray:
    """Each row's part of the total of `count_errors`, for a search: nothing is checked, and a fault counts as 1."""
    scores: Any = score_rows(bind(net, params), x, targets, plan_for(net, len(x), batch_size))[0]
    errors = np.zeros(len(x))
    counted = np.ones(len(x), bool) if targets.counted is None else np.asarray(targets.counted)
    if targets.loss is None:
        errors[counted] = _errors_of(scores.margins, np.asarray(targets.indices))
    else:
        errors[counted] = (scores.losses[counted] - loss_range[0]) / (loss_range[1] - loss_range[0])
    return np.where(scores.sound & (errors >= 0) & (errors <= 1), errors, counted)
