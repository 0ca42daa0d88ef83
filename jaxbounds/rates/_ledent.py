"""The rank-sparse rate of Ledent, Alves and Lei (2025).

A layer often reports p = 0, and the printed column break even says why. T(p)/T(0) is a positive power of the p-mean of
g·σ_j·√(w/(m+d)), and no p-mean is below the geometric mean. So no p helps unless that mean, the figure shown, is
below 1. Since g holds the other layers' norms, low rank is not enough: the norms must be small too.

A per-channel scale counts as a depthwise convolution, whose filter matrix has one column. Without biases or shifts,
`augmented` never raises the rate. With `collapse`, the terms of a plain product hold both sides of
Σσ^{2/L} ≤ (1/L)·Σ‖A_i‖_F², which ties weight decay to p = 2/L.
"""

import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxbounds.extend import (
    Measure,
    Positive,
    Reference,
    Sample,
    Status,
    Weights,
    end_to_end_singular_values,
    flag,
    host_formula,
    is_dense_chain,
    log_sum,
    measure,
    operations,
    outline,
    require,
    require_gains,
    safe_log,
    without_noise,
    xp,
)
from jaxbounds.rates._layers import filter_spectra, reach, shares

SOURCE = "Ledent, Alves, Lei 2025, arXiv 2510.21945"

_POWERS = [step / 20 for step in range(41)]


class _Matrices(NamedTuple):
    """What the rate needs of each matrix.

    Attributes:
      values: Singular values, padded with zeros.
      full_rank: The rank that the matrix can have.
      sides: m + d.
      spread: The dimension factor of T(p) is sides·spread^{1−θ}.
      log_gain: ln(g·γ).
    """

    values: jax.Array
    full_rank: np.ndarray
    sides: np.ndarray
    spread: np.ndarray
    log_gain: jax.Array


@host_formula("rates.rank_sparse")
def rank_sparse(
    weights: Weights,
    sample: Sample,
    *,
    margin: Positive = None,
    reference: Reference = None,
    augmented: bool = False,
    p: Any = None,
    rank_tolerance: float | None = None,
    loss_lipschitz: Positive = None,
    dimension_factor: Literal["derived", "authors"] = "derived",
    collapse: bool = False,
    measured: bool = False,
) -> Measure:
    """Gives Ledent 2025's rate, which is small when each layer has few large singular values.

    √((L/n)·Σ_i T_i(p_i)), which runs from counting parameters at p = 0 to a norm-based rate at p = 2.

    T_i(p) = [(m_i+d_i)·Σ_j (g_i·σ_ij)^p]^θ·(r_i·w_i)^{1−θ} with θ = 2/(p+2), and T_i(0) = (m_i+d_i)·rank. The σ_ij are
    the singular values of the m_i × d_i filter matrix A_i − M_i, r_i = min(m_i, d_i), w_i is the size of the layer's
    output (1 for the logits), and g_i = B·P_i·Q_i/γ. Biases are left out. Mark: restated for one dense layer and for
    two with the authors' dimension factor; otherwise derived.

    Args:
      reference: None for zero, "identity", or a parameter tree. Weight decay makes A low-rank, not A − A_init.
      augmented: Put the largest norm of a patch that the layer read on the sample in place of B·P_i.
      p: A number in [0, 2], or one for each layer. By default each layer takes the best of 0, 0.05, …, 2.
      rank_tolerance: Singular values below this share of a layer's largest count as zero. Without it every layer
        has full rank at p = 0.
      loss_lipschitz: λ, to stand for 1/γ, for any bounded loss that is λ-Lipschitz in ℓ∞. The sample then needs no
        labels.
      dimension_factor: "authors" puts (m+d)^{1+p/(p+2)} for a hidden layer, and m+d for the last, in place of
        (m+d)^θ·(r·w)^{1−θ}. For dense layers only.
      collapse: For a deep linear net: rate its end-to-end matrix as one layer. The search then includes p = 2/L.
      measured: As `augmented`, and with the largest gain that `observe(gains=True)` measured in place of Q_i. Then it
        applies to any differentiable model, attention included.

    Returns:
      A `Measure`. Its terms hold each layer's `p`, `rank`, `log_contribution` (T_i), `log_count` (T_i at p = 0) and
      `log_break_even`: some p > 0 beats p = 0 only if that figure, the geometric mean of g_i·σ_ij·√(w_i/(m_i+d_i)),
      is below 1.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.diag(0.5 ** jnp.arange(10.0))}, jnp.tile(jnp.eye(10), (100, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> sample = jb.observe(net, params, x, None)
      >>> print(f"{jb.rates.rank_sparse(net, params, sample, loss_lipschitz=1.0, p=0).value:.3f}")
      0.447

    References:
      Ledent, Alves, Lei, Generalization bounds for rank-sparse neural networks, 2025.
    """
    if dimension_factor not in ("derived", "authors"):
        raise ValueError(f"dimension_factor must be 'derived' or 'authors', not {dimension_factor!r}")
    if margin is not None and loss_lipschitz is not None:
        raise ValueError("give margin or loss_lipschitz, not both: each stands for the other's reciprocal")
    if measured and collapse:
        raise ValueError("give measured or collapse, not both: a linear net's end-to-end matrix needs no gains")
    if margin is None and loss_lipschitz is None and sample.losses is None:
        raise ValueError("the sample was observed without labels, so there is no margin; pass loss_lipschitz=")
    sizes = reach(weights, sample, margin if loss_lipschitz is None else 1 / loss_lipschitz, measured=measured)
    margin, status = sizes.margin, sizes.status
    authors = dimension_factor == "authors"
    if collapse:
        matrices, searched = _end_to_end(weights, sample, reference, authors), [*_POWERS, 2 / len(outline(weights.net))]
    else:
        log_inputs = sample.log_patch_norms if augmented or measured else sizes.largest
        matrices, searched = _layers(weights, log_inputs + sizes.after, reference, authors), _POWERS
    count = len(matrices.sides)
    powers = _candidates(p, np.array(searched), count, matrices.values.dtype)
    terms = _best_terms(matrices, safe_log(margin), powers, rank_tolerance)
    log_value = (math.log(count) - sample.log_draws + log_sum(terms["log_contribution"])) / 2
    if collapse:
        terms = {name: term[0] for name, term in terms.items()} | _weight_decay_terms(weights, matrices, reference)
    else:
        terms["share"] = shares(terms["log_contribution"], 1)
    return measure(
        log_value=log_value,
        terms={"margin": margin, **terms},
        source=SOURCE,
        mark="restated"
        if is_dense_chain(weights.net) and count == (2 if authors else 1) and not measured
        else "derived",
        assumptions=sizes.assumptions,
        status=status | flag(~((powers >= 0) & (powers <= 2)).all(), Status.BAD_OPTION),
    )


def _candidates(p: Any, searched: np.ndarray, count: int, dtype: Any) -> jax.Array:
    """The powers to try, [candidates, matrices]."""
    if p is None:
        return xp.asarray(np.tile(searched[:, None], count).astype(dtype))
    plain = [entry for entry in jax.tree.leaves(p) if not isinstance(entry, jax.Array | np.ndarray)]
    in_range = all(isinstance(entry, numbers.Real) and 0 <= float(entry) <= 2 for entry in plain)
    if not in_range or xp.asarray(p).shape not in ((), (count,)):
        raise ValueError(f"p must be a number between 0 and 2, or {count} of them, one a layer; got {p!r}")
    return xp.broadcast_to(xp.asarray(p, dtype), (1, count))


def _layers(weights: Weights, log_gain: jax.Array, reference: Any, authors: bool) -> _Matrices:
    layers = outline(weights.net)
    shapes = np.array([(layer.units, layer.fan_in) for layer in layers], float)
    full_rank, sides = shapes.min(1), shapes.sum(1)
    # A layer's outputs all add up to its error, except that the loss reads the logits in ℓ∞.
    spread = full_rank * [1 if layer.gives_logits else layer.units * layer.positions for layer in layers] / sides
    if authors:
        for layer in layers:
            fault = f"layer '{layer.name}' is not; use dimension_factor='derived'"
            hypothesis = "dense layers applied to a vector for the authors' dimension factor"
            require(layer.kind == "dense" and layer.positions == 1, hypothesis, fault)
        spread = np.where([layer.gives_logits for layer in layers], 1, sides)
    return _Matrices(filter_spectra(weights.minus(reference)), full_rank, sides, spread, log_gain)


def _end_to_end(weights: Weights, sample: Sample, reference: Any, authors: bool) -> _Matrices:
    net = weights.net
    require_gains(net)
    for each in operations(net):
        require(each.linear, "a linear network for collapse=True", f"there is a {each.label} {each.place}")

    inputs = sum(map(math.prod, jax.tree.leaves(net.input_shape, is_leaf=_is_shape)))
    shape = math.prod(net.output_shape), inputs
    full_rank = side = min(shape)
    if reference is None and is_dense_chain(net):
        full_rank = min(side, *(layer.units for layer in outline(net)))
    sides = np.array([sum(shape)], float)
    values = end_to_end_singular_values(weights, reference)[None, :full_rank]
    spread = np.ones(1) if authors else side / sides
    return _Matrices(values, np.array([full_rank], float), sides, spread, sample.log_max_input_norm[None])


def _is_shape(part: Any) -> bool:
    return isinstance(part, tuple) and all(isinstance(size, int) for size in part)


def _weight_decay_terms(weights: Weights, product: _Matrices, reference: Any) -> dict[str, jax.Array]:
    """Both sides of Σσ^{2/L} ≤ (1/L)·Σ‖A_i‖_F², where the σ are those of the matrices' plain product."""
    if reference is not None or not is_dense_chain(weights.net):
        return {}
    depth = len(outline(weights.net))
    return {
        "log_schatten_sum": log_sum(2 / depth * safe_log(product.values)),
        "log_weight_decay": log_sum(2 * weights.log_group_norms(2, 2)) - math.log(depth),
    }


def _best_terms(
    matrices: _Matrices, log_gamma: jax.Array, powers: jax.Array, rank_tolerance: float | None
) -> dict[str, jax.Array]:
    values = without_noise(matrices.values, rank_tolerance)
    log_sides, log_spread = (xp.asarray(np.log(x), values.dtype) for x in (matrices.sides, matrices.spread))
    counted = np.arange(values.shape[1]) < matrices.full_rank[:, None] if rank_tolerance is None else values != 0
    rank = xp.sum(counted, 1, np.int32)
    log_rank = safe_log(rank).astype(values.dtype)
    log_gain = matrices.log_gain - log_gamma
    logs = safe_log(values) + log_gain[:, None]
    zero = logs == -np.inf

    # For each power, each matrix and each value.
    weighted = powers[..., None] * xp.where(zero, 0, logs)[None]
    log_total = log_sum(xp.where(zero[None], -np.inf, weighted), 2)
    empty = log_total == -np.inf
    mixed = (2 * xp.where(empty, 0, log_total) + powers * log_spread[None]) / (powers + 2)
    tried = log_sides[None] + xp.where(powers == 0, log_rank[None], xp.where(empty, -np.inf, mixed))
    best = xp.argmin(tried, 0)[None]
    log_mean = xp.where(counted, logs, 0).sum(1) / xp.maximum(rank, 1).astype(values.dtype)
    return {
        "p": xp.take_along_axis(powers, best, 0)[0],
        "rank": rank,
        "log_contribution": xp.take_along_axis(tried, best, 0)[0],
        "log_count": log_sides + log_rank,
        "log_gain": log_gain,
        "log_break_even": xp.where(rank == 0, -np.inf, log_mean + (log_spread - log_rank) / 2),
    }
