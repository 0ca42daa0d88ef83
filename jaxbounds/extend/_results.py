"""What a formula returns. `formula` then gives it its name, and the status of its arguments."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import (
    ULP,
    Bound,
    Claim,
    Measure,
    check_shape,
    log_add,
    precise,
    rounded_up,
    safe_log,
    to_device,
    xp,
)

Mark = Literal["printed", "restated", "derived"]


def measure(
    value: ArrayLike | None = None,
    *,
    log_value: ArrayLike | None = None,
    terms: Mapping[str, ArrayLike] | None = None,
    source: str = "",
    mark: Mark = "derived",
    assumptions: Sequence[str] = (),
    status: ArrayLike = 0,
) -> Measure:
    """Makes the result of a measure or a rate.

    Args:
      value: The number, of either sign.
      log_value: Its logarithm, in place of `value`. A product over layers soon passes the float range without it.
      terms: Numbers to print with it: scalars, or one for each layer. Those named `log_…` are logarithms.
      source: The paper and theorem.
      mark: As in `Claim`.
      assumptions: What must hold that cannot be checked.
      status: Flags of your own, from `flag`.
    """
    if (value is None) == (log_value is None):
        raise ValueError("give either value or log_value")
    given = precise(log_value if value is None else value)  # type: ignore[arg-type]
    check_shape(given, (), "a result is one number, but this has shape {shape}; put arrays in terms")
    value, log_value = (xp.exp(given), given) if value is None else (given, safe_log(given))
    claim = Claim("", source, mark, tuple(assumptions))
    return Measure(value, log_value, xp.asarray(status, np.int32), terms or {}, claim, ())  # type: ignore[arg-type]


def bound(
    empirical_risk: ArrayLike, log_gap: ArrayLike, *, margin: ArrayLike = 0.0, largest: float = 1.0, **about: Any
) -> Bound:
    """Makes the result of a bound, `empirical_risk + exp(log_gap)`. For a margin bound, `Union.bound` does more.

    Args:
      empirical_risk: The risk on the sample.
      log_gap: The logarithm of what is added to it, already raised for rounding.
      margin: The γ of that risk.
      largest: The largest possible loss, from which the bound is vacuous.
      **about: `terms`, `source`, `mark`, `assumptions` and `status`, as for `measure`.
    """
    risk, log_gap = precise(empirical_risk), precise(log_gap)
    value = risk + xp.exp(log_gap)
    log_value = xp.where(risk < 0, safe_log(xp.maximum(value, 0)), log_add(safe_log(xp.maximum(risk, 0)), log_gap))
    fields: dict[str, Any] = vars(measure(log_value=log_value, **about)) | {"value": value}
    # The value may yet be rounded up to float32.
    vacuous = ~(value + ULP * abs(value) < largest)
    return Bound(**fields, empirical_risk=risk, log_gap=log_gap, margin=precise(margin), vacuous=vacuous)


def as_arrays(result: Any, dtype: Any) -> Any:
    """What was worked out on the host, as a compiled formula would give it. Bounds are rounded up."""

    def raised(part: Any) -> Any:
        if not isinstance(part, Bound):
            return part
        numbers = {name: rounded_up(getattr(part, name), dtype) for name in ("value", "log_value", "log_gap")}
        return dataclasses.replace(part, **numbers)

    return to_device(jax.tree.map(raised, result, is_leaf=lambda part: isinstance(part, Bound)), dtype)
