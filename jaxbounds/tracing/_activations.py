"""The activations that are recognised, each as a function whose traced form is looked for in a model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, nn
from jax.scipy import special

from jaxbounds.network import Activation


@dataclasses.dataclass(frozen=True)
class Form:
    """One way to write an activation.

    Attributes:
      function: Of x, and of `parameters` numbers that a model may choose freely.
      build: From those numbers to the activation, or to None if they leave it no slope bound.
    """

    function: Callable[..., Any]
    build: Callable[..., Activation | None]
    parameters: int = 0


def _plain(activation: Activation, *spellings: Callable[..., Any]) -> list[Form]:
    return [Form(function, lambda: activation) for function in (activation.function, *spellings)]


_RELU = Activation("relu", nn.relu, 1.0, 0.0, homogeneous=True)


# These are cached, so that two uses of one activation are equal, and a repeated block is seen to repeat.
@functools.cache
def _leaky(below: float, above: float = 1.0) -> Activation:
    if (below, above) == (0, 1):
        return _RELU
    slope = max(abs(below), abs(above))
    return Activation("leaky relu", lambda x: jnp.where(x >= 0, above * x, below * x), slope, 0.0, homogeneous=True)


@functools.cache
def _clip(low: float, high: float) -> Activation | None:
    if (low, high) == (0, math.inf):
        return _RELU
    at_zero = min(max(0.0, low), high)
    return Activation("clip", lambda x: jnp.clip(x, low, high), 1.0, at_zero, odd=low == -high) if low <= high else None


@functools.cache
def _elu(alpha: float) -> Activation:
    return Activation("elu", lambda x: nn.elu(x, alpha), max(1.0, abs(alpha)), 0.0)


@functools.cache
def _celu(alpha: float) -> Activation | None:
    return Activation("celu", lambda x: nn.celu(x, alpha), 1.0, 0.0) if alpha > 0 else None


@functools.cache
def _swish(beta: float) -> Activation:
    return Activation("swish", lambda x: x * nn.sigmoid(beta * x), 1.10, 0.0)


@functools.cache
def _squareplus(b: float) -> Activation | None:
    return Activation("squareplus", lambda x: nn.squareplus(x, b), 1.0, math.sqrt(b) / 2) if b > 0 else None


_GELU_TANH_SCALE = math.sqrt(2 / math.pi)

# Made of arithmetic and comparisons alone. A model that uses no more is spared the tracing of the others.
ARITHMETIC_FORMS = (
    *_plain(_RELU, lambda x: jnp.where(x > 0, x, 0), lambda x: jnp.where(x >= 0, x, 0), lambda x: x * (x > 0)),
    Form(lambda x: jnp.where(x < 0, 0, x), lambda: _RELU),
    Form(nn.leaky_relu, _leaky, 1),
    Form(lambda x, a: jnp.where(x > 0, x, a * x), _leaky, 1),
    Form(lambda x, a: jnp.where(x < 0, a * x, x), _leaky, 1),
    Form(lambda x, a: jnp.maximum(x, a * x), lambda a: _leaky(min(a, 1.0), max(a, 1.0)), 1),
    Form(jnp.maximum, lambda low: _clip(low, math.inf), 1),
    Form(jnp.minimum, lambda high: _clip(-math.inf, high), 1),
    Form(lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high), _clip, 2),
    Form(lambda x, low, high: lax.clamp(low, x, high), _clip, 2),
    *_plain(Activation("soft sign", nn.soft_sign, 1.0, 0.0, odd=True)),
    *_plain(Activation("hard tanh", nn.hard_tanh, 1.0, 0.0, odd=True)),
    *_plain(Activation("hard sigmoid", nn.hard_sigmoid, 1 / 6, 0.5)),
    *_plain(Activation("hard silu", nn.hard_silu, 1.5, 0.0), lambda x: x * nn.relu6(x + 3) / 6),
    *_plain(Activation("abs", jnp.abs, 1.0, 0.0, homogeneous=True)),
)
FORMS = (
    *ARITHMETIC_FORMS,
    Form(nn.elu, _elu, 1),
    Form(lambda x: jnp.where(x > 0, x, jnp.expm1(x)), lambda: _elu(1.0)),
    Form(lambda x: jnp.where(x > 0, x, jnp.exp(x) - 1), lambda: _elu(1.0)),
    Form(lambda x, alpha: jnp.where(x > 0, x, alpha * jnp.expm1(x)), _elu, 1),
    Form(lambda x, alpha: jnp.where(x > 0, x, alpha * (jnp.exp(x) - 1)), _elu, 1),
    Form(nn.celu, _celu, 1),
    Form(lambda x, beta: x * nn.sigmoid(beta * x), _swish, 1),
    Form(nn.squareplus, _squareplus, 1),
    *_plain(Activation("tanh", jnp.tanh, 1.0, 0.0, odd=True)),
    *_plain(Activation("sigmoid", nn.sigmoid, 0.25, 0.5), lambda x: 1 / (1 + jnp.exp(-x))),
    *_plain(
        Activation("softplus", nn.softplus, 1.0, math.log(2)),
        lambda x: jnp.logaddexp(0.0, x),
        lambda x: jnp.log1p(jnp.exp(x)),
        lambda x: jnp.log(1 + jnp.exp(x)),
    ),
    *_plain(Activation("log sigmoid", nn.log_sigmoid, 1.0, -math.log(2))),
    *_plain(
        Activation("gelu", nn.gelu, 1.13, 0.0),
        lambda x: 0.5 * x * (1 + jnp.tanh(_GELU_TANH_SCALE * (x + 0.044715 * x**3))),
    ),
    *_plain(
        Activation("gelu", lambda x: nn.gelu(x, approximate=False), 1.13, 0.0),
        lambda x: 0.5 * x * (1 + special.erf(x / math.sqrt(2))),
        lambda x: x * (1 + special.erf(x / math.sqrt(2))) / 2,
    ),
    *_plain(Activation("silu", nn.silu, 1.10, 0.0)),
    *_plain(Activation("mish", nn.mish, 1.09, 0.0)),
    *_plain(Activation("sparse plus", nn.sparse_plus, 1.0, 0.25)),
    *_plain(Activation("sin", jnp.sin, 1.0, 0.0, odd=True)),
    *_plain(Activation("cos", jnp.cos, 1.0, 1.0)),
    *_plain(Activation("arctan", jnp.arctan, 1.0, 0.0, odd=True)),
    *_plain(Activation("erf", special.erf, 2 / math.sqrt(math.pi), 0.0, odd=True)),
)


ELEMENTWISE_ADVICE = (
    "A declared activation must be elementwise. Sorting, as in GroupSort, pooling and maxout need no declaration."
)


def declared_form(function: Callable[..., Any], slope: float) -> Form:
    """A user's activation. Its slope is the user's claim, refused only if a grid of points contradicts it."""
    name = getattr(function, "__name__", "activation").strip("<>")
    if not callable(function) or not isinstance(slope, int | float) or not 0 < slope < math.inf:
        raise ValueError(f"activations must map functions to positive, finite slopes; '{name}' has {slope!r}")
    with jax.ensure_compile_time_eval():
        grid = jnp.arange(-1024, 1025, dtype=jnp.float32) / 32
        try:
            values, on_matrix = function(grid), function(grid[:6].reshape(2, 3))
        except Exception as error:
            raise ValueError(f"activation '{name}' fails on some shapes ({error}). {ELEMENTWISE_ADVICE}") from error
        if (jnp.shape(values), jnp.shape(on_matrix)) != (grid.shape, (2, 3)):
            raise ValueError(f"activation '{name}' changes the shape of its input. {ELEMENTWISE_ADVICE}")
        rounding = 1e-6 * jnp.abs(values[1:])
        steepest, at_zero = float((jnp.abs(jnp.diff(values)) - rounding).max()) * 32, float(values[1024])
    if not steepest <= slope * (1 + 1e-4):
        raise ValueError(f"activation '{name}' was declared with slope {slope:g}, but its slope reaches {steepest:.4g}")
    return _plain(Activation(name, function, float(slope), at_zero))[0]
