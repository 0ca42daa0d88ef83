"""Penalties on operator norms, which follow each layer's top singular vector by one power iteration a step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import Params, log_sum, safe_log, whole_number
from jaxbounds.linalg import top_eigenpair, unit
from jaxbounds.network import GraphLayer, Kernels, Net, bind, gains, match_reference
from jaxbounds.training._penalties import StatefulPenalty, check_arguments, from_log, with_gradient

# Mixed into each vector at each step. An exact singular vector would never notice another value overtaking its own.
_NUDGE = 1e-3

Vectors = tuple[jax.Array | None, ...]


class _ComplexityState(NamedTuple):
    vectors: Vectors
    reference: Sequence[jax.Array] | None


def spectral_penalty(net: Net, strength: ArrayLike, *, iterations: int = 1) -> StatefulPenalty:
    """Makes a cheap penalty that keeps the layers' operator norms small.

    strength·Σ_layers s_i², for the operator norms s_i of the layers as they are applied.

    The state holds each layer's top singular vector. The norms are estimates from below that lag behind fast-moving
    weights: they steer training, and bound nothing.

    Args:
        strength: The penalty's weight. It may be traced.
        iterations: Power iterations a step.

    Returns:
        A `StatefulPenalty`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.diag(jnp.array([3.0, 1.0]))}
        >>> penalty = jb.training.spectral_penalty(jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2))), 0.1)
        >>> state = penalty.init(params)
        >>> (value, state), gradient = jax.value_and_grad(penalty.apply, has_aux=True)(params, state)
        >>> print(f"{value:.2f} {gradient['w'][0, 0]:.2f}")
        0.90 0.60

    References:
        Yoshida and Miyato, Spectral norm regularization for improving the generalizability of deep learning, 2017.
    """
    check_arguments(net, strength)
    iterations = whole_number("iterations", iterations, 1)

    def apply(params: Params, state: Vectors) -> tuple[jax.Array, Vectors]:
        norms, state = _follow(bind(net, params), state, iterations)
        return jnp.sum(norms**2) * strength, state

    return StatefulPenalty(jax.jit(lambda params: _top_vectors(bind(net, params))), jax.jit(apply))


def spectral_complexity_penalty(
    net: Net, strength: ArrayLike, *, reference: Any = None, log: bool = True, iterations: int = 1
) -> StatefulPenalty:
    """Makes a cheap penalty that keeps the spectral complexity small.

    strength·ln(1 + R), for the R of `measures.spectral_complexity`, with norms as in `spectral_penalty`.

    Args:
        strength: The penalty's weight. It may be traced.
        reference: None for zero, "identity", a parameter tree, or "initial" for the tree that `init` is given.
        log: If False, strength·R. The logarithm lets one strength serve nets of any depth, and cannot overflow.
        iterations: Power iterations a step.

    Returns:
        A `StatefulPenalty`.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.diag(jnp.array([3.0, 1.0]))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> penalty = jb.training.spectral_complexity_penalty(net, 1.0, log=False)
        >>> print(f"{penalty.apply(params, penalty.init(params))[0]:.2f}")
        4.00

    References:
        Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017.
    """
    check_arguments(net, strength)
    iterations = whole_number("iterations", iterations, 1)
    net._graph.require_gains()
    from_start = isinstance(reference, str) and reference == "initial"
    reference = None if from_start else match_reference(net, reference)

    def init(params: Params) -> _ComplexityState:
        weights = bind(net, params)
        if reference is None and not from_start:
            return _ComplexityState(_top_vectors(weights), None)
        base = weights if from_start else weights.reference(reference)
        return _ComplexityState(_top_vectors(weights), base.kernels)

    def apply(params: Params, state: _ComplexityState) -> tuple[jax.Array, _ComplexityState]:
        weights = bind(net, params)
        norms, vectors = _follow(weights, state.vectors, iterations)
        offsets = weights.minus(None).kernels
        if state.reference is not None:
            offsets = tuple(ours - theirs for ours, theirs in zip(weights.kernels, state.reference, strict=True))
        gain = gains(net, safe_log(norms))
        log_parts = gain.before + gain.after + safe_log(jnp.stack([_norm_21(offset) for offset in offsets]))
        return from_log(log_sum(log_parts, power=2 / 3), log) * strength, state._replace(vectors=vectors)

    return StatefulPenalty(jax.jit(init), jax.jit(apply))


def _norm_21(kernel: jax.Array) -> jax.Array:
    """In one pass: the measure's own version reads the kernel twice, to be safe at any scale."""
    squares = jnp.square(kernel).sum(-2)
    return jnp.exp(safe_log(squares) / 2).sum()


def _input_shape(layer: GraphLayer) -> tuple[int, ...]:
    return layer.operator.smallest_input(layer.kernel.shape)


def _there_and_back(layer: GraphLayer, kernel: jax.Array, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A·v and AᵀA·v, both flat."""
    image, pull_back = jax.vjp(
        lambda v: layer.operator.on_vectors().apply(kernel, v.reshape(_input_shape(layer))).ravel(), vector
    )
    return image, pull_back(image)[0]


def _top_vectors(weights: Kernels) -> Vectors:
    def top(layer: GraphLayer, kernel: jax.Array) -> jax.Array:
        size = math.prod(_input_shape(layer))
        return top_eigenpair(lambda v: _there_and_back(layer, kernel, v)[1], size, kernel.dtype, tolerance=2e-3)[1]

    pairs = zip(weights.layers, lax.stop_gradient(weights.kernels), strict=True)
    return tuple(top(layer, kernel) if layer.operator.is_matrix else None for layer, kernel in pairs)


def _follow(weights: Kernels, vectors: Vectors, iterations: int) -> tuple[jax.Array, Vectors]:
    """Each layer's norm, differentiable, and its next vector."""
    layers = zip(weights.layers, weights.kernels, vectors, strict=True)
    norms, moved = zip(*(_follow_layer(*parts, iterations) for parts in layers), strict=True)
    return jnp.stack(norms), moved


def _follow_layer(
    layer: GraphLayer, kernel: jax.Array, vector: jax.Array | None, iterations: int
) -> tuple[jax.Array, jax.Array | None]:
    if vector is None:
        return layer.operator.norm(kernel, upper=False), None
    fixed = lax.stop_gradient(kernel)
    nudge = np.random.RandomState(0).standard_normal(vector.size) * _NUDGE / math.sqrt(vector.size)
    right = lax.stop_gradient(vector) + jnp.asarray(nudge, vector.dtype)
    for _ in range(iterations):
        image, back = _there_and_back(layer, fixed, right)
        left, right = unit(image), unit(back)
    length = jnp.linalg.norm(image)
    norm = jnp.linalg.norm(back) / jnp.where(length == 0, 1, length)
    if kernel.ndim > 2:
        x = right.reshape(_input_shape(layer))
        gradient = jax.grad(lambda k: jnp.sum(layer.operator.on_vectors().apply(k, x).ravel() * left))(fixed)
    else:
        # As a broadcast, not a matmul, this fuses into the optimizer's own pass over the weights.
        gradient = jnp.outer(right, left)
    return with_gradient(kernel, norm, gradient), right
