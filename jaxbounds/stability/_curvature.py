"""First and second derivatives in the weights. No Hessian is formed: Lanczos works on its products with vectors."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import Estimate, Params, Status, flag
from jaxbounds.curvature import Objective, Trainable, make_estimate
from jaxbounds.linalg import Extreme, Matvec, top_of_spectrum
from jaxbounds.margins import Targets
from jaxbounds.network import Leaves, Net
from jaxbounds.stability._arguments import checked, claim, signs, status_of

_GRADIENT_ENTRIES, _MOST_STEPS = 2**22, 512
_ON_THE_SAMPLE = "the largest over these examples stands in for the largest over all inputs"
_SMOOTH = "the activations are twice differentiable; the kink of a ReLU is not seen"


def gradient_bound(net: Net, params: Params, x: ArrayLike) -> Estimate:
    """Measures how strongly the model's output reacts to its weights.

    G₀ = max over the examples of ‖∇_w Φ(w, x)‖₂. Pass the initial parameters. Mark: printed.

    Args:
      net: The result of `trace`, with one logit.
      params: The parameters w.
      x: The examples. The paper's maximum is over all inputs, so this one is from below.

    Returns:
      An `Estimate`, whose term `by_example` holds each example's norm.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.ones((2, 1))}, jnp.array([[3.0, 4.0], [1.0, 0.0]])
      >>> float(jb.stability.gradient_bound(jb.trace(lambda p, x: x @ p["w"], params, x), params, x))
      5.0
    """
    return _gradient_bound(net, *checked(net, params, x))


def model_hessian_norm(net: Net, params: Params, x: ArrayLike) -> Estimate:
    """Measures how far the model is from being linear in its weights.

    The largest ‖∇²_w Φ(w, x)‖₂ over the examples, which the paper shows to fall as 1/√m near the start.

    Each example takes a Lanczos search of its own, to a relative error of 1e-3. Mark: restated.

    Args:
      net: The result of `trace`, with one logit.
      params: The parameters w.
      x: The examples; a few dozen usually serve.

    Returns:
      An `Estimate`, whose term `by_example` holds each example's norm. It cannot be differentiated.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"u": jnp.ones((1, 1)), "v": jnp.ones((1, 1))}, jnp.array([[3.0]])
      >>> net = jb.trace(lambda p, x: x @ p["u"] @ p["v"], params, x)
      >>> print(f"{jb.stability.model_hessian_norm(net, params, x).value:.3f}")
      3.000
    """
    return _model_hessian_norm(net, *checked(net, params, x))


def least_loss_eigenvalue(net: Net, params: Params, x: ArrayLike, y: ArrayLike) -> Estimate:
    """Measures how far the loss is from being convex at these weights.

    λ_min(∇²F̂), for the mean logistic loss F̂. The paper shows it to be above about −F̂/√m near the start.

    The value is from above, and aims at an error of 1e-4 of itself or 1e-5 of the Hessian's norm. Mark: restated.

    Args:
      net: The result of `trace`, with one logit.
      x: The examples. Each of at most 512 Lanczos steps passes over them all.
      y: Their labels: 1, and −1 or 0.

    Returns:
      An `Estimate` with the terms `loss` and `hessian_norm`. It cannot be differentiated.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"u": jnp.zeros((1, 1)), "v": jnp.zeros((1, 1))}, jnp.array([[3.0]])
      >>> net = jb.trace(lambda p, x: x @ p["u"] @ p["v"], params, x)
      >>> print(f"{jb.stability.least_loss_eigenvalue(net, params, x, jnp.array([1])).value:.3f}")
      -1.500
    """
    leaves, x = checked(net, params, x)
    return _least_loss_eigenvalue(net, leaves, x, signs(y, x))


@jax.jit
def _gradient_bound(net: Net, leaves: Leaves, x: jax.Array) -> Estimate:
    model = Trainable(net, leaves)

    def norm(example: jax.Array) -> jax.Array:
        # Leaf by leaf, so that the gradient is never joined into one vector.
        parts = jax.grad(lambda moving: model.outputs(moving, example[None]).sum())(model.moving)
        return jnp.sqrt(sum(jnp.sum(part**2) for part in parts.values()))

    norms = lax.map(norm, x, batch_size=min(len(x), max(1, _GRADIENT_ENTRIES // model.weights.size)))
    about = claim("gradient_bound", "printed", _ON_THE_SAMPLE)
    return make_estimate(about, norms.max(), status_of(model, x), mean=norms.mean(), by_example=norms)


@jax.jit
def _model_hessian_norm(net: Net, leaves: Leaves, x: jax.Array) -> Estimate:
    model = Trainable(net, lax.stop_gradient(leaves))

    def norm(example: jax.Array) -> jax.Array:
        gradient = jax.grad(lambda weights: model.outputs(model.unravel(weights), example[None]).sum())
        return _extremes(jax.linearize(gradient, model.weights)[1], model.weights, 1e-3)[1]

    norms = lax.map(norm, x)
    about = claim("model_hessian_norm", "restated", _ON_THE_SAMPLE, _SMOOTH)
    return make_estimate(about, norms.max(), status_of(model, x), mean=norms.mean(), by_example=norms)


@jax.jit
def _least_loss_eigenvalue(net: Net, leaves: Leaves, x: jax.Array, y: jax.Array) -> Estimate:
    objective = Objective(net, lax.stop_gradient(leaves), x, Targets((y == 1).astype(jnp.int32)))
    least, norm = _extremes(objective.product(), objective.weights, 1e-4)
    about, status = claim("least_loss_eigenvalue", "restated", _SMOOTH), status_of(objective, x, y)
    status = jnp.where(status == 0, flag(~least.converged, Status.NOT_CONVERGED), status)
    return make_estimate(about, -least.value, status, loss=objective.loss(objective.weights), hessian_norm=norm)


def _extremes(product: Matvec, like: jax.Array, tolerance: float) -> tuple[Extreme, jax.Array]:
    """The top of the negated operator's spectrum, and the operator's norm."""
    start = jax.random.normal(jax.random.key(0), like.shape, like.dtype)

    def top(sign: jax.Array) -> Extreme:
        return top_of_spectrum(lambda vector: sign * product(vector), start, tolerance, _MOST_STEPS)

    both = lax.map(top, jnp.array([-1, 1], like.dtype))
    return jax.tree.map(lambda part: part[0], both), jnp.abs(both.value).max()
