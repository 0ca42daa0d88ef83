"""Checks of options. An interval is written as in mathematics: "[1, inf)"."""

import numbers
from collections.abc import Sequence
from typing import Any

import chex
import jax
import numpy as np

from jaxbounds._base._logspace import floating


def _is_number(value: Any) -> bool:
    return value is not None and not isinstance(value, str) and np.ndim(value) == 0 and not np.iscomplexobj(value)


def _in_words(interval: str) -> str:
    low, high = map(str.strip, interval[1:-1].split(","))
    if interval[0] + interval[-1] == "()" and high != "inf":
        return f"strictly between {low} and {high}"
    above = {"[-inf": "", "(0": "positive"}.get(
        interval[0] + low, f"{'at least' if '[' in interval else 'above'} {low}"
    )
    below = {"inf]": "", "inf)": "finite"}.get(
        high + interval[-1], f"{'at most' if ']' in interval else 'below'} {high}"
    )
    return " and ".join(filter(None, (above, below))) or "a number"


def checked_number(name: str, value: Any, interval: str) -> float:
    """Checks an option that selects the formula, such as an exponent, and so cannot be traced.

    Args:
      name: The option's name, for the error.
      value: What the caller gave.
      interval: Where it must lie, such as "[1, inf]" or "(0, 1)".

    Raises:
      ValueError: The value is no number, is traced, or lies outside the interval.
    """
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be a Python number, since it selects the formula; it cannot be traced")
    if not _is_number(value):
        raise ValueError(f"{name} must be one number, not {value!r}")
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    if not (low < number < high or (number, interval[0]) == (low, "[") or (number, interval[-1]) == (high, "]")):
        raise ValueError(f"{name} must be {_in_words(interval)}, but it is {number:g}")
    return number


def whole_number(name: str, value: Any, least: int) -> int:
    """Checks an option that is a count, of at least `least`."""
    number: Any = value if isinstance(value, numbers.Integral) else checked_number(name, value, "[-inf, inf]")
    if not (least <= number < np.inf and number == int(number)):
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(number)


def traced_number(name: str, value: Any, interval: str = "(0, inf)") -> Any:
    """An option as a scalar array, so that a new value compiles nothing. Unless it is traced, it is checked here."""
    if not _is_number(value):
        raise ValueError(f"{name} must be one number, not {value!r}; use jax.vmap for several")
    if not isinstance(value, jax.core.Tracer) and not 1e-37 < (checked_number(name, value, interval) or 1) < 1e38:
        raise ValueError(f"{name} = {float(value):g} is outside the range of float32")
    return floating(value) if isinstance(value, jax.Array) else np.asarray(value, np.float32)


def checked_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_shape(array: Any, shape: Sequence[Any], fault: str) -> None:
    """`chex.assert_shape`, as a `ValueError` in which `{shape}` stands for the shape found."""
    try:
        chex.assert_shape(array, shape)
    except AssertionError:
        raise ValueError(fault.replace("{shape}", str(tuple(array.shape)))) from None
