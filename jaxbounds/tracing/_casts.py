"""Narrow floating-point types: activations are widened, and weights are rounded as the model rounds them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import as_float
from jaxbounds.network import Value, derive


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(dtype: Any) -> Any:
    return np.dtype(np.float32) if is_narrow(dtype) else dtype


def rounded(weight: Value, dtype: Any) -> Value:
    """A weight as a model of that type applies it."""
    result = derive("round_to", lambda w: round_to(as_float(w), dtype), weight.shape, weight)
    result.dtype = np.dtype(dtype)
    result.step.options = {"new_dtype": result.dtype}  # type: ignore[union-attr]
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """A cast to `dtype` and back. XLA may drop such a pair of casts, but never this arithmetic."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(x.dtype)
    result = lax.reduce_precision(x, wide.nexp, narrow.nmant)
    if narrow.minexp > wide.minexp:
        spacing = float(narrow.smallest_subnormal)
        result = jnp.where(jnp.abs(x) < float(narrow.tiny), jnp.round(x * (1 / spacing)) * spacing, result)
    return jnp.where(jnp.abs(result) > float(narrow.max), jnp.copysign(jnp.inf, x), result)


round_to.defjvp(lambda dtype, primals, tangents: (round_to(primals[0], dtype), tangents[0]))
