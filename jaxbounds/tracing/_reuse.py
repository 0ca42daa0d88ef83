"""Compiled programs that are found again by what they compute, where `jit` goes by the identity of a function."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jaxbounds._base import is_key

_MOST_PROGRAMS = 32
# These carry rules for `grad` and `vmap`, which are new closures each time. A finished program only runs this option.
_BODIES = {"custom_jvp_call": ["call_jaxpr"], "custom_vjp_call": ["call_jaxpr"], "custom_vmap_call": ["call"]}


def compiled_for(function: Callable[..., Any], *examples: Any, seldom_run: bool = False) -> Callable[..., Any]:
    """`function`, compiled for arguments of these types. The result must not be differentiated or mapped.

    The function is traced anew, so it reads whatever it closes over as that is now. It is compiled only if no recent
    function gave the same program. The arrays that it closes over are arguments of that program.

    Args:
      function: Takes and returns trees of arrays.
      *examples: Arguments like those that it will be given.
      seldom_run: Spend less time on compiling it.
    """
    if jax.config.values["jax_disable_jit"]:
        return function
    # A new function each time, or JAX would remember an earlier trace.
    traced, outputs = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)
    jaxpr, constants = _without_constants(traced)
    run = _jitted(_Program(_description(jaxpr), jaxpr), seldom_run and jax.default_backend() == "cpu")
    structure = jax.tree.structure(outputs)
    return lambda *arguments: jax.tree.unflatten(structure, run(*constants, *jax.tree.leaves(arguments)))


@dataclasses.dataclass(frozen=True)
class _Program:
    description: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _jitted(program: _Program, quickly: bool) -> Callable[..., Any]:
    def run(*arrays: Any) -> Any:
        return jax.core.eval_jaxpr(program.jaxpr, [], *arrays)

    # Level 1 compiles random draws three times as fast. Level 0 would round them differently.
    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 1} if quickly else None)


def _without_constants(traced: Any) -> tuple[Any, list[Any]]:
    """The program with its constants as first arguments, and their values on the device."""
    jaxpr = traced.jaxpr
    values, variables = dict(zip(jaxpr.constvars, traced.consts, strict=True)), dict[Hashable, Any]()

    def lifted(atom: Any, numbers_too: bool = False) -> Any:
        if not isinstance(atom, core.Literal) or not (np.ndim(atom.val) or numbers_too):
            return atom
        variable = variables.setdefault(id(atom.val) if np.ndim(atom.val) else _constant(atom), core.Var(atom.aval))
        values[variable] = atom.val
        return variable

    equations = [
        equation.replace(invars=[lifted(atom, is_free) for atom in equation.invars])
        for equation, is_free in zip(jaxpr.eqns, _take_any_number(jaxpr), strict=True)
    ]
    outputs = list(map(lifted, jaxpr.outvars))
    placed = [
        value if hasattr(value, "sharding") else jax.device_put(np.asarray(value, variable.aval.dtype))
        for variable, value in values.items()
    ]
    return jaxpr.replace(constvars=[], invars=[*values, *jaxpr.invars], outvars=outputs, eqns=equations), placed


def _take_any_number(jaxpr: Any) -> list[bool]:
    """For each equation, whether its numbers may become arguments: a seed, a limit, or a in `argument + a·update`.

    Other numbers stay in the program. The compiler merges them, so that the results would be rounded differently.
    """
    arguments = set(map(id, jaxpr.invars))
    sums = (equation.invars for equation in jaxpr.eqns if equation.primitive is primitives.add_p)
    updates = {id(second) for first, second in sums if id(first) in arguments}
    return [
        equation.primitive in (primitives.random_seed_p, primitives.le_p)
        or (equation.primitive is primitives.mul_p and id(equation.outvars[0]) in updates)
        for equation in jaxpr.eqns
    ]


def _description(program: Any) -> Hashable:
    """All that decides what a program computes. An option that is no program, such as a callback, stands for itself."""
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[Any, int]()

    def atom(one: Any) -> Hashable:
        return _constant(one) if isinstance(one, core.Literal) else (numbers.setdefault(one, len(numbers)), one.aval)

    def step(equation: Any) -> Hashable:
        names = _BODIES.get(equation.primitive.name, sorted(equation.params))
        options = tuple((name, _option(equation.params[name])) for name in names)
        return equation.primitive, options, equation.ctx, *map(atom, [*equation.invars, *equation.outvars])

    return (
        tuple(map(_digest, getattr(program, "consts", ()))),
        tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(step, jaxpr.eqns)),
        tuple(map(atom, jaxpr.outvars)),
    )


def _option(option: Any) -> Any:
    if isinstance(option, core.Jaxpr | core.ClosedJaxpr):
        return _description(option)
    return type(option), tuple(map(_option, option)) if isinstance(option, tuple | list) else option


def _constant(literal: Any) -> Hashable:
    return _digest(literal.val), literal.aval


def _digest(value: Any) -> bytes:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return hashlib.sha256(str(array.dtype).encode() + array.tobytes()).digest()
