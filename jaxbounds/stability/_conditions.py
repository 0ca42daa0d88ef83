"""Which of the theorem's conditions a run meets."""

import collections
import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import Estimate, Params, Printable, Report, as_float, describe, from_log, is_concrete, safe_log
from jaxbounds.curvature import Trainable
from jaxbounds.network import Leaves, Net, layers_of, leaves_of
from jaxbounds.stability._arguments import SOURCE, Number, checked, quantity, signs, status_of
from jaxbounds.stability._curvature import gradient_bound
from jaxbounds.stability._gap import history, plotted_factor, step_size_limit

_RULES = {
    "input_norm": "max ‖x‖ ≤ 1",
    "step_size": "η < 1/(G₀² + 1/4)",
    "radius": "ρ ≥ √max(ηT·F̂(w*), η·F̂(w₀))",
    "width": "m ≥ 4β²·(6ρ)^(6D+4)",
    "training_loss": "F̂(w_T) ≤ 4ρ²/(ηT)",
    "average_loss": "mean F̂(w_t) ≤ 4ρ²/(ηT)",
    "as_plotted": "η·(G₀ + 1/4)² ≤ 1",
}
# Inputs scaled to length 1 come out a few roundings longer.
_UNIT_NORM = 1 + 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Conditions(Printable):
    """Each condition of the theorem, as met or not by one run. Meeting them all does not make a bound.

    Attributes:
      met: Booleans named `input_norm`, `step_size`, `radius` and `width` (the hypotheses), `training_loss` and
        `average_loss` (what they imply), and `as_plotted` (whether the plotted form of the gap follows).
      log_measured: ln of each condition's left side.
      log_limit: ln of its right side.
      radius: ρ = ‖w* − w₀‖.
      gradient_bound: G₀ on these examples.
      status: 0, or bits of `Status`. If it is not 0, no condition is met.
    """

    met: Mapping[str, jax.Array]
    log_measured: Mapping[str, jax.Array]
    log_limit: Mapping[str, jax.Array]
    radius: jax.Array
    gradient_bound: Estimate
    status: jax.Array

    def _report(self) -> Report:
        if not is_concrete(self):
            return Report("stability.conditions")
        notes = [f"Nothing is met where {describe(code)}." for code in np.unique(self.status) if code] + [
            "These are estimates from one run. The paper gives no value for β.",
            "Not checked: NTK scaling, a Gaussian start, and an activation that is smooth and zero at zero.",
            f"Source: {SOURCE}.",
        ]
        if runs := np.ndim(self.status) and np.size(self.status):
            counts = [[name, rule, f"{np.sum(self.met[name])} of {runs}"] for name, rule in _RULES.items()]
            return Report(f"stability.conditions of {runs} runs", [[["condition", "rule", "met"], *counts]], notes)
        rows = [["condition", "rule", "left side", "right side", "met"]]
        for name, rule in _RULES.items():
            sides = from_log(self.log_measured[name]), from_log(self.log_limit[name])
            rows.append([name, rule, *sides, "yes" if self.met[name] else "no"])
        return Report(f"stability.conditions: {sum(map(bool, self.met.values()))} of {len(_RULES)} met", [rows], notes)


def conditions(
    net: Net,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    initial: Params,
    losses: ArrayLike,
    step_size: Number,
    target: Params | None = None,
    depth_constant: float = 1.0,
) -> Conditions:
    """Checks a run of full-batch descent on the logistic loss F̂ against the conditions of `gap_estimate`.

        step size       η < 1/(G₀² + 1/4)
        radius          ρ = ‖w* − w₀‖ ≥ max(√(ηT·F̂(w*)), √(η·F̂(w₀)))
        width           m ≥ 4β²·(6ρ)^{6D+4}
        training loss   F̂(w_T) ≤ 4ρ²/(ηT), and likewise its mean over the steps

    D is the number of hidden layers, and m the least of their widths. Mark: printed.

    Args:
      net: The result of `trace`, with one logit.
      params: The final parameters, w_T.
      x: The training examples.
      y: Their labels: 1, and −1 or 0.
      initial: The initial parameters, w₀.
      losses: The loss before each of the T steps.
      step_size: η.
      target: w*, any parameters of low loss. By default `params`.
      depth_constant: β, for which the paper gives no value.

    Returns:
      A `Conditions`, which prints as a table.

    Examples:
      >>> import jax.numpy as jnp, optax, jaxbounds as jb
      >>> x, y = jb.datasets.xor(4, train_size=16).train
      >>> model = jb.models.NtkMLP(width=8)
      >>> run = jb.training.train(model, optax.sgd(0.1), x / 2, y, steps=5)
      >>> net = jb.trace(model, run.params, x)
      >>> found = jb.stability.conditions(
      ...     net, run.params, x / 2, y, initial=run.initial, losses=run.losses, step_size=0.1
      ... )
      >>> bool(found.met["input_norm"]), bool(found.met["radius"])
      (True, False)
    """
    final, x = checked(net, params, x)
    if len(net.layer_names) < 2:
        raise ValueError("the conditions are for a net with at least one hidden layer")
    losses = history(losses)
    if losses.ndim != 1 or not losses.size:
        raise ValueError(f"losses has shape {losses.shape}, but must be one run's steps; for several use jax.vmap")
    trees = final, leaves_of(net, initial, "initial"), final if target is None else leaves_of(net, target, "target")
    eta = quantity("step_size", step_size, positive=True)
    beta = quantity("depth_constant", depth_constant, positive=True)
    if eta.ndim or beta.ndim:
        raise ValueError("step_size and depth_constant must each be one number; for several use jax.vmap")
    return _conditions(net, trees, x, signs(y, x), losses, eta, beta)


@jax.jit
def _conditions(
    net: Net, trees: tuple[Leaves, ...], x: jax.Array, y: jax.Array, losses: jax.Array, eta: jax.Array, beta: jax.Array
) -> Conditions:
    final, start, target = (Trainable(net, leaves) for leaves in trees)
    final_loss, start_loss, target_loss = (
        jax.nn.softplus(-y * model.outputs(model.moving, x).ravel()).mean() for model in (final, start, target)
    )
    bound = gradient_bound(net, trees[1], x)
    radius, time = jnp.linalg.norm(target.weights - start.weights), eta * losses.size
    depth, width = shape_of(net)
    sides = {
        "input_norm": (jnp.linalg.norm(as_float(x).reshape(len(x), -1), axis=1).max(), 1.0),
        "step_size": (eta, step_size_limit(bound).value),
        "radius": (radius, jnp.sqrt(jnp.maximum(time * target_loss, eta * start_loss))),
        "training_loss": (final_loss, 4 * radius**2 / time),
        "average_loss": (losses.mean(), 4 * radius**2 / time),
        "as_plotted": (plotted_factor(eta, bound), 1.0),
    }
    logs = {name: (safe_log(jnp.float32(left)), safe_log(jnp.float32(right))) for name, (left, right) in sides.items()}
    logs["width"] = jnp.float32(math.log(width)), 2 * jnp.log(2 * beta) + (6 * depth + 4) * safe_log(6 * radius)
    met = {name: left <= right for name, (left, right) in logs.items()}
    met |= {name: logs[name][0] >= logs[name][1] for name in ("radius", "width")}
    met |= {"input_norm": sides["input_norm"][0] <= _UNIT_NORM, "step_size": eta < sides["step_size"][1]}
    status = status_of(final, x, y) | status_of(start, x) | status_of(target, x)
    return Conditions(
        collections.OrderedDict((name, met[name] & (status == 0)) for name in _RULES),
        collections.OrderedDict((name, logs[name][0]) for name in _RULES),
        collections.OrderedDict((name, logs[name][1]) for name in _RULES),
        radius,
        bound,
        status,
    )


def shape_of(net: Net) -> tuple[int, int]:
    """The number of hidden layers, and the least of their widths."""
    hidden = layers_of(net)[:-1]
    return len(hidden), min((layer.outputs for layer in hidden), default=1)
