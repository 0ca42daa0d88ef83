"""Upper confidence limits of a proportion.

Rounding. `bounds.binomial_upper` works in float64 on the host. It lowers ln δ by three times the worst error of the
tail's logarithm, and returns the upper end of a bisection. `bounds.holdout` calls it, with ln δ lowered by 1e-7 because
δ was rounded to float32. Under a transformation it runs the same formula on the device in float32. It then lowers ln δ
by 1e-5, and raises the gap by 1e-4 of itself and 5e-7 of the error. These three are not derived: tests compare the
result with 50-digit arithmetic over a grid of counts.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import any_in_jax, checked_number, device_allowance, safe_log, whole_number, xp

_EPSILON = sys.float_info.epsilon
_STIRLING = [0] + [math.log(math.factorial(m) / m**m * math.exp(m) / math.sqrt(2 * math.pi * m)) for m in range(1, 32)]


def binomial_upper(errors: int, n: int, delta: float | None = None, *, log_delta: float | None = None) -> float:
    """Limits a true error from above, given a count of mistakes on independent examples.

    The largest q with P[Binomial(n, q) ≤ errors] ≥ δ, rounded up: the one-sided Clopper–Pearson limit.

    It runs on the host in float64. Under `jit`, use `bounds.holdout`.

    Args:
      errors: The number of errors.
      n: The number of independent examples.
      delta: The probability with which the limit may fail.
      log_delta: ln δ, in place of `delta`, for a δ such as 2⁻⁵⁰⁰⁰ that no float holds.

    Examples:
      >>> import jaxbounds as jb
      >>> print(f"{jb.bounds.binomial_upper(0, 10_000, 0.05):.8f}")
      0.00029953
      >>> print(f"{jb.bounds.binomial_upper(9_000, 60_000, log_delta=-2_000):.4f}")
      0.2564

    References:
      Langford, Tutorial on practical prediction theory for classification, 2005.
    """
    errors, n = whole_number("errors", errors, 0), whole_number("n", n, 1)
    if errors > n:
        raise ValueError(f"errors = {errors} is more than n = {n}; the order is binomial_upper(errors, n, delta)")
    if (delta is None) == (log_delta is None):
        raise ValueError("give either delta or log_delta")
    if delta is not None:
        log_delta = math.log(checked_number("delta", delta, "(0, 1)"))
    threshold = checked_number("log_delta", log_delta, "[-inf, 0)")
    if errors == n:
        return 1.0
    # The root's mean count is above errors − reach, and counts another reach lower add nothing to its tail.
    reach = 32 + 15 * math.isqrt(errors)
    count = min(errors, 2 * reach)
    # Each of the tail's three parts is at most |ln δ| + ln n + 8 in size, and has gone through count + 32 roundings.
    threshold -= 3 * (count + 32) * _EPSILON * (abs(threshold) + math.log(n) + 8) if errors else 0
    with np.errstate(all="ignore"):
        log_tail = _log_tail(np.float64(errors), np.float64(n - errors), count)
        extra = _first_refuted(lambda extra: log_tail(extra) < threshold, -min(errors, reach), n - errors)
    return min(1.0, (errors + extra + 4 * _EPSILON * (errors + abs(extra))) / n)


def log_binomial_gap(errors: jax.Array, n: int, log_delta: jax.Array) -> jax.Array:
    """ln(binomial_upper − errors/n). On the device it is in float32, raised by more than rounding can lose."""
    if not any_in_jax([errors, log_delta]):
        return _log_above(binomial_upper(int(errors), n, log_delta=float(log_delta)), errors / n)
    wrong, right = errors.astype(jnp.float32), jnp.maximum(n - errors, 1).astype(jnp.float32)
    # Above the observed share the terms fall, so that 8 standard deviations of them leave out less than 10⁻¹⁴.
    log_tail = _log_tail(wrong, right, min(n, 16 + 4 * math.isqrt(n)))

    # Each part of the tail has the device's error; t − ln(1 + t) has it up to ten times.
    inexact = device_allowance(6 * log_delta, 2 * math.log(n) + 8)
    extra = _least_refuted(lambda extra: log_tail(extra) < log_delta - 1e-5 - inexact, -10, right)
    gap = jnp.where(errors == n, 0, extra / n) + (5e-7 + device_allowance(jnp.float32(0), 1 / 16)) * wrong / n
    return jnp.where(jnp.isnan(log_delta), jnp.nan, _raised_log(gap))


def log_kl_gap(risk: jax.Array, budget: jax.Array) -> jax.Array:
    """ln(kl_upper(risk, budget) − risk), for a risk that is a rounded mean. On the device it is in float32."""
    if not any_in_jax([risk, budget]):
        is_usable = 0 <= risk <= 1 and budget >= 0
        return _log_above(mean_upper(risk, budget) if is_usable else math.nan, risk)
    # The mean has gone through at most 160 additions and a few other operations, and the limit grows with the risk.
    slack = (1e-5 + device_allowance(jnp.float32(0), 1 / 8)) * risk
    wrong = jnp.minimum(risk + slack, 1)
    some, right = jnp.where(wrong == 0, 1, wrong), jnp.maximum(1 - wrong, 1e-30)
    budget *= 1 + 1e-5 + device_allowance(jnp.float32(0), 12)

    def is_refuted(extra: jax.Array) -> jax.Array:
        gained = jnp.where(wrong == 0, extra, some * _excess(extra / some))
        return gained + right * _excess(-jnp.minimum(extra / right, 1)) > budget

    gap = jnp.where(wrong == 1, 0, _least_refuted(is_refuted, -30, right)) + slack + 2e-7 * wrong
    return jnp.where(jnp.isnan(budget), jnp.nan, _raised_log(gap))


def _log_above(limit: float, risk: Any) -> Any:
    return safe_log((limit - risk) * (1 + 1e-12))


def _least_refuted(is_refuted: Callable[[jax.Array], jax.Array], log_least: float, most: jax.Array) -> jax.Array:
    """Bisects in the logarithm, and returns the upper end, raised by 0.01%."""

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = (low + high) / 2
        refuted = is_refuted(jnp.exp(middle))
        return jnp.where(refuted, low, middle), jnp.where(refuted, middle, high)

    return jnp.exp(lax.fori_loop(0, 24, halve, (jnp.float32(log_least), _raised_log(most)))[1]) * (1 + 1e-4)


def _raised_log(x: jax.Array) -> jax.Array:
    return (log := jnp.log(x)) + device_allowance(log, 1)


def _log_tail(wrong: Any, right: Any, count: int) -> Callable[[Any], Any]:
    """ln P[X ≤ wrong] from `count` terms below the last, as a function of the mean's excess over `wrong`.

    No large terms cancel in P[X = k | q = k/n]·exp(−n·kl)·Σ_j P[X = k − j]/P[X = k].
    """
    some, n, below = xp.maximum(wrong, 1), wrong + right, np.arange(count, dtype=wrong.dtype)
    corrections = _stirling(n) - _stirling(some) - _stirling(right)
    log_peak = xp.where(wrong == 0, 0, corrections - xp.log(2 * math.pi * some * (right / n)) / 2)
    log_count_ratios = xp.log1p(-xp.minimum(below / some, 1)) - xp.log1p((below + 1) / right)

    def log_tail(extra: Any) -> Any:
        up, down = extra / some, -xp.minimum(extra / right, 1)
        divergence = xp.where(wrong == 0, extra, some * _excess(up)) + right * _excess(down)
        log_ratios = xp.where(below < wrong, log_count_ratios + (xp.log1p(down) - xp.log1p(up)), -math.inf)
        return log_peak - divergence + xp.log1p(xp.exp(xp.cumsum(log_ratios)).sum())

    return log_tail


def _stirling(m: Any) -> Any:
    """ln(m!) − ln(√(2πm)·(m/e)^m): from a table, or from its series where four terms reach float64's precision."""
    small = xp.take(np.array(_STIRLING, m.dtype), xp.minimum(m, len(_STIRLING) - 1).astype(np.int32))
    t = 1 / (m * m)
    return xp.where(m < len(_STIRLING), small, (1 - t * (1 / 30 - t * (1 / 105 - t / 140))) / (12 * m))


def _excess(t: Any) -> Any:
    """t − ln(1 + t), by its series where the difference would cancel. Each term adds two bits."""
    series = 0.0
    for power in range(np.finfo(t.dtype).nmant // 2 + 2, 1, -1):
        series = 1 / power - t * series
    return xp.where(abs(t) < 0.25, t * t * series, t - xp.log1p(t))


def kl_upper(q_hat: float, c: float) -> float:
    """Limits the true mean of a loss between 0 and 1 from above, given its mean on a sample.

    The largest q with kl(q̂‖q) = q̂·ln(q̂/q) + (1 − q̂)·ln((1 − q̂)/(1 − q)) ≤ c, rounded up.

    With c = ln(1/δ)/n it is the Chernoff limit, which is never below `binomial_upper`. It runs on the host in float64.

    Args:
      q_hat: The observed proportion, from 0 to 1.
      c: The budget in nats, from 0.

    Examples:
      >>> import jaxbounds as jb
      >>> print(f"{jb.bounds.kl_upper(0.15, 2_000 / 60_000):.4f}")
      0.2565
    """
    q_hat, c = checked_number("q_hat", q_hat, "[0, 1]"), checked_number("c", c, "[0, inf]")
    if c == 0:
        return q_hat

    def is_refuted(q: float) -> bool:
        ratio = (q - q_hat) / q_hat if q_hat else 0.0
        gained = q_hat * (math.log1p(ratio) if ratio < math.inf else math.log(q) - math.log(q_hat))
        lost = (1 - q_hat) * math.log1p((q - q_hat) / (1 - q))
        return lost - gained - 8 * _EPSILON * (lost + gained) > c

    return _first_refuted(is_refuted, q_hat, 1.0)


def mean_upper(mean: Any, budget: Any) -> float:
    """`kl_upper` of two numbers that were themselves worked out in float64."""
    return kl_upper(min(1, mean * (1 + 1e-12)), budget * (1 + 1e-12))


def _first_refuted(is_refuted: Callable[[float], bool], low: float, high: float) -> float:
    """Bisects down to neighbouring floats, and returns the upper one."""
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if is_refuted(middle) else (middle, high)
    return high
