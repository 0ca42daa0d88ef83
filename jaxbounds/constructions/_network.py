"""The one model that all constructions share, and checks of their arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import as_float, check_shape
from jaxbounds.linalg import matmul

Layers = list[dict[str, jax.Array]]


class Construction(NamedTuple):
    """A ReLU network of dense layers, in the order of `trace`'s arguments.

    Attributes:
      model: The function `(params, x) -> outputs`, from [n, inputs] to [n, outputs].
      params: For each layer a dict of its `kernel`, [inputs, outputs], and its `bias` if it has one.
    """

    model: Callable[[Layers, jax.Array], jax.Array]
    params: Layers


def relu_network(params: Layers, x: jax.Array) -> jax.Array:
    """A layer reads the one before it through `kernel`, and stage i through `from_i`. Stage 0 is the input."""
    stages: list[jax.Array] = []
    for layer in params:
        stages.append(jax.nn.relu(x) if stages else x)
        kernels = {name: layer[name] for name in layer if name != "bias"}
        sources = [stages[-1 if name == "kernel" else int(name.removeprefix("from_"))] for name in kernels]
        terms = list(map(matmul, sources, kernels.values()))
        x = sum(terms[1:], terms[0])
        if "bias" in layer:
            x = x + layer["bias"][None]
    return x


def construct(kernels: Sequence[jax.Array], biases: dict[int, jax.Array] | None = None) -> Construction:
    params = [{"kernel": kernel} for kernel in kernels]
    for index, bias in (biases or {}).items():
        params[index]["bias"] = bias
    return Construction(relu_network, params)


def checked_array(
    name: str, value: ArrayLike, ndim: int, rule: str = "", holds: Callable[[np.ndarray], Any] | None = None
) -> jax.Array:
    """A non-empty float array of this rank. Its values are checked against the rule unless they are traced."""
    array = as_float(value)
    check_shape(array, [None] * ndim, f"{name} must be an array with {ndim} axes, but it has shape {{shape}}")
    if not array.size:
        raise ValueError(f"{name} must be non-empty")
    if holds is not None and not isinstance(array, jax.core.Tracer) and not np.all(holds(np.asarray(array))):
        raise ValueError(f"{name} must {rule}")
    return array
