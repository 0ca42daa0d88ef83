"""The figures of one layer that formulas ask for. Each is one text for the host and for the devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxbounds._base import any_in_jax, filtered_jit, log_norm, log_sum, rounded_up, xp
from jaxbounds.linalg import FEWEST_VALUES, PowerLaw, fit_power_law, host_power_law
from jaxbounds.network import Kernels, Operator, figures, matrix_norm, singular_values

_SMALL_SIDE = 128


def norms(weights: Kernels) -> jax.Array:
    """The host finds a small matrix's whole spectrum as quickly, and other formulas need that anyway."""
    pairs = zip(weights.layers, weights.kernels, strict=True)
    are_small = all(layer.operator.is_matrix and k.ndim == 2 and min(k.shape) <= _SMALL_SIDE for layer, k in pairs)
    return (
        weights.by_layer(spectrum)[:, 0] if are_small and not any_in_jax(weights.kernels) else weights.by_layer(_norm)
    )


def _norm(operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return operator.norm(kernel, upper=False)


def upper_norm(operator: Operator, kernel: jax.Array, bias: Any, proved: bool) -> jax.Array:
    found = operator.norm(kernel, upper=True, proved=proved)
    return found if any_in_jax([found]) else rounded_up(found, kernel.dtype)


def filter_norm(operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return matrix_norm(_matrix(kernel)) if operator.is_matrix else abs(kernel).max()


def spectrum(operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return operator.spectrum(kernel)


def biased_spectrum(operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return singular_values(_matrix(kernel) if bias is None else xp.vstack([_matrix(kernel), bias]))


def log_group_norm(operator: Any, kernel: jax.Array, bias: Any, p: float, q: float) -> jax.Array:
    return log_sum(log_norm(_matrix(kernel), 0, power=p), power=q)


def log_norm_21(operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return log_sum(log_norm(kernel, -2))


def log_bias_norm(operator: Operator, kernel: jax.Array, bias: Any, p: float) -> Any:
    return np.array(-np.inf, kernel.dtype) if bias is None else log_norm(bias, power=p)


def power_laws(weights: Kernels) -> jax.Array:
    """The fields of a `PowerLaw` for each layer. A plain matrix's spectrum is the one that was found already."""
    layers = zip(weights.layers, weights.kernels, weights.by_layer(spectrum), strict=True)
    items = [(layer.operator, k if k.ndim > 2 else values[: min(k.shape)]) for layer, k, values in layers]
    return figures(_power_law, items)


def _power_law(operator: Operator, values: Any) -> Any:
    """Of singular values, or of a convolution's kernel."""
    if values.ndim > 1:
        taps = values.reshape(-1, *values.shape[-2:])
        pooled = singular_values(taps) if any_in_jax([taps]) else np.stack(list(map(singular_values, taps)))
        values = pooled.ravel() * math.sqrt(len(taps) / 2)
    if not operator.is_matrix or len(values) < FEWEST_VALUES:
        return np.full(len(PowerLaw._fields), np.nan, values.dtype)
    return xp.stack(fit_power_law(values) if any_in_jax([values]) else host_power_law(values))


@filtered_jit
def end_to_end_spectrum(weights: Kernels, reference: Kernels | None) -> jax.Array:
    graph = weights.net._graph
    zeros = [jnp.zeros((1, *kind.shape), weights.dtype) for kind in graph.inputs.kinds.values()]
    origin, unravel = ravel_pytree(graph.inputs.bundle(zeros))

    def matrix_of(base: Kernels) -> jax.Array:
        return jax.jacrev(lambda x: graph.logits(base.values, unravel(x)).ravel())(origin)

    return singular_values(matrix_of(weights) - (0 if reference is None else matrix_of(reference)))


def _matrix(kernel: jax.Array) -> jax.Array:
    return kernel.reshape(-1, kernel.shape[-1])
