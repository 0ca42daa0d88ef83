"""The margin of a net's linearisation, found without forming its kernel."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import (
    Estimate,
    Params,
    Report,
    checked_number,
    is_concrete,
    named_leaves,
    replace_leaves,
    whole_number,
)
from jaxbounds.curvature import Trainable, make_estimate
from jaxbounds.network import Leaves, Net, paths_of
from jaxbounds.stability._arguments import Number, checked, claim, quantity, signs, status_of
from jaxbounds.stability._conditions import shape_of

# Float32 cannot tell a margin from zero below this share of the gradients' size.
_RESOLUTION = 1e-5
_ON_THE_SAMPLE = "the margin on these examples stands in for that on the whole distribution"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class NtkMargin(Estimate):
    """An `Estimate` of γ, with the direction that attains it. A value of 0 or less means that none was found.

    Its terms are `ceiling`, which no direction's margin passes, and `output_bound`, B₀ = max |Φ(w₀, x)|.

    Attributes:
      witness: w̄, a tree like the parameters, of norm 1.
      depth: The net's number of hidden layers.
    """

    witness: Params
    depth: int = dataclasses.field(metadata={"static": True})

    def radius(self, loss: Number) -> Estimate:
        """ρ = (2B₀ + ln(1/ε))/γ: a wide enough net has training loss at most ε at w₀ + ρ·w̄. Mark: printed.

        Args:
          loss: ε, above 0 and at most 1.

        Returns:
          An `Estimate`, infinite if γ is not positive. Its term `log_width_needed` is ln ρ^{6D+4}, without the β².
        """
        if isinstance(loss, int | float) and loss > 1:
            raise ValueError(f"loss must be above 0 and at most 1, not {loss!r}")
        reach = 2 * self.terms["output_bound"] - jnp.log(quantity("loss", loss, positive=True))
        radius = jnp.where(reach < 0, jnp.nan, reach / jnp.maximum(self.value, 0))
        about = claim("NtkMargin.radius", "printed", _ON_THE_SAMPLE, "the width is at least β²·ρ^(6D+4)")
        return make_estimate(about, radius, self.status, log_width_needed=(6 * self.depth + 4) * jnp.log(radius))

    def _report(self) -> Report:
        report = super()._report()
        if is_concrete(self.value) and (self.value <= 0).any():
            note = "No direction was found that separates the examples; unless the ceiling is near 0, try more steps."
            return dataclasses.replace(report, notes=[note, *report.notes])
        return report


def ntk_margin(
    net: Net, params: Params, x: ArrayLike, y: ArrayLike, *, steps: int = 500, tolerance: float = 0.01
) -> NtkMargin:
    """Measures how well the model's gradients at the start separate the classes.

    γ = min_i y_i·⟨∇_w Φ(w₀, x_i), w̄⟩, for the best unit direction w̄ that the search finds.

    SciPy's L-BFGS-B solves the dual of the hard-margin problem, so this function cannot run under `jit`. The value is
    measured on the witness, and the best margin lies between it and the term `ceiling`. Mark: printed.

    Args:
      net: The result of `trace`, with one logit.
      params: The initial parameters, w₀.
      x: The examples.
      y: Their labels: 1, and −1 or 0.
      steps: About the most passes over the examples. Each costs two steps of full-batch descent.
      tolerance: Stop once the value is within this share of the ceiling.

    Returns:
      An `NtkMargin`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.zeros((2, 1))}, jnp.array([[3.0, 0.0], [0.0, 4.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(f"{jb.stability.ntk_margin(net, params, x, jnp.array([1, -1])).value:.1f}")
      2.4
    """
    leaves, x = checked(net, params, x)
    y = signs(y, x)
    steps, tolerance = whole_number("steps", steps, 1), checked_number("tolerance", tolerance, "[0, 1)")
    if any(isinstance(array, jax.core.Tracer) for array in (*leaves.arrays, x, y)):
        raise ValueError("ntk_margin searches on the host, so call it outside jit, vmap and grad")
    duals, ceiling = _search(net, leaves, x, y, steps, tolerance)
    margins, length, direction, output_bound, status = _combine(net, leaves, x, y, duals.astype(np.float32))
    length = jnp.where(length == 0, 1, length)
    paths = paths_of(net, params)
    zeros = {path: jnp.zeros(np.shape(leaf), length.dtype) for path, leaf in named_leaves(params).items()}
    witness = replace_leaves(params, zeros | {paths[path]: part / length for path, part in direction.items()})
    terms = {"ceiling": jnp.float32(ceiling), "output_bound": output_bound}
    about = claim("ntk_margin", "printed", _ON_THE_SAMPLE)
    return NtkMargin(margins.min() / length, status, terms, about, witness, shape_of(net)[0])._flagged(0)


@jax.jit
def _combine(
    net: Net, leaves: Leaves, x: jax.Array, y: jax.Array, duals: jax.Array
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array], jax.Array, jax.Array]:
    """For w = Σ a_i·y_i·∇Φ(x_i): each y_i·⟨∇Φ(x_i), w⟩, ‖w‖ and w; then B₀ and the status."""
    model = Trainable(net, leaves)
    outputs, linear = jax.linearize(lambda moving: y * model.outputs(moving, x).ravel(), model.moving)
    (direction,) = jax.linear_transpose(linear, model.moving)(duals.astype(outputs.dtype))
    length = jnp.sqrt(sum(jnp.sum(part**2) for part in direction.values()))
    return linear(direction), length, direction, jnp.abs(outputs).max(), status_of(model, x, y)


def _search(
    net: Net, leaves: Leaves, x: jax.Array, y: jax.Array, steps: int, tolerance: float
) -> tuple[np.ndarray, float]:
    """Minimises ½‖w‖² − Σ a_i over a ≥ 0. Returns the a whose w had the best margin, and the least ‖w‖/Σ a_i."""
    import scipy.optimize

    def measure(duals: np.ndarray) -> tuple[np.ndarray, float]:
        margins, length, *_ = _combine(net, leaves, x, y, duals.astype(np.float32))
        return np.asarray(margins, np.float64), float(length)

    best = np.ones(len(x))
    scale = measure(best)[1] ** 2 / len(x)  # makes this start the best of its multiples
    if not 0 < scale < math.inf:
        return best, 0 if scale == 0 else math.nan
    margin, ceiling = -math.inf, math.inf

    def objective(duals: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, margin, ceiling
        margins, length = measure(duals)
        if duals.any():
            ceiling = min(ceiling, length / duals.sum())
        if length > 0 and margins.min() / length > margin:
            best, margin = duals.copy(), margins.min() / length
        return length**2 / scale / 2 - duals.sum(), margins / scale - 1

    def stop_if_settled(intermediate_result: object) -> None:
        if margin >= (1 - tolerance) * ceiling or ceiling < _RESOLUTION * math.sqrt(scale):
            raise StopIteration

    options = {"maxfun": steps, "maxiter": steps, "maxcor": 30, "ftol": 0, "gtol": 0}
    bounds = scipy.optimize.Bounds(0, np.inf)
    scipy.optimize.minimize(
        objective, best, jac=True, method="L-BFGS-B", bounds=bounds, callback=stop_if_settled, options=options
    )
    return best, ceiling
