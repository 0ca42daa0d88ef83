"""Norms and sums in logs, which neither overflow nor give NaN gradients at zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base._accuracy import device_allowance
from jaxbounds._base._host import xp

Axes = int | tuple[int, ...] | None


def as_float(x: ArrayLike) -> jax.Array:
    """`x` in float32, or in float64 if it is that already."""
    return floating(jnp.asarray(x))


def floating(x: Any) -> Any:
    """`as_float`, but what is on the host stays there."""
    x = xp.asarray(x) if not isinstance(x, jax.Array) else x
    return x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)


def finite_or_zero(logs: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(logs), logs, 0)


# These are called hundreds of times in one program. Under `jit` each shape is traced and lowered once.
@jax.jit
def safe_log(x: ArrayLike) -> jax.Array:
    """The natural logarithm, with gradient 0 where x = 0."""
    x = as_float(x)
    zero = x == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


@functools.partial(jax.jit, static_argnames=("axis", "power"))
def log_sum(logs: ArrayLike, axis: Axes = None, *, power: float = 1.0) -> jax.Array:
    """Adds numbers given as logarithms: ln (Σ tᵖ)^{1/p} from ln t, for 0 < p ≤ ∞. Zeros (−inf) have gradient 0."""
    logs = as_float(logs)
    if power == jnp.inf:
        return jnp.max(logs, axis)
    top = lax.stop_gradient(finite_or_zero(jnp.max(logs, axis, keepdims=True)))
    return jnp.squeeze(top, axis) + safe_log(jnp.sum(jnp.exp(power * (logs - top)), axis)) / power


@functools.partial(jax.jit, static_argnames="power")
def log_add(*logs: ArrayLike, power: float = 1.0) -> jax.Array:
    """`log_sum` over the arguments, which broadcast against each other. With no reduction, XLA can fuse it."""
    dtype = jnp.result_type(jnp.float32, *logs)
    terms = jnp.broadcast_arrays(*(jnp.asarray(log, dtype) for log in logs))
    top = functools.reduce(jnp.maximum, terms)
    if power == jnp.inf:
        return top
    top = lax.stop_gradient(finite_or_zero(top))
    return top + safe_log(functools.reduce(jnp.add, [jnp.exp(power * (term - top)) for term in terms])) / power


def unit_scale(x: jax.Array, axis: Axes = None) -> jax.Array:
    """A divisor, with the axes kept, that brings the largest |x| near 1."""
    top = lax.stop_gradient(jnp.max(jnp.abs(x), axis, keepdims=True))
    # XLA may divide by multiplying with the reciprocal, which must not be flushed to zero.
    return jnp.where(top == 0, 1, jnp.minimum(top, 2.0**126))


@functools.partial(jax.jit, static_argnames=("axis", "power"))
def log_norm(x: ArrayLike, axis: Axes = None, *, power: float = 2.0) -> jax.Array:
    """The logarithm of the ℓ_p norm over `axis`, for 0 < p ≤ ∞, at any scale."""
    x = as_float(x)
    if power == jnp.inf:
        return safe_log(jnp.max(jnp.abs(x), axis))
    if power < 1 or power != int(power):
        return log_sum(safe_log(jnp.abs(x)), axis, power=power)
    scale = unit_scale(x, axis)
    total = jnp.sum(jnp.abs(x / scale) ** int(power), axis)
    return jnp.log(jnp.squeeze(scale, axis)) + safe_log(total) / power


def rounding_allowance(logs: jax.Array, units: int) -> jax.Array:
    """What to add to a logarithm that was computed from `logs`, so that rounding cannot leave it too low.

    It is 8u·(Σ|logs| + units), where u is the unit roundoff. An operation errs by u times the size of its result.
    So the first part covers the logs' own errors and six results as large as their sum, and the second covers other
    results whose sizes add up to 8·units. It includes `device_allowance`.
    """
    rounding = 4 * jnp.finfo(logs.dtype).eps * (jnp.abs(finite_or_zero(logs)).sum() + units)
    return lax.stop_gradient(rounding) + device_allowance(logs, units)
