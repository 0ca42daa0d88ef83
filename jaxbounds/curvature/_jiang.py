"""The measures of Jiang et al. (2020), as one set of columns."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbounds import measures
from jaxbounds.curvature._door import Observed
from jaxbounds.curvature._flatness import EPSILON, flatness
from jaxbounds.curvature._objective import Trainable
from jaxbounds.extend import (
    Measure,
    Reference,
    Sample,
    Status,
    Weights,
    flag,
    formula,
    log_norm,
    log_sum,
    measure,
    require,
    safe_log,
)
from jaxbounds.margins import Loss


@formula(name="jiang")
def jiang(
    weights: Weights, sample: Sample, x: Any, y: Any, *, reference: Reference = None, loss: Loss | None = None
) -> dict[str, Measure]:
    """The measures of Jiang et al. 2020, each as √(value/n), as the code of Dziugaite et al. 2020 reports them.

    γ is the ⌊n/10⌋-th smallest margin, and those that use it are flagged if it is not positive. A_i is a filter matrix,
    s_i its largest singular value, and Δ_i its distance from the reference. S = Π s_i², F = Π ‖A_i‖_F², and L counts
    the matrices. w holds the N trainable weights, and σ is that of `flatness`, plain or relative, with ε = 0.001.

    - `inverse_margin`: 1/γ².
    - `spectral_product`, `frobenius_product`, `path_norm`: S; F; the squared ℓ₂ path norm, where the net has gains.
    - `spectral_sum`, `frobenius_sum`: L·S^{1/L}; L·F^{1/L}.
    - Those five with `_over_margin`: the same, with S, F or the path norm divided by γ².
    - `stable_ranks`, `frobenius_norms`: Σ ‖A_i‖_F²/s_i²; Σ ‖A_i‖_F².
    - `spectral_distance`, `frobenius_distance`: Σ ‖Δ_i‖₂²; Σ ‖Δ_i‖_F².
    - `spectral_main`, `spectral_main_from_reference`: S/γ² times Σ ‖A_i‖_F²/s_i², or times Σ ‖Δ_i‖_F²/s_i².
    - `flatness`, `relative_flatness`: 1/σ².
    - `pac_bayes`, `pac_bayes_from_reference`: ‖r‖²/4σ² + ln(n/σ) + 10, for r = w or r = w − w⁰.
    - `relative_pac_bayes`, `relative_pac_bayes_from_reference`:
      ¼·Σ_j ln[(ε² + (σ² + 1)‖r‖²/N)/(ε² + σ²(w_j − w⁰_j)²)] + ln(n/σ) + 10.

    For regression those with γ are left out. The variants that take a convolution's norm by FFT are not in the set;
    `measures.lipschitz` has the true operator norms.
    """
    plain, over_margin = _of_norms(weights, reference)
    found: dict[str, tuple[jax.Array, Any]] = {name: (log, 0) for name, log in plain.items()}
    if sample.margins is not None:
        margins = jnp.sort(sample.margins.ravel())
        margin = margins[jnp.maximum(jnp.sum(~jnp.isnan(margins)) // 10 - 1, 0)]
        status = flag(~(margin > 0), Status.NO_POSITIVE_MARGIN)
        found |= {name: (log, status) for name, log in over_margin(2 * safe_log(margin)).items()}
    found |= _of_noise(
        weights,
        reference,
        sample,
        functools.partial(flatness, weights.net, weights.params, x, Observed(y, sample), loss=loss),
    )
    return {
        name: measure(log_value=(log - sample.log_draws) / 2, status=status, mark="restated")
        for name, (log, status) in found.items()
    }


def _of_norms(weights: Weights, reference: Weights | None) -> tuple[dict[str, jax.Array], Callable[..., Any]]:
    """Logarithms: those that need no margin, and a function from ln γ² to the others."""
    offset = weights.minus(reference)
    matrices = jnp.array([i for i, layer in enumerate(weights.layers) if layer.kind != "diagonal" and not layer.frozen])
    require(len(matrices), "a layer with a matrix", "the net has none")
    spectral, offset_spectral = (2 * safe_log(each.singular_values[matrices, 0]) for each in (weights, offset))
    frobenius, offset_frobenius = (2 * each.log_group_norms(2, 2)[matrices] for each in (weights, offset))
    depth, ranks = len(matrices), log_sum(frobenius - spectral)

    def products(divisor: Any, suffix: str) -> dict[str, jax.Array]:
        logs = {"spectral": spectral.sum() - divisor, "frobenius": frobenius.sum() - divisor}
        sums = {f"{name}_sum{suffix}": math.log(depth) + log / depth for name, log in logs.items()}
        paths = {f"path_norm{suffix}": path - divisor} if weights.net._graph.has_gains else {}
        return {f"{name}_product{suffix}": log for name, log in logs.items()} | sums | paths

    def over_margin(square: jax.Array) -> dict[str, jax.Array]:
        main = spectral.sum() - square
        from_reference = main + log_sum(offset_frobenius - spectral)
        others = {"spectral_main": main + ranks, "spectral_main_from_reference": from_reference}
        return {"inverse_margin": -square, **products(square, "_over_margin"), **others}

    path = 2 * measures.path_norm(weights.net, weights, p=2).log_value if weights.net._graph.has_gains else 0
    sums = {"stable_ranks": ranks, "frobenius_norms": log_sum(frobenius)}
    distances = {"spectral_distance": log_sum(offset_spectral), "frobenius_distance": log_sum(offset_frobenius)}
    return products(0, "") | sums | distances, over_margin


def _of_noise(
    weights: Weights, reference: Weights | None, sample: Sample, flatness_of: Callable[..., Any]
) -> dict[str, tuple[jax.Array, Any]]:
    def vector(each: Weights) -> jax.Array:
        return Trainable(each.net, each.net._graph.layout.match(each.params)).weights

    ours = vector(weights)
    # The identity is no vector of weights, so it counts as zero here.
    moved = ours - vector(reference) if reference and reference._kernels.leaves else ours
    plain, relative = flatness_of(), flatness_of(relative=True)
    found = {"flatness": (2 * jnp.log(plain.value), plain.status)}
    found["relative_flatness"] = 2 * jnp.log(relative.value), relative.status
    for suffix, centre in (("", ours), ("_from_reference", moved)):
        square, sigma = jnp.exp(2 * log_norm(centre)), 1 / relative.value
        prior = EPSILON**2 + (sigma**2 + 1) * square / ours.size
        divergences = square * plain.value**2 / 4, jnp.log(prior / (EPSILON**2 + (sigma * moved) ** 2)).sum() / 4
        for name, divergence, flat in zip(
            ("pac_bayes", "relative_pac_bayes"), divergences, (plain, relative), strict=True
        ):
            found[name + suffix] = jnp.log(divergence + sample.log_draws + jnp.log(flat.value) + 10), flat.status
    return found
