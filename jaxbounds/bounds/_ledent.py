"""A rank-sparse bound with every constant kept, after the proof of Ledent, Alves and Lei (2025).

Proof, in the notation of docs/papers/ledent-2025.md. Fix γ, the cuts, and limits on σ, τ, F, the operator norms and the
biases' norms. Cover the layers in execution order, each on the inputs that the approximations before it produce.
Project those inputs onto the ball that holds the true ones: they get no further from the truth, and their patches have
norm at most c.

1. Errors add up. If each layer is matched to e on every example, the logits move by at most Σ Q_i·e_i = εγ/2. The ramp
   loss is 2/γ-Lipschitz in ℓ∞, so it moves by at most ε. A layer that gives the logits needs matching in ℓ∞ only.
2. The head is a product of an m × r factor of norm 1 and an r × d factor of norm σ. A ball in k dimensions has a cover
   of (1 + 2/ρ)^k points at relative precision ρ. Taking ρ = η/2σ for both factors matches the head to η in operator
   norm, which moves the O outputs by at most η·c·√O. Put that equal to e/2. Covering all m·d entries at once, to e,
   gives the other branch of H.
3. The tail can be replaced by 0 if τ·c·√O ≤ e/2. Otherwise it is a vector of norm F whose n·O·m outputs are inner
   products with vectors of norm at most c. Start from 0, and while some output is off by more than κ = e/(2√w), step
   κ/c² times its vector towards the tail. Each step lowers the squared distance by at least κ²/c², so there are at most
   t. A step is one of 2nOm signed vectors, or nothing.
4. From a cover to the risk. For losses in [0, 1], Massart's lemma bounds the empirical Rademacher complexity by
   ε + √(ΣH/2n), for every ε at once. McDiarmid's inequality gives the last term.
5. Paying for what was measured. Each limit, and γ, is rounded to a power 1.01^j and adds ln(1.5(|j|+1)(|j|+2)) to U;
   each cut adds ln(r_i + 1). These are the weights of a union bound over all the classes.

In floating point, operator norms are upper bounds, each σ_j is raised by max(m, d, 16)·eps·σ₁ for the SVD's error, and
c/e is raised before the floor and the threshold are applied.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds.extend import (
    Bound,
    Delta,
    Layer,
    Margin,
    Reference,
    Sample,
    Union,
    Weights,
    biased_singular_values,
    gains,
    host_formula,
    log_add,
    log_cover_sizes,
    log_radii,
    operations,
    outline,
    require,
    require_gains,
    rounding_allowance,
    safe_log,
    stop_gradient,
    xp,
)

SOURCE = "Ledent, Alves, Lei 2025, arXiv 2510.21945"

_LOG_EPSILONS = -math.log(2) * np.arange(1, 31)
# In eps·σ₁, as is the longer side, which stands for an SVD's error if it is more. docs/norms.md has the assumption.
_LEAST_SVD_ERROR = 16
# In 8u: the 64 that `log_cover_sizes` needs, and three times that for the measured B and for ln 2L and ln ε.
_FINENESS_ERROR = 256


@host_formula("bounds.rank_sparse")
def rank_sparse(
    weights: Weights, sample: Sample, *, margin: Margin = None, delta: Delta = 0.05, reference: Reference = None
) -> Bound:
    """Bounds the test error by the layers' Schatten norms, which favour low rank, after Ledent 2025.

    test error ≤ R̂_γ + 2·(ε + √(Σ_i H_i/2n)) + 3·√((ln(1/δ) + U)/2n), with probability 1 − δ.

    H_i is ln of the size of a cover of layer i. The SVD of A_i − M_i, with the bias as one more column, is cut in
    two: the head is covered by counting its parameters and the tail by its Frobenius norm, unless counting all the
    parameters is cheaper. The cuts and the scale ε are searched. Norms enter through logarithms alone, except the
    tail's, so the bound is below 1 once n is well above the heads' parameter count. Every measured number is rounded
    and paid for in U, so γ and the checkpoint may be chosen after training. Mark: derived, following the paper's proof.

    Args:
      net: The result of `trace`. Its layers are dense or ungrouped convolutions.

    Returns:
      A `Bound`. Its terms hold `epsilon`, and each layer's `entropy` H_i and `head_rank`, which is the full rank
      where all the parameters were counted.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.tile(jnp.eye(2), (50_000, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> sample = jb.observe(net, params, x, x.argmax(1))
      >>> print(f"{jb.bounds.rank_sparse(net, params, sample).value:.2f}")
      0.06

    References:
      Ledent, Alves, Lei, Generalization bounds for rank-sparse neural networks, 2025.
    """
    net, union, layers, n = weights.net, Union(sample, delta), outline(weights.net), sample.draws
    require_gains(net)
    for layer in layers:
        _require_one_matrix(layer)
    biased = np.array([layer.bias is not None for layer in layers])
    log_margin = union.round_down(safe_log(margin))
    log_norms = union.round_up(safe_log(weights.upper_norms))
    log_biases = union.round_up(weights.log_bias_norms(2), where=biased)

    log_gain_after = gains(net, log_norms).after
    log_radius = log_radii(net, log_norms, log_biases, sample.log_max_input_norm, 1)
    log_radius = xp.where(biased, log_add(log_radius, xp.zeros_like(log_radius), power=2), log_radius)
    # c_i/e_i at ε = 1, raised so that rounding cannot carry a count of steps below a floor or a threshold.
    log_fineness = math.log(2 * len(layers)) + log_radius + log_gain_after - log_margin
    summed = xp.hstack([log_norms, log_radius, log_gain_after, log_margin, sample.log_max_input_norm])
    log_fineness += rounding_allowance(summed, _FINENESS_ERROR + 1 + len(layers) + len(operations(net)))

    sizes = layer_sizes(layers, n).astype(log_norms.dtype)
    full_rank = sizes[:2].min(0).astype(np.int32)
    log_nexts, log_tails = _log_tails(biased_singular_values(weights.minus(reference)), sizes, full_rank, weights.dtype)
    log_top = union.round_up(log_nexts[:, 0])
    union.add(float(np.log(full_rank + 1).sum()))
    fixed = stop_gradient((log_top, log_nexts, log_tails, log_fineness, union.cost - xp.log(delta)))
    log_epsilon, cut = _search(sizes, full_rank, n, *fixed)

    # The search only proposes: the bound is computed afresh from the numbers that are rounded and paid for here.
    log_next, log_tail = (
        union.round_up(xp.take_along_axis(logs, cut[:, None], 1)[:, 0], where=cut < full_rank)
        for logs in (log_nexts, log_tails)
    )
    log_fineness = log_fineness - log_epsilon
    split, whole = log_cover_sizes(sizes, cut.astype(log_top.dtype), log_top, log_next, log_tail, log_fineness)
    entropy = xp.minimum(split, whole)
    log_capacity = math.log(2) + log_add(log_epsilon, (safe_log(entropy.sum()) - math.log(2 * n)) / 2)
    terms = {
        "epsilon": xp.exp(log_epsilon),
        "head_rank": xp.where(split < whole, cut, full_rank),
        "entropy": entropy,
        "log_spectral_norm": log_norms,
        "log_input_radius": log_radius,
        "log_gain_after": log_gain_after,
    }
    return union.bound(log_capacity, xp.exp(log_margin), terms=terms, source=f"{SOURCE}, after its proof")


def _require_one_matrix(layer: Layer) -> None:
    faults = {
        "is a per-channel scale that could not be folded into a layer before it": layer.kind == "diagonal",
        f"is a convolution with {layer.groups} groups": layer.groups > 1,
        "has a kernel that wraps round its input, so that one patch reads an input twice": layer.reads_twice,
    }
    for fault, found in faults.items():
        hypothesis = "each layer to be one matrix applied to patches of distinct inputs"
        require(not found, hypothesis, f"layer '{layer.name}' {fault}. bounds.spectral_margin covers such layers.")


def layer_sizes(layers: Sequence[Layer], examples: int) -> np.ndarray:
    """The five sizes that `log_cover_sizes` takes, [5, layers]."""

    def sizes(layer: Layer) -> tuple[float, ...]:
        outputs, columns = layer.units * layer.positions, layer.fan_in + (layer.bias is not None)
        width = 1 if layer.gives_logits else outputs
        return layer.units, columns, layer.positions, width, math.log(2 * examples * outputs + 1)

    return np.array([sizes(layer) for layer in layers]).T


def _log_tails(values: jax.Array, sizes: np.ndarray, full_rank: np.ndarray, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Upper bounds of ln σ_{r+1} and ln (Σ_{j>r} σ_j²)^{1/2} at each cut r, [layers, cuts]; −inf at full rank."""
    top = values[:, :1]
    error = np.maximum(sizes[:2].max(0), _LEAST_SVD_ERROR) * float(np.finfo(dtype).eps)
    relative = xp.pad(values / xp.where(top == 0, 1, top), ((0, 0), (0, 1))) + error[:, None]
    relative = xp.where(np.arange(relative.shape[1]) < full_rank[:, None], relative, 0)
    squares = xp.cumsum(xp.square(relative)[:, ::-1], 1)[:, ::-1]
    return safe_log(top) + safe_log(relative), safe_log(top) + safe_log(squares) / 2


def _search(
    sizes: np.ndarray,
    full_rank: np.ndarray,
    examples: int,
    log_top: jax.Array,
    log_nexts: jax.Array,
    log_tails: jax.Array,
    log_fineness: jax.Array,
    paid: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """ln of the ε with the smallest gap, and each layer's smallest cut that minimises its cover at that ε."""
    cuts = np.arange(log_nexts.shape[1], dtype=np.int32)[None]
    has_tail = cuts < full_rank[:, None]
    rounded, costs = Union.quote(xp.stack([log_nexts, log_tails]))
    log_nexts, log_tails = xp.where(has_tail[None], rounded, -np.inf)
    log_epsilons = _LOG_EPSILONS.astype(log_top.dtype)
    # For each ε, each layer and each cut.
    fineness = log_fineness[None, :, None] - log_epsilons[:, None, None]
    spectra = cuts[None].astype(log_top.dtype), log_top[None, :, None], log_nexts[None], log_tails[None]
    covers = log_cover_sizes(sizes[:, None, :, None], *spectra, fineness)
    entropies = xp.where((cuts <= full_rank[:, None])[None], xp.minimum(*covers), np.inf)
    best_cuts = xp.argmin(entropies, 2).astype(np.int32)
    cost = paid + xp.take_along_axis(xp.where(has_tail, costs.sum(0), 0), best_cuts.T, 1).sum(0)
    roots = 2 * xp.sqrt(entropies.min(2).sum(1)) + 3 * xp.sqrt(cost)
    best = xp.argmin(2 * np.exp(log_epsilons) + roots / math.sqrt(2 * examples))
    return xp.take(log_epsilons, best), best_cuts[best]
