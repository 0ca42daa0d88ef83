"""The shape of a spectrum: the exponent of the power law in its tail, and its effective rank."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import as_float, auto_sharded, even_size, xp
from jaxbounds.linalg._singular_values import singular_values

# WeightWatcher's: eigenvalues up to this are dropped, and a fit needs so many.
_SMALLEST, FEWEST_VALUES = 1e-5, 10
_ENTRIES = 2**22
_TAILS_IN_CACHE = 32


class PowerLaw(NamedTuple):
    """The `exponent` α, the fitted tail's `smallest` and `largest` singular value, and the fit's `distance`."""

    exponent: jax.Array
    smallest: jax.Array
    largest: jax.Array
    distance: jax.Array


@jax.jit
def fit_power_law(values: ArrayLike) -> PowerLaw:
    """Fits a density ∝ λ^−α to the largest λ = σ² of one spectrum. All is NaN if too few values are large enough.

    Each value is tried as the tail's start, and the one whose fit has the least Kolmogorov–Smirnov distance is kept.
    """
    values = lax.stop_gradient(jnp.sort(as_float(values), descending=True))
    starts, size = jnp.arange(len(values), dtype=jnp.int32), even_size(len(values), _ENTRIES // len(values))
    return _best(values, *lax.map(functools.partial(_fit, values), starts, batch_size=size))


def host_power_law(values: np.ndarray) -> PowerLaw:
    """`fit_power_law` in NumPy and float64."""
    values = np.sort(np.asarray(values, np.float64))[::-1]
    if len(values) < FEWEST_VALUES:
        return PowerLaw(*np.full(len(PowerLaw._fields), np.nan))
    groups = np.array_split(np.arange(len(values))[:, None], math.ceil(len(values) / _TAILS_IN_CACHE))
    with np.errstate(all="ignore"):
        fits = [_fit(values[: lasts.max() + 1], lasts) for lasts in groups]
    return _best(values, *(np.concatenate(part).ravel() for part in zip(*fits, strict=True)))


def _fit(values: Any, last: Any) -> tuple[Any, Any]:
    """The exponent and the distance of the tail that ends at `last`, each along a last axis of length 1."""
    counts, count = np.arange(1, len(values) + 1, dtype=values.dtype), (last + 1).astype(values.dtype)
    tail = counts <= count
    logs = xp.where(tail, 2 * xp.log1p((values - values[last]) / values[last]), 0)
    total = logs.sum(-1, keepdims=True)
    gaps = xp.where(tail, abs(counts / count - xp.exp(-count / total * logs)), 0)
    usable = (values[last] > _SMALLEST**0.5) & (total > 0)
    return 1 + count / total, xp.where(usable, gaps.max(-1, keepdims=True), xp.inf)


def _best(values: Any, exponents: Any, distances: Any) -> PowerLaw:
    # The longest tail wins a tie.
    best = len(values) - 1 - xp.argmin(distances[::-1])
    parts = xp.stack([exponents.ravel()[best], values[best], values[0], distances.ravel()[best]])
    defined = ((values > _SMALLEST**0.5).sum() >= FEWEST_VALUES) & xp.isfinite(parts[-1]) & xp.isfinite(values).all()
    return PowerLaw(*xp.where(defined, parts, xp.nan))


@jax.jit
@auto_sharded
def power_law_exponent(w: ArrayLike) -> jax.Array:
    """Measures how heavy the tail of a matrix's spectrum is: the α of a density ∝ λ^−α fitted to its largest λ = σ².

    A smaller α is a heavier tail. The fit is WeightWatcher's. It drops the λ up to 1e-5, so it depends on the scale.

    Each remaining value is tried as the start x of the tail. The t values from x on give α = 1 + t/Σ ln(λ_j/x), and the
    start is kept whose fit has the least Kolmogorov–Smirnov distance from those values. WeightWatcher 0.7.7 switches to
    another estimator below 20 values, as in a head for ten classes, and this function does not.

    Args:
        w: Real matrices of shape `[..., rows, columns]`.

    Returns:
        α, of shape `[...]`. It is NaN where fewer than ten λ are left, or all are equal. Its gradient is 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxbounds import linalg
        >>> print(f"{linalg.power_law_exponent(jnp.diag(jnp.arange(1.0, 201) ** -0.25)):.1f}")
        3.0

    References:
        Martin, Peng and Mahoney, Predicting trends in the quality of state-of-the-art neural networks without access
        to training or testing data, 2021.
    """
    values = singular_values(w)
    if not values.size:
        return jnp.full(values.shape[:-1], jnp.nan, values.dtype)
    return lax.map(fit_power_law, values.reshape(-1, values.shape[-1])).exponent.reshape(values.shape[:-1])
