"""Rewrites the convolutions of a derivative in the one layout that XLA's CPU compiler runs fast inside a loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxbounds.tracing._jaxprs import equations, evaluate, make_jaxpr, map_jaxprs


def with_plain_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays. Outside a loop the compiler does this itself; inside, it is ten times slower."""

    def call(*args: Any) -> Any:
        program, kinds = jax.make_jaxpr(function, return_shape=True)(*args)
        if any(map(_is_unusual, equations(program))):
            program = map_jaxprs(_rewritten, program)
        return jax.tree.unflatten(jax.tree.structure(kinds), evaluate(program, jax.tree.leaves(args)))

    return call


def _rewritten(program: Any) -> Any:
    def rewrite(equation: Any) -> Any:
        if not _is_unusual(equation):
            return equation.replace(params=map_jaxprs(_rewritten, dict(equation.params)))
        plain = jax.jit(functools.partial(_plain, equation.params))
        (call,) = make_jaxpr(plain, [variable.aval for variable in equation.invars]).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    return program.replace(eqns=list(map(rewrite, program.eqns)))


def _usual(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _is_unusual(equation: Any) -> bool:
    numbers = equation.params.get("dimension_numbers")
    return isinstance(numbers, lax.ConvDimensionNumbers) and numbers != _usual(len(numbers.lhs_spec))


def _plain(options: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    given, usual = options["dimension_numbers"], _usual(x.ndim)

    def order(old: Any, new: Any) -> list[int]:
        return np.array(old)[np.argsort(new)].tolist()

    x, kernel = x.transpose(order(given[0], usual[0])), kernel.transpose(order(given[1], usual[1]))
    result = lax.conv_general_dilated_p.bind(x, kernel, **options | {"dimension_numbers": usual})
    return result.transpose(order(usual[2], given[2]))
