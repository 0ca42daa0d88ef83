"""The largest singular value: a fast estimate, and its derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import auto_sharded
from jaxbounds.linalg._lanczos import scramble, top_eigenpair
from jaxbounds.linalg._matrices import as_matrices, over_batch, rescale
from jaxbounds.linalg._powers import by_size, top_by_squaring
from jaxbounds.linalg._products import LONGEST_SUM, apply, apply_transposed, gram, unit

# Small enough to stay in a CPU's cache, large enough for XLA to share a product between threads.
GROUP_BYTES = 2 * 2**20


@jax.jit
@auto_sharded
def spectral_norm(w: ArrayLike) -> jax.Array:
    """Estimates the largest singular value, ‖W‖₂ = max ‖Wx‖ / ‖x‖, to a relative error of 1e-4.

    The estimate approaches the norm from below: where a guarantee is needed, use `spectral_norm_upper`. Its derivative
    is u·vᵀ for a top pair of singular vectors, and 0 at the zero matrix. Higher derivatives hold u and v constant.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.

    Returns:
        The norms, of shape `[...]`: float64 for float64 input, otherwise float32. A matrix that holds NaN or infinity
        gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(f"{linalg.spectral_norm(jnp.array([[3.0, 0.0], [4.0, 0.0]])):.4f}")
        5.0000

    References:
        Lanczos, An iteration method for the solution of the eigenvalue problem of linear differential and integral
        operators, 1950. Van Dorsselaer, Hochstenbach and van der Vorst, Computing probabilistic bounds for extreme
        eigenvalues of symmetric matrices with the Lanczos method, 2000.
    """
    w = as_matrices(w)
    return _estimate(w) if w.size else jnp.zeros(w.shape[:-2], w.dtype)


def with_norm_derivative(norm: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """Gives the derivative u·vᵀ to another way of computing the spectral norm."""
    wrapped = jax.custom_jvp(norm)

    @wrapped.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return wrapped(*primals), _estimate_jvp(primals, tangents)[1]

    return wrapped


def top_of_gram(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The top eigenpair of each Gram matrix."""
    return top_eigenpair(
        lambda x: apply_transposed(matrix, x), matrix.shape[-1], matrix.dtype, seed=matrix_seed(matrix)
    )


def matrix_seed(w: jax.Array) -> jax.Array:
    """A hash of each matrix. Seeding Lanczos with it leaves no fixed start vector for a matrix to be orthogonal to."""
    probe = scramble(jnp.arange(1, w.shape[-1] + 1, dtype=jnp.uint32)).astype(w.dtype)
    response = apply(w, jnp.broadcast_to(probe, (*w.shape[:-2], w.shape[-1])))
    bits = lax.bitcast_convert_type(response.astype(jnp.float32), jnp.uint32)
    return jnp.sum(scramble(bits), axis=-1, dtype=jnp.uint32)


@jax.jit
def _top_triplet(w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest singular value of each matrix, and its left and right singular vectors."""
    entries, scale = rescale(w)
    rows, columns = w.shape[-2:]
    there, back = (apply_transposed, apply) if rows <= columns else (apply, apply_transposed)
    short, long = sorted((rows, columns))

    def by_lanczos() -> tuple[jax.Array, jax.Array]:
        # The Gram matrix pays for itself when it is small, or when W is too long to be read again at every step.
        if short <= 64 or (short <= 1024 and long > 2 * LONGEST_SUM):
            return top_of_gram(gram(entries))
        return top_eigenpair(lambda x: back(entries, there(entries, x)), short, w.dtype, seed=matrix_seed(entries))

    square, near = by_size(short, by_lanczos, lambda: top_by_squaring(gram(entries)))
    far = unit(there(entries, near))
    left, right = (near, far) if rows <= columns else (far, near)
    return scale * jnp.sqrt(square), jnp.where(jnp.isnan(scale)[..., None], jnp.nan, left), right


@jax.custom_jvp
def _estimate(w: jax.Array) -> jax.Array:
    return over_batch(lambda w: _top_triplet(w)[0], group_bytes=GROUP_BYTES)(w)


@_estimate.defjvp
def _estimate_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (w,), (tangent,) = primals, tangents
    fixed = lax.stop_gradient(w)
    value, left, right = over_batch(_top_triplet, group_bytes=GROUP_BYTES)(fixed)

    def change(step: jax.Array) -> jax.Array:
        return jnp.sum(left * apply(step, right), axis=-1)

    # The added term is zero, but keeps the value differentiable for an enclosing derivative without a second search.
    return value + change(w - fixed), change(tangent)
