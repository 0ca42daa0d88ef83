"""Schatten norms and quasi-norms."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxbounds._base import auto_sharded, checked_number, log_norm, xp
from jaxbounds.linalg._matrices import as_matrices, rescale
from jaxbounds.linalg._singular_values import singular_values


@auto_sharded
def schatten_norm(w: ArrayLike, p: float, *, rank_tolerance: float | None = None) -> jax.Array:
    """Computes (Σ σᵢᵖ)^{1/p}: the nuclear norm at p = 1, Frobenius at 2, spectral at ∞, and a quasi-norm below 1.

    A small p counts rounding noise, since (1e-7)^0.1 is 0.2. Pass `rank_tolerance` to leave it out.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.
        p: A number in (0, ∞]; static under `jit`.
        rank_tolerance: Singular values below this share of the largest count as zero; static under `jit`.

    Returns:
        The norms, of shape `[...]`. A matrix that holds NaN or infinity gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(f"{linalg.schatten_norm(jnp.diag(jnp.array([9.0, 4.0])), 0.5):.3f}")
        25.000
    """
    tolerance = None if rank_tolerance is None else checked_number("rank_tolerance", rank_tolerance, "[0, 1)")
    return _schatten_norm(as_matrices(w), checked_number("p", p, "(0, inf]"), tolerance)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _schatten_norm(w: jax.Array, p: float, rank_tolerance: float | None) -> jax.Array:
    if w.size == 0:
        return jnp.zeros(w.shape[:-2], w.dtype)
    entries, scale = rescale(w)
    if p == 2 and rank_tolerance is None:
        return scale * jnp.exp(log_norm(entries, (-2, -1)))
    # In two halves, since the quasi-norm of the scaled matrix may be past the float range when the result is not.
    root = jnp.exp(log_norm(without_noise(singular_values(entries), rank_tolerance), -1, power=p) / 2)
    return scale * root * root


def without_noise(values: jax.Array, rank_tolerance: float | None) -> jax.Array:
    """Puts zeros for the descending singular values that are below this share of the first; None keeps them all."""
    if rank_tolerance is None:
        return values
    return xp.where(values < checked_number("rank_tolerance", rank_tolerance, "[0, 1)") * values[..., :1], 0, values)
