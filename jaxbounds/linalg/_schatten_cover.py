"""Covering numbers of linear maps that split into a head of low rank and a small tail.

bounds/_ledent.py proves the covers, and docs/papers/ledent-2025.md defines w, τ, F and O. In a Schatten ball of radius
S, σ_j ≤ S·j^{−1/p} and F² ≤ S^p·τ^{2−p}. Steps 2 and 3 of that proof with these limits, at the best cut, give
`schatten_log_covering_number`.

Rounding, with u = 2⁻²⁴. The fineness f is the inputs' norm over the error allowed. `log_cover_sizes` takes a floor of
4·w·(F·f)², and compares τ·f·√O with ½. Both jump, so an error of any size could lose a whole step. The fineness f is
therefore raised beforehand. The test adds three logarithms, of which ln(4w) and ln √O are at most 22 each, and a floor
that matters is below e⁶⁰. So three additions and one exponential err by at most (3·104 + 2)u, which is within the 64
units, or 512u, that are allowed. `bounds.rank_sparse` allows 256 units: those 64, and 192 for the measured input norm
(a sum, 160u) and for the constants ln 2L and ln ε (at most 21 each).

The size of a cover is then a sum of two products, with a softplus in each. Their arguments were raised already, and the
dozen operations that remain err by less than the 1e-5, or 167u, that `schatten_log_covering_number` adds.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import (
    as_float,
    checked_number,
    jit_in_jax,
    precise,
    rounding_allowance,
    safe_log,
    stop_gradient,
    whole_number,
    xp,
)

# e^60 steps cost more than counting the parameters of any matrix, so a count capped there is never the one used.
_LOG_MOST_STEPS = 60.0
# In 8u and as a share: the module's docstring derives both.
_FINENESS_ERROR, _SIZE_ERROR = 64, 1e-5


@jit_in_jax()
def log_cover_sizes(
    sizes: Any, cut: Any, log_top: jax.Array, log_next: jax.Array, log_tail: jax.Array, log_fineness: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Counts the matrices needed to stand in for all those with a given spectrum. The arguments broadcast.

    Args:
      sizes: Five numbers: the rows; the columns; the positions of an example at which the matrix is applied; how many
        outputs add up to the error (1 for an ℓ∞ cover); and ln of the number of things that a perceptron step can do.
      cut: The rank of the head.
      log_top: ln of a bound on σ₁.
      log_next: The same for σ_{cut+1}.
      log_tail: The same for (Σ_{j>cut} σ_j²)^{1/2}.
      log_fineness: ln of the inputs' norm over the error allowed. A floor and a threshold depend on it, so raise it by
        `rounding_allowance(…, 64)`.

    Returns:
      ln of the sizes of two covers: one of head and tail apart, and one of all the entries at once.
    """
    rows, columns, positions, width, log_choices = sizes
    log_reach = log_fineness + xp.log(positions) / 2
    head = (rows + columns) * precise(cut) * xp.logaddexp(0, math.log(8) + log_top + log_reach)
    whole = rows * columns * xp.logaddexp(0, math.log(2) + log_top + log_reach)
    steps = xp.exp(xp.minimum(xp.log(4 * width) + 2 * (log_tail + log_fineness), _LOG_MOST_STEPS))
    steps = stop_gradient(xp.floor(steps)) + (steps - stop_gradient(steps))
    negligible = log_next + log_reach <= -math.log(2)
    return head + xp.where(negligible, 0, steps) * log_choices, whole


def schatten_log_covering_number(
    norm: ArrayLike, p: float, shape: tuple[int, int], *, epsilon: ArrayLike, examples: int, input_norm: ArrayLike = 1.0
) -> jax.Array:
    """Bounds ln of the covering number of the maps x ↦ A·x with ‖A‖_{S_p} ≤ norm, with every constant kept.

    For any `examples` inputs of ℓ₂ norm at most B there is a set of matrices of this log-size, one of which matches
    A to within ε in every output on every input. Up to logarithms it is at most
    (m+d)^{2/(p+2)}·min(m, d)^{p/(p+2)}·(norm·B/ε)^{2p/(p+2)}. Mark: derived, following the paper's proof.

    Args:
        norm: The radius of the Schatten ball.
        p: A number in (0, 2]; static under `jit`.
        shape: (m, d), the numbers of outputs and of inputs.
        epsilon: The error allowed, ε > 0.
        examples: The number of inputs.
        input_norm: B.

    Returns:
        An array of the shape to which `norm`, `epsilon` and `input_norm` broadcast; NaN where one is out of range.

    Examples:
        >>> from jaxbounds import linalg
        >>> sizes = [linalg.schatten_log_covering_number(1.0, p, (99, 99), epsilon=0.01, examples=999) for p in (1, 2)]
        >>> print(sizes[0] < sizes[1])
        True

    References:
        Ledent, Alves, Lei, Generalization bounds for rank-sparse neural networks, 2025.
    """
    if len(shape) != 2:
        raise ValueError(f"shape must be (outputs, inputs), not {shape!r}")
    counts = [*(whole_number("shape", side, 1) for side in shape), whole_number("examples", examples, 1)]
    norm, epsilon, input_norm = jnp.broadcast_arrays(*map(as_float, (norm, epsilon, input_norm)))
    return _schatten_cover(norm, epsilon, input_norm, checked_number("p", p, "(0, 2]"), *counts)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _schatten_cover(
    norm: jax.Array, epsilon: jax.Array, input_norm: jax.Array, p: float, rows: int, columns: int, examples: int
) -> jax.Array:
    sizes = (float(rows), float(columns), 1.0, 1.0, math.log(2 * examples * rows + 1))
    # In the unit ball σ_j ≤ j^{−1/p}, and the squares from σ_j on add up to at most σ_j^{2−p}.
    envelope = -np.log(np.arange(1, min(rows, columns) + 1)) / p
    tails = np.minimum(np.logaddexp.accumulate(2 * envelope[::-1])[::-1], (2 - p) * envelope) / 2
    log_next, log_tail = (jnp.asarray(np.append(logs, -np.inf), norm.dtype) for logs in (envelope, tails))
    cuts = jnp.arange(len(log_next), dtype=norm.dtype)

    def best(logs: jax.Array) -> jax.Array:
        log_fineness = logs.sum() + rounding_allowance(logs, _FINENESS_ERROR)
        split, whole = log_cover_sizes(sizes, cuts, jnp.zeros((), norm.dtype), log_next, log_tail, log_fineness)
        return jnp.minimum(split.min(), whole) * (1 + _SIZE_ERROR)

    logs = jnp.stack([safe_log(norm), safe_log(input_norm), -safe_log(epsilon)], -1)
    return jnp.where(epsilon > 0, jax.vmap(best)(logs.reshape(-1, 3)).reshape(norm.shape), jnp.nan)
