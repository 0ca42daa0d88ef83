"""How far the weights can move before the net gets worse, and how much the loss depends on their scale."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds._base import (
    Estimate,
    Params,
    Status,
    finite_or_zero,
    flag,
    log_norm,
    traced_number,
    unit_scaled,
    whole_number,
)
from jaxbounds.curvature._door import claim, estimate, make_estimate
from jaxbounds.curvature._objective import Chunk, Objective
from jaxbounds.linalg import unit
from jaxbounds.margins import Loss
from jaxbounds.network import Net

# The least deviation of a weight under relative noise.
EPSILON = 1e-3
# The σ that are searched, in units of the weights' root mean square or, if relative, of each weight.
_LOWEST, _HIGHEST, _HALVINGS = 1e-5, 1e3, 11
_SLOPE_STEP = 0.2


def fisher_rao(
    net: Net, params: Params, x: Any, y: Any, *, loss: Loss | None = None, batch_size: int | None = None
) -> Estimate:
    """Measures the weights in the geometry of the loss: (mean_x ⟨w, ∇_w loss(x)⟩²)^{1/2}, in one pass.

    The arguments are those of `top_eigenvalue`. Nothing is drawn, so the value is exact for this sample.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.array([[2.0]])}, jnp.array([[3.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> float(jb.curvature.fisher_rao(net, params, x, [1.0], loss=lambda out, y: (out[:, 0] - y) ** 2 / 2))
      30.0

    References:
      Liang, Poggio, Rakhlin, Stokes, Fisher–Rao metric, geometry, and complexity of neural networks, 2019.
    """
    return estimate(_fisher_rao, net, params, x, y, loss, batch_size)


def _fisher_rao(objective: Objective) -> Estimate:
    def part(chunk: Chunk) -> jax.Array:
        outputs, change = jax.jvp(lambda w: objective.outputs(w, chunk.x), (objective.moving,), (objective.moving,))
        # Backward through the loss, which may have no other derivative.
        slopes = jax.grad(lambda outputs: objective.losses(outputs, chunk.targets).sum())(outputs)
        return chunk.part_of_mean((slopes * change).reshape(len(change), -1).sum(1) ** 2)

    return make_estimate(claim("fisher_rao", "Liang et al. 2019"), jnp.sqrt(objective.sum_over_chunks(part)))


def flatness(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    relative: bool = False,
    rise: float = 0.1,
    draws: int = 8,
    key: jax.Array | None = None,
    batch_size: int | None = None,
) -> Estimate:
    """Finds how much noise the weights bear: 1/σ, for the σ at which N(0, σ²) on each raises the error by 0.1.

    A larger value means a sharper minimum. σ is bisected with the same noise at each step, in 13 passes for each
    draw. If no σ in a range of eight orders of magnitude gives that rise, the result is flagged. The other arguments
    are those of `top_eigenvalue`.

    Args:
      relative: Give weight j the deviation (σ²·w_j² + 0.001²)^{1/2}, so that rescaling a layer matters little.
      rise: By how much the expected error must rise. For regression, the expected loss.
      draws: How many noise vectors the expectation is taken over.

    Returns:
      An `Estimate` with the terms `sigma` and `standard_error`, that of the value over the draws.

    References:
      Jiang, Neyshabur, Mobahi, Krishnan, Bengio, Fantastic generalization measures and where to find them, 2020.
    """
    options = {"rise": traced_number("rise", rise), "draws": whole_number("draws", draws, 1), "key": key}
    return estimate(_flatness, net, params, x, y, loss, batch_size, relative=relative, **options)


def _flatness(objective: Objective, *, relative: bool, rise: jax.Array, draws: int, key: jax.Array) -> Estimate:
    weights = objective.weights
    risk = objective.loss if objective.sample.targets.indices is None else objective.error
    size = 0 if relative else finite_or_zero(log_norm(weights)) - math.log(weights.size) / 2
    ends = jnp.log(jnp.array([_LOWEST, _HIGHEST], weights.dtype)) + size
    target = risk(weights) + rise.astype(weights.dtype)

    def risks(log_sigma: jax.Array) -> jax.Array:
        sigma = jnp.exp(log_sigma)
        deviation = jnp.hypot(sigma * weights, EPSILON) if relative else sigma

        def noisy(key: jax.Array) -> jax.Array:
            return risk(weights + deviation * jax.random.normal(key, weights.shape, weights.dtype))

        return lax.map(noisy, jax.random.split(key, draws))

    # The last two steps do not narrow the bracket. They look to each side of it, for the slope.
    def step(bracket: jax.Array, side: jax.Array) -> tuple[jax.Array, jax.Array]:
        middle = bracket.mean()
        found = risks(middle + side)
        narrowed = jnp.where(found.mean() < target, bracket.at[0].set(middle), bracket.at[1].set(middle))
        return jnp.where(side == 0, narrowed, bracket), found

    bracket, found = lax.scan(step, ends, jnp.array([0] * _HALVINGS + [-_SLOPE_STEP, _SLOPE_STEP], weights.dtype))
    sigma, slope = jnp.exp(bracket.mean()), (found[-1].mean() - found[-2].mean()) / (2 * _SLOPE_STEP)
    error = jnp.hypot(found[-3].std(ddof=1) / (math.sqrt(draws) * jnp.maximum(slope, 0)), jnp.diff(bracket)[0] / 2)
    status = flag((bracket == ends).any(), Status.NOT_CONVERGED)
    about = claim("flatness", "Jiang et al. 2020")
    return make_estimate(about, 1 / sigma, status, sigma=sigma, standard_error=error / sigma)


def sharpness(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    relative: bool = False,
    radius: float = 0.05,
    steps: int = 20,
    key: jax.Array | None = None,
    batch_size: int | None = None,
) -> Estimate:
    """Finds how much the loss can rise near the weights: the largest L(w + v) − L(w) over ‖v‖₂ ≤ ρ.

    It is found by projected ascent, and so from below. The other arguments are those of `top_eigenvalue`.

    Args:
      relative: Take v = |w|⊙u with ‖u‖₂ ≤ ρ, which no rescaling of the weights changes.
      radius: ρ.
      steps: Of the ascent, each a pass forward and back.

    Returns:
      An `Estimate` with the terms `loss`, L(w), and `last_rise`, what the last quarter of the steps added. If that
      is not small beside the value, take more steps.

    References:
      Foret, Kleiner, Mobahi, Neyshabur, Sharpness-aware minimization for efficiently improving generalization, 2021.
      Kwon, Kim, Park, Choi, ASAM: adaptive sharpness-aware minimization, 2021.
    """
    options = {"radius": traced_number("radius", radius), "steps": whole_number("steps", steps, 1)}
    return estimate(_sharpness, net, params, x, y, loss, batch_size, relative=relative, key=key, **options)


def _direction(vector: jax.Array) -> jax.Array:
    return unit(unit_scaled(vector)[1])


def _sharpness(objective: Objective, *, relative: bool, radius: jax.Array, steps: int, key: jax.Array) -> Estimate:
    weights = objective.weights
    scale = radius.astype(weights.dtype) * (jnp.abs(weights) if relative else 1)
    nudge = _direction(jax.random.normal(key, weights.shape, weights.dtype)) / 20

    def ascend(state: Any, number: jax.Array) -> tuple[Any, jax.Array]:
        best, highest, slope, stride = state
        # The first step stays at w. The second is nudged, since the gradient may be 0 there.
        point = best + stride * _direction(slope + jnp.where(number == 1, nudge, 0))
        point = jnp.where(number == 0, 0, point / jnp.maximum(jnp.linalg.norm(point), 1))
        loss, gradient = objective.loss_and_gradient(weights + scale * point)
        higher = (loss > highest) | (number == 0)
        moved = point, loss, _direction(scale * gradient), jnp.where(number == 0, stride, jnp.minimum(2 * stride, 64))
        state = jax.tree.map(lambda new, old: jnp.where(higher, new, old), moved, (best, highest, slope, stride / 4))
        # A step that cannot be judged must not pass for one that found nothing higher.
        return state, jnp.where(jnp.isnan(loss) | jnp.isnan(gradient).any(), jnp.nan, state[1])

    zero = jnp.zeros((), weights.dtype)
    losses = lax.scan(ascend, (0 * weights, zero, 0 * weights, zero + 4), jnp.arange(steps + 1, dtype=jnp.int32))[1]
    terms = {"loss": losses[0], "last_rise": losses[-1] - losses[3 * steps // 4]}
    status = flag(~(radius > 0), Status.BAD_OPTION)
    rise = jnp.where(jnp.isnan(losses).any(), jnp.nan, losses[-1] - losses[0])
    return make_estimate(claim("sharpness", "Foret et al. 2021; Kwon et al. 2021"), rise, status, **terms)
