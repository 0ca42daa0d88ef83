"""All the singular values of a matrix."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import auto_sharded
from jaxbounds.linalg._decompose import svd_of_tall, svd_values
from jaxbounds.linalg._matrices import as_matrices, over_batch, rescale
from jaxbounds.linalg._products import matmul


@jax.jit
@auto_sharded
def singular_values(w: ArrayLike) -> jax.Array:
    """Computes the singular values σ₁ ≥ σ₂ ≥ … of W = Σ σᵢ·uᵢ·vᵢᵀ.

    They come from an SVD of W itself, so each is accurate to a small multiple of eps·σ₁. The derivative of σᵢ is
    uᵢ·vᵢᵀ, and 0 where σᵢ is 0; it is finite at repeated values. Higher derivatives hold the vectors constant.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.

    Returns:
        The values, of shape `[..., min(rows, columns)]`: float64 for float64 input, otherwise float32. A matrix that
        holds NaN or infinity gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(linalg.singular_values(jnp.array([[0.0, 1.0], [-3.0, 0.0]])))
        [3. 1.]

    References:
        Golub and Van Loan, Matrix Computations, 2013.
    """
    w = as_matrices(w)
    if w.size == 0:
        return jnp.zeros((*w.shape[:-2], min(w.shape[-2:])), w.dtype)
    # LAPACK is faster on tall matrices.
    return _spectrum(w if w.shape[-2] >= w.shape[-1] else w.mT)


def _values(w: jax.Array) -> jax.Array:
    entries, scale = rescale(w)
    return scale[..., None] * svd_values(entries)


def _decomposition(w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    entries, scale = rescale(w)
    left, values, right = svd_of_tall(entries)
    return left, scale[..., None] * values, right


@jax.custom_jvp
def _spectrum(w: jax.Array) -> jax.Array:
    return over_batch(_values)(w)


@_spectrum.defjvp
def _spectrum_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (w,), (tangent,) = primals, tangents
    left, values, right = over_batch(_decomposition)(lax.stop_gradient(w))
    return _spectrum(w), jnp.sum(left * matmul(tangent, right.mT), axis=-2) * jnp.sign(values)
