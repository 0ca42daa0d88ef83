"""The shape of the layers' spectra, after Martin, Peng and Mahoney (2021)."""

import jax

from jaxbounds.extend import (
    Measure,
    Weights,
    host_formula,
    measure,
    outline,
    require,
    xp,
)

_SOURCE = "Martin, Peng, Mahoney 2021, as WeightWatcher computes it"


@host_formula("measures.power_law_exponent")
def power_law_exponent(weights: Weights) -> Measure:
    """Measures how heavy-tailed the spectra are: the mean over layers of `linalg.power_law_exponent`. Mark: restated.

    A layer with fewer than ten eigenvalues above 1e-5 has no exponent, and is left out of the mean. A convolution's
    spectrum pools those of its taps' matrices, each times √(taps/2). If no layer has one, a table's cell is empty.

    Returns:
      A `Measure`. Its terms hold each layer's `exponent`, or NaN, and the Kolmogorov–Smirnov `distance` of its fit.
    """
    return _mean(weights, weights.power_laws.exponent)


@host_formula("measures.weighted_exponent")
def weighted_exponent(weights: Weights) -> Measure:
    """Compares networks by their spectra alone, as WeightWatcher does.

    The mean over layers of α·log₁₀ σ₁², which joins a spectrum's shape and its scale. Mark: restated.

    α and the layers that count are those of `power_law_exponent`. The value may be negative.
    """
    fits = weights.power_laws
    weighted = fits.exponent * 2 * xp.log10(fits.largest)
    return _mean(weights, weighted, weighted_exponent=weighted)


def _mean(weights: Weights, values: jax.Array, **terms: jax.Array) -> Measure:
    sizes = [layer.taps * min(layer.units, layer.fan_in // layer.taps) for layer in outline(weights.net)]
    require(max(sizes) >= 10, "a layer with at least ten singular values", f"the most that one has is {max(sizes)}")
    fits = weights.power_laws
    terms = {"exponent": fits.exponent, **terms, "distance": fits.distance}
    fitted = ~xp.isnan(values)
    mean = xp.where(fitted, values, 0).sum() / fitted.sum().astype(values.dtype)
    return measure(mean, terms=terms, source=_SOURCE, mark="restated")


@host_formula(mask_arrays=False)
def effective_ranks(weights: Weights) -> jax.Array:
    """Counts the directions that each layer really uses: exp of the entropy of σ_j/Σσ. It is 0 for a zero matrix.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.diag(jnp.array([2.0, 2.0, 0.0]))}
      >>> print(f"{jb.effective_ranks(jb.trace(lambda p, x: x @ p['w'], params, jnp.ones((1, 3))), params)[0]:.2f}")
      2.00

    References:
      Roy, Vetterli, The effective rank: a measure of effective dimensionality, 2007.
    """
    values = weights.singular_values
    scaled = values / xp.where(values[:, :1] == 0, 1, values[:, :1])
    shares = scaled / xp.maximum(scaled.sum(1, keepdims=True), 1)
    return xp.where(values[:, 0] == 0, 0, xp.exp(-(shares * xp.log(xp.where(shares == 0, 1, shares))).sum(1)))
