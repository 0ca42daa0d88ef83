"""The paper's formulas that need only numbers. Their arguments broadcast, so one call serves many runs."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxbounds._base import Estimate
from jaxbounds.curvature import make_estimate
from jaxbounds.stability._arguments import Number, claim, quantity

_GAP_CONSTANT = 2.2
_SETTING = "logistic loss, full-batch descent, ‖x‖ ≤ 1 and a smooth NTK-scaled net"
_EXPECTED = "the result is for expectations over samples, for which one run stands in"
_WIDE = "the width, radius and step size pass stability.conditions"


def gap_estimate(losses: ArrayLike, *, n: int, step_size: Number, gradient_bound: Number) -> Estimate:
    """Estimates the generalization gap of gradient descent from its training losses, after Taheri 2025.

    2.2·η·(G₀ + 1/4)²/n · Σ_{t<T} F̂(w_t): an estimate of test loss minus training loss after T steps.

    Mark: printed.

    Args:
      losses: The training loss before each of the T steps, [..., T], as in `Run.losses`.
      n: The number of training examples.
      step_size: η.
      gradient_bound: G₀, as `stability.gradient_bound` gives it.

    Returns:
      An `Estimate`. Its term `as_plotted` is the paper's plotted form, (2.2/n)·Σ F̂(w_t), which follows from the theorem
      only where the term `as_plotted_follows` holds: η·(G₀ + 1/4)² ≤ 1.

    Examples:
      >>> from jaxbounds import stability
      >>> print(f"{stability.gap_estimate([0.6, 0.4], n=100, step_size=0.5, gradient_bound=0.75).value:.4f}")
      0.0110

    References:
      Taheri, Thrampoulidis, Mazumdar, Sharper guarantees for learning neural network classifiers with gradient
      methods, 2025.
    """
    total = history(losses).sum(-1)
    plotted = _GAP_CONSTANT * total / quantity("n", n, positive=True)
    factor = plotted_factor(step_size, gradient_bound)
    return make_estimate(
        claim("gap_estimate", "printed", _SETTING, _WIDE, _EXPECTED),
        factor * plotted,
        cumulative_loss=total,
        as_plotted=plotted,
        as_plotted_follows=factor <= 1,
    )


def gap_curve(
    losses: ArrayLike, *, n: int, step_size: Number, gradient_bound: Number, as_plotted: bool = False
) -> jax.Array:
    """The value of `gap_estimate` after each of 0, 1, …, T steps. These are estimates, not bounds.

    Args:
      losses: As in `gap_estimate`, [..., T].
      n: The number of training examples.
      step_size: η.
      gradient_bound: G₀.
      as_plotted: Leave out the factor η·(G₀ + 1/4)², as the paper's figures do.

    Returns:
      An array [..., T + 1], so that `curve[..., run.checkpoint_steps]` lines up with the checkpoints.

    Examples:
      >>> from jaxbounds import stability
      >>> print(stability.gap_curve([0.5, 0.25], n=11, step_size=1.0, gradient_bound=0.75).round(3))
      [0.   0.1  0.15]
    """
    totals = jnp.cumulative_sum(history(losses), axis=-1, include_initial=True)
    factor = plotted_factor(step_size, gradient_bound)
    scale = _GAP_CONSTANT * (1 if as_plotted else factor) / quantity("n", n, positive=True)
    return jnp.multiply(*jnp.broadcast_arrays(scale[..., None], totals))


def radius_gap_estimate(radius: Number, *, n: int, gradient_bound: Number) -> Estimate:
    """Estimates the generalization gap from the distance to weights that fit the data.

    9·ρ²·(G₀ + 1/4)²/n: the gap at any step, if weights within ρ of the start fit every sample. Mark: printed.

    Args:
      radius: ρ, from `conditions` or `NtkMargin.radius`.
      n: The number of training examples.
      gradient_bound: G₀.

    Examples:
      >>> from jaxbounds import stability
      >>> print(f"{stability.radius_gap_estimate(2.0, n=100, gradient_bound=0.75).value:.2f}")
      0.36
    """
    product = quantity("radius", radius) * (quantity("gradient_bound", gradient_bound) + 0.25)
    value = 9 * product**2 / quantity("n", n, positive=True)
    return make_estimate(claim("radius_gap_estimate", "printed", _SETTING, _WIDE), value)


def step_size_limit(gradient_bound: Number) -> Estimate:
    """Gives the largest step of gradient descent that `gap_estimate` allows.

    1/(G₀² + 1/4), which the step size must stay below. Mark: printed.

    Examples:
      >>> from jaxbounds import stability
      >>> float(stability.step_size_limit(0.5))
      2.0
    """
    value = 1 / (quantity("gradient_bound", gradient_bound) ** 2 + 0.25)
    return make_estimate(claim("step_size_limit", "printed", _SETTING), value)


def noisy_label_estimate(
    optimal_loss: Number, *, radius: Number, n: int, step_size: Number, depth: int | None = None
) -> Estimate:
    """Estimates the test loss that early stopping reaches on noisy labels.

    (1 + 4/√n)·(F(w*) + ρ²/(η√n) + ρ²/(n√n) + 1/√n): the test loss after √n steps, when labels are noisy.

    Mark: printed.

    Args:
      optimal_loss: F(w*), the least test loss that the net can have.
      radius: ρ = ‖w* − w₀‖.
      n: The number of training examples.
      step_size: η.
      depth: D, the number of hidden layers. With it, the terms include the width that the theorem needs: n^{3D+3}
        times the square of a constant that the paper does not give.

    Returns:
      An `Estimate`. Its term `error_rate` is the value over ln 2.

    Examples:
      >>> from jaxbounds import stability
      >>> print(f"{stability.noisy_label_estimate(0.2, radius=1.0, n=100, step_size=1.0).value:.4f}")
      0.5614
    """
    size, squared = quantity("n", n, positive=True), quantity("radius", radius) ** 2
    root = jnp.sqrt(size)
    excess = (squared / quantity("step_size", step_size, positive=True) + squared / size + 1) / root
    value = (1 + 4 / root) * (quantity("optimal_loss", optimal_loss) + excess)
    terms = {"steps": root, "error_rate": value / math.log(2)}
    if depth is not None:
        terms["log_width_needed"] = (3 * quantity("depth", depth, positive=True) + 3) * jnp.log(size)
    assumptions = _SETTING, "descent stops after √n steps", "the width is at least β²·n^(3D+3)"
    return make_estimate(claim("noisy_label_estimate", "printed", *assumptions), value, **terms)


def history(losses: ArrayLike) -> jax.Array:
    array = jnp.asarray(losses)
    if not array.ndim:
        raise ValueError("losses must hold the training loss of every step, along its last axis, not one number")
    return quantity("losses", array)


def plotted_factor(step_size: Number, gradient_bound: Number) -> jax.Array:
    return quantity("step_size", step_size, positive=True) * (quantity("gradient_bound", gradient_bound) + 0.25) ** 2
