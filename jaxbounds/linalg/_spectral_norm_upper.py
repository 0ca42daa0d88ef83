"""An upper bound on the largest singular value, checked by a Cholesky factorization or by squaring.

Let G be the n × n Gram matrix, t the checked guess at ‖W‖₂², and u the unit roundoff. Let d be the number of terms in
the longest sum. That is the longer side of W, but never much more than 4,096, because longer sums are added in pieces.
Forming G errs by at most d·u·trace(G), and the factorization by at most (n + 2)·u·trace(t·I − G). Together that is
about d·n·u·t.

That allowance is paid in full in float64, and in float32 for d·n up to about 18,000 (128 × 128, or 10 × 1,800). It is
then proved, for IEEE arithmetic and conventional products and factorization. A larger float32 matrix pays 1.1e-3 of t,
or (d + n)·u if that is more, which assumes that the errors of different entries do not all align. Above n ≈ 12,000 that
can take the bound past 1e-3.

With `proved`, the worst case is worked out from the numbers that were really added. The computed factor L of t·I − G
errs in each entry of L·Lᵀ by at most (n + 4)·u times that entry of |L|·|L|ᵀ. The norm of this matrix is at most its
largest row sum r, and at most n·t. So

    ‖W‖₂² ≤ t + u·(d·trace(G) + (n + 4)·min(r, n·t) + (2√n + 16)·t),

where the last term covers the conversion to floats and the scalar steps. The code raises u by 1% and divides it by
1 − 4(d + n)·u, for the terms of second order. A convolution gets this check at each frequency, in place of repeated
squaring.

The proof holds for any order of summation. It also holds where tiny results are flushed to zero, since the matrix is
rescaled so that t ≥ 1. A float64 entry that JAX's conversion to float32 turns into zero counts as zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxbounds._base import any_in_jax, auto_sharded, device_error, xp
from jaxbounds.linalg._loops import while_loop
from jaxbounds.linalg._matrices import as_matrices, magnitude_bits, over_batch, rescale, schedule
from jaxbounds.linalg._powers import by_size, ceiling_by_squaring
from jaxbounds.linalg._products import apply, apply_transposed, gram, gram_roundings
from jaxbounds.linalg._spectral_norm import GROUP_BYTES, top_of_gram, with_norm_derivative

# The share of the squared norm that may be spent on worst-case rounding.
_ROUNDING_BUDGET = 1.1e-3


@functools.partial(jax.jit, static_argnames="proved")
@auto_sharded
def spectral_norm_upper(w: ArrayLike, *, proved: bool = False) -> jax.Array:
    """Bounds the largest singular value from above: ‖W‖₂ ≤ result ≤ (1 + 1e-3)·‖W‖₂.

    ‖W‖₂² < t exactly when t·I − W·Wᵀ has a Cholesky factorization. An estimate proposes t, the factorization checks it,
    and an allowance for rounding is added, so a poor estimate costs time but cannot make the result too low. An
    accelerator squares W·Wᵀ instead, up to a side of 1,024. The allowance covers the worst case in float64, and in
    float32 up to about 100 × 100; for larger float32 matrices it assumes that rounding errors do not all align. The
    derivative is that of `spectral_norm`.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.
        proved: Cover the worst case of rounding at every size. On a large float32 matrix the result is then a few
            tenths of a percent above the norm, or a few percent if thousands of its singular values are large.

    Returns:
        The bounds, of shape `[...]`: float64 for float64 input, otherwise float32. A matrix that holds NaN or infinity
        gives NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(5 <= linalg.spectral_norm_upper(jnp.array([[3.0, 0.0], [4.0, 0.0]])) <= 5.005)
        True

    References:
        Rump, Verification of positive definiteness, 2006. Higham, Accuracy and Stability of Numerical Algorithms, 2002.
    """
    w = as_matrices(w)
    return _upper(bool(proved))(w) if w.size else jnp.zeros(w.shape[:-2], w.dtype)


@functools.cache
def _upper(proved: bool) -> Callable[[jax.Array], jax.Array]:
    return with_norm_derivative(over_batch(functools.partial(checked_norm, proved=proved), group_bytes=GROUP_BYTES))


@functools.partial(jax.jit, static_argnames=("proved", "always_squared"))
def checked_norm(w: jax.Array, *, proved: bool, always_squared: bool = False) -> jax.Array:
    """`spectral_norm_upper` of all the matrices in step."""
    entries, scale = rescale(w)
    matrix, depth = gram(entries), gram_roundings(max(w.shape[-2:]))

    def by_cholesky() -> jax.Array:
        square = schedule(eigenvalue_ceiling, matrix, top_of_gram(matrix)[0])
        if proved:
            return square + schedule(functools.partial(worst_rounding, depth=depth), matrix, square)
        return square * (1 + rounding_allowance(w.shape[-2], w.shape[-1], w.dtype))

    by_squaring = functools.partial(ceiling_by_squaring, matrix, depth, proved=proved)
    bound = scale * jnp.sqrt(by_squaring() if always_squared else by_size(matrix.shape[-1], by_cholesky, by_squaring))
    # Where roots and quotients are inexact, they are at least 16 times as good as the logarithm.
    bound *= 1 + device_error().astype(w.dtype) / 4
    if proved:
        # `device_error` lets a root pass that is off by up to 8 units in the last place.
        bound *= 1 + 8 * float(jnp.finfo(w.dtype).eps)
    # Devices read subnormal entries as zero, so add the largest norm that these could have.
    nonzero = jnp.max(magnitude_bits(w), axis=(-2, -1)) > 0
    unseen = 2 * math.sqrt(math.prod(w.shape[-2:])) * float(jnp.finfo(w.dtype).tiny)
    return bound + unseen * nonzero.astype(w.dtype)


def eigenvalue_ceiling(matrix: Any, estimate: Any, dtype: DTypeLike | None = None) -> Any:
    """A t for which t·I − G has a Cholesky factorization, close to the least such t whatever the estimate.

    The first trial is just above the estimate. If that is refused, bisection goes on up to G's trace, which needs no
    check. How close it gets depends on `dtype`, which is by default that of G.
    """
    slack = 2.5e-4 if (matrix.dtype if dtype is None else dtype) == jnp.float32 else 1e-7
    diagonal = xp.diagonal(matrix, axis1=-2, axis2=-1)
    Search = tuple[jax.Array, jax.Array, jax.Array]

    def is_open(search: Search) -> jax.Array:
        low, high, _ = search
        return high > low * (1 + 1.5 * slack)

    def check(search: Search) -> Search:
        low, high, trial = search
        accepted = _has_factor(matrix, trial)
        low = xp.where(is_open(search) & ~accepted, trial, low)
        high = xp.where(is_open(search) & accepted, trial, high)
        return low, high, xp.sqrt(low * high)

    low = xp.fmax(estimate, diagonal.max(-1))
    return while_loop(lambda search: is_open(search).any(), check, (low, diagonal.sum(-1), low * (1 + slack)))[1]


def _has_factor(matrix: Any, shift: Any) -> Any:
    if any_in_jax([matrix]):
        return jnp.all(jnp.diagonal(_factor(matrix, shift), axis1=-2, axis2=-1) > 0, axis=-1)
    shifted = -matrix
    shifted.flat[:: len(matrix) + 1] += shift
    try:
        return np.linalg.cholesky(shifted.T)[-1, -1] > 0
    except np.linalg.LinAlgError:
        return np.False_


def _factor(matrix: jax.Array, shift: jax.Array) -> jax.Array:
    """The Cholesky factor of shift·I − G, or NaN."""
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=bool), matrix.shape)
    # LAPACK's layout is the transpose of ours, so this saves a copy.
    return lax.linalg.cholesky((jnp.where(identity, shift[..., None, None], 0) - matrix).mT, symmetrize_input=False)


def worst_rounding(matrix: jax.Array, ceiling: jax.Array, *, depth: int) -> jax.Array:
    """The most by which ‖W‖₂² can exceed `eigenvalue_ceiling`, from the sizes of what was really added up.

    The factorization L·Lᵀ errs by at most (n + 4)·u·|L|·|L|ᵀ, whose norm is at most its largest row sum, and at most
    its trace. The other terms are those of `rounding_allowance`.
    """
    side, roundoff = matrix.shape[-1], float(jnp.finfo(matrix.dtype).eps) / 2
    sizes = jnp.abs(_factor(matrix, ceiling))
    row_sums = apply(sizes, apply_transposed(sizes, jnp.ones_like(sizes[..., 0])))
    # If the ceiling is the trace of G, there may be no factor.
    factored = jnp.where(jnp.isfinite(row_sums).all(-1), jnp.minimum(row_sums.max(-1), side * ceiling), side * ceiling)
    trace = jnp.trace(matrix, axis1=-2, axis2=-1)
    # The divisor covers terms of second order, and the rounding of these sums themselves.
    unit = 1.01 * roundoff / max(1 - 4 * (depth + side) * roundoff, roundoff)
    return unit * (depth * trace + (side + 4) * factored + (2 * math.sqrt(side) + 16) * ceiling)


def rounding_allowance(rows: int, columns: int, dtype: DTypeLike) -> float:
    """The relative amount by which rounding may have left the checked t below ‖W‖₂².

    With sums of depth d and unit roundoff u, the n × n Gram matrix G is off by at most d·u·trace(G), and the
    factorization by (n + 2)·u·trace(t·I − G). The two traces add up to n·t. Converting W to floats costs 2·√n·u·t, and
    the scalar steps less than 16·u·t.
    """
    short, long = sorted((rows, columns))
    depth = max(gram_roundings(long), short)
    roundoff = float(jnp.finfo(dtype).eps) / 2
    worst = 1.01 * ((depth + 4) * short + 16) * roundoff
    # Without the factor n, which needs the errors of all the entries to align against the signs of W.
    return min(worst, max(_ROUNDING_BUDGET, (depth + short) * roundoff))
