"""Norms and sums in logs, which neither overflow nor give NaN gradients at zero. NumPy's arrays give float64."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base._accuracy import ULP, device_allowance
from jaxbounds._base._filtered_jit import usual_promotion
from jaxbounds._base._host import any_in_jax, jit_in_jax, stop_gradient, xp

Axes = int | tuple[int, ...] | None


def as_float(x: ArrayLike) -> jax.Array:
    """`x` in float32, or in float64 if it is that already."""
    # A Python float stays weakly typed, so that it makes no float32 array wider.
    is_weak = type(x) is float and jnp.result_type(x) == np.float64
    # Unlike `jnp.asarray`, this compiles nothing.
    array = x if isinstance(x, jax.Array) else jax.device_put(x if is_weak else floating(x))
    return array if array.dtype == np.float64 else array.astype(np.float32)


def floating(x: Any) -> Any:
    """`as_float`, but what is on the host stays there."""
    x = x if isinstance(x, jax.Array) else xp.asarray(x)
    return x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)


def precise(x: Any) -> Any:
    """`as_float` of a JAX array, and float64 on the host."""
    return as_float(x) if any_in_jax([x]) else np.asarray(x, np.float64)


def finite_or_zero(logs: jax.Array) -> jax.Array:
    return xp.where(xp.isfinite(logs), logs, 0)


# These are called hundreds of times in one program. Under `jit` each shape is traced and lowered once.
@jit_in_jax()
def safe_log(x: ArrayLike) -> jax.Array:
    """The natural logarithm, with gradient 0 where x = 0."""
    x = precise(x)
    if not any_in_jax([x]):
        return np.log(x)
    zero = x == 0
    return jnp.where(zero, -np.inf, jnp.log(jnp.where(zero, 1, x)))


@jit_in_jax("axis", "power")
def log_sum(logs: ArrayLike, axis: Axes = None, *, power: float = 1.0) -> jax.Array:
    """Adds numbers given as logarithms: ln (Σ tᵖ)^{1/p} from ln t, for 0 < p ≤ ∞. Zeros (−inf) have gradient 0."""
    logs = precise(logs)
    if power == np.inf:
        return xp.max(logs, axis)
    top = stop_gradient(finite_or_zero(xp.max(logs, axis, keepdims=True)))
    return xp.squeeze(top, axis) + safe_log(xp.sum(xp.exp(power * (logs - top)), axis)) / power


@jit_in_jax("power")
def log_add(*logs: ArrayLike, power: float = 1.0) -> jax.Array:
    """`log_sum` over the arguments, which broadcast against each other. With no reduction, XLA can fuse it."""
    with usual_promotion():
        dtype = jnp.result_type(jnp.float32, *logs) if any_in_jax(logs) else np.float64
    terms = xp.broadcast_arrays(*(xp.asarray(log, dtype) for log in logs))
    top = functools.reduce(xp.maximum, terms)
    if power == np.inf:
        return top
    top = stop_gradient(finite_or_zero(top))
    return top + safe_log(functools.reduce(xp.add, [xp.exp(power * (term - top)) for term in terms])) / power


def unit_scaled(x: jax.Array, axis: Axes = None) -> tuple[jax.Array, jax.Array]:
    """A divisor, with the axes kept, that brings the largest |x| near 1; and the quotient."""
    top = stop_gradient(xp.max(abs(x), axis, keepdims=True))
    # XLA may divide by multiplying with the reciprocal, which must not be flushed to zero.
    scale = xp.where(top == 0, 1, xp.minimum(top, 2.0**126))
    scaled = x / scale
    # If a jitted function closes over x, XLA rewrites (x/c)² as x²/c², unless some operation stands between them.
    return scale, xp.where(xp.isnan(scaled), np.nan, scaled) if any_in_jax([x]) else scaled


@jit_in_jax("axis", "power")
def log_norm(x: ArrayLike, axis: Axes = None, *, power: float = 2.0) -> jax.Array:
    """The logarithm of the ℓ_p norm over `axis`, for 0 < p ≤ ∞, at any scale."""
    if power == np.inf:
        return safe_log(xp.max(abs(floating(x)), axis))
    if isinstance(x, np.ndarray) and x.dtype == np.float32 and power in (1, 2):
        # float64 holds the square of every float32, so these need no scale.
        return safe_log((np.square if power == 2 else np.abs)(x, dtype=np.float64).sum(axis)) / power
    entries = precise(x)
    if power < 1 or power != int(power):
        return log_sum(safe_log(abs(entries)), axis, power=power)
    scale, scaled = unit_scaled(entries, axis)
    total = xp.sum(abs(scaled) ** int(power), axis)
    return xp.log(xp.squeeze(scale, axis)) + safe_log(total) / power


def rounding_allowance(logs: jax.Array, units: int) -> jax.Array:
    """What to add to a logarithm that was computed from `logs`, so that rounding cannot leave it too low.

    It is 8u·(Σ|logs| + units), where u is float32's unit roundoff. An operation errs by u times the size of its result.
    So the first part covers the logs' own errors and six results as large as their sum, and the second covers other
    results whose sizes add up to 8·units. It includes `device_allowance`.
    """
    return stop_gradient(4 * ULP * (abs(finite_or_zero(logs)).sum() + units)) + device_allowance(logs, units)
