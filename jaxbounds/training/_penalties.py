"""Penalties that need nothing but the parameters, and what all penalties share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import Params, checked_number, log_add, traced_number
from jaxbounds.bounds import log_convex_norm, log_convex_price
from jaxbounds.extend import Weights, dense_chain
from jaxbounds.linalg import gram, gram_eigenpairs, over_batch
from jaxbounds.margins import observe
from jaxbounds.measures import path_norm
from jaxbounds.network import Net, bind, check_net, match_reference


class StatefulPenalty(NamedTuple):
    """A penalty that carries arrays from step to step, as an optax optimizer does.

    Attributes:
        init: From the parameters to the first state.
        apply: From the parameters and the state to `(penalty, next state)`, which suits `jax.grad(..., has_aux=True)`.
    """

    init: Callable[[Params], Any]
    apply: Callable[[Params, Any], tuple[jax.Array, Any]]


def schatten_penalty(
    net: Net, strength: ArrayLike, *, p: float = 1.0, smoothing: float = 0.01, reference: Any = None
) -> Callable[[Params], jax.Array]:
    """Makes a penalty that lowers the layers' ranks.

    strength·Σ_layers Σ_j ((σ_j² + ε²)^{p/2} − ε^p), which drives small singular values to zero for p ≤ 1.

    The σ_j are those of each dense or convolutional layer's filter matrix. The gradient is finite everywhere, also at
    zero and at repeated values. Each call decomposes each layer's Gram matrix.

    Args:
        strength: The penalty's weight. It may be traced.
        p: A positive exponent. 1 gives the nuclear norm, and 2 weight decay.
        smoothing: ε. In float32 keep it above 1e-3 of the largest singular value, or rounding noise counts.
        reference: Penalise the difference from this: None for zero, "identity", or a parameter tree.

    Returns:
        A function from the parameters to a scalar.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.diag(jnp.array([3.0, 0.0]))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> print(f"{jb.training.schatten_penalty(net, 1.0, smoothing=4.0)(params):.3f}")
        1.000

    References:
        Ledent, Alves, Lei, Generalization bounds for rank-sparse neural networks, 2025.
    """
    check_arguments(net, strength)
    p, smoothing = checked_number("p", p, "(0, inf)"), checked_number("smoothing", smoothing, "(0, inf)")
    reference = match_reference(net, reference)

    @over_batch
    def value_and_gradient(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        squares, axes = gram_eigenpairs(gram(matrix))
        logs = jnp.log1p(squares / smoothing**2)
        slopes = p * smoothing ** (p - 2) * jnp.exp((p / 2 - 1) * logs)
        return smoothing**p * jnp.expm1(p / 2 * logs).sum(-1), spectral_multiple(matrix, axes, slopes)

    @jax.jit
    def penalty(params: Params) -> jax.Array:
        offsets = bind(net, params).minus(reference)
        total = jnp.zeros((), offsets.dtype)
        for layer, kernel in zip(offsets.layers, offsets.kernels, strict=True):
            if layer.kernel.leaves and layer.operator.is_matrix:
                matrix = kernel.reshape(-1, layer.outputs)
                total += with_gradient(matrix, *value_and_gradient(lax.stop_gradient(matrix)))
        return total * strength

    return penalty


def path_norm_penalty(
    net: Net, strength: ArrayLike, *, p: float = 2, log: bool = True
) -> Callable[[Params], jax.Array]:
    """Makes a penalty that keeps the path norm small.

    strength·ln(1 + φ_p), for the path norm φ_p of `measures.path_norm`.

    Args:
        strength: The penalty's weight. It may be traced.
        p: The exponent, finite and at least 1.
        log: If False, strength·φ_p. The logarithm lets one strength serve nets of any depth, and cannot overflow.

    Returns:
        A function from the parameters to a scalar.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.array([[3.0], [4.0]])}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> print(f"{jb.training.path_norm_penalty(net, 0.1, log=False)(params):.3f}")
        0.500

    References:
        Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015.
    """
    check_arguments(net, strength)
    net._graph.require_gains()
    p = checked_number("p", p, "[1, inf)")
    return lambda params: from_log(path_norm(net, params, p=p).log_value, log) * strength


def check_arguments(net: Net, strength: Any) -> None:
    check_net(net)
    traced_number("strength", strength, "[0, inf)")


def from_log(log_measure: jax.Array, log: bool) -> jax.Array:
    return log_add(log_measure, jnp.zeros_like(log_measure)) if log else jnp.exp(log_measure)


def spectral_multiple(matrix: jax.Array, axes: jax.Array, factors: jax.Array) -> jax.Array:
    """The matrix with each singular value times its factor, given the eigenvectors of `gram(matrix)`."""
    mixer = jnp.matmul(axes * factors[..., None, :], axes.mT, precision=lax.Precision.HIGHEST)
    left, right = (mixer, matrix) if matrix.shape[-2] <= matrix.shape[-1] else (matrix, mixer)
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def with_gradient(kernel: jax.Array, value: jax.Array, gradient: jax.Array) -> jax.Array:
    """`value`, as a function of `kernel` that has this gradient."""
    return value


@with_gradient.defjvp
def _(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    return with_gradient(*primals), jnp.sum(tangents[0] * primals[2])


def convex_net_penalty(net: Net, params: Params, x: Any, *, margin: float = 1.0) -> Callable[[Params], jax.Array]:
    """The capacity term of `bounds.convex_net`. Added to a ramp loss at this margin, it makes the bound the objective.

    Args:
        net: The result of `trace`: two dense layers with a ReLU between.
        params: Any parameters of the net. They only serve to pass over the inputs.
        x: The training inputs, whose norms set the penalty's weight.
        margin: The γ at which the bound will be taken.

    Returns:
        A function from the parameters to a scalar.
    """
    check_net(net)
    chain = dense_chain(net, widened=True)
    chain.require_two_layers()
    chain.require_relu()
    log_price = log_convex_price(chain, observe(net, params, x, None).check()) - math.log(
        checked_number("margin", margin, "(0, inf)")
    )
    return jax.jit(lambda tree: jnp.exp(log_convex_norm(chain, Weights(bind(net, tree))) + log_price))
