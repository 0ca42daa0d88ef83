"""Whole jaxprs: making them, refusing their effects, and rewriting them for precision or for speed."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType

from jaxbounds._base import UnsupportedError, usual_promotion


def make_jaxpr(function: Callable[..., Any], kinds: Sequence[Any]) -> Any:
    with usual_promotion():
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds))


def model_jaxpr(function: Callable[..., Any], kinds: Sequence[Any], mesh: AbstractMesh) -> Any:
    """A model that names the axes of the user's mesh is given axes of those names, with one device on each."""
    try:
        return make_jaxpr(function, kinds)
    except Exception:
        if mesh.empty:
            raise
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)):
        return make_jaxpr(function, kinds)


def has_explicit_axes(program: Any) -> bool:
    shardings = (getattr(v.aval, "sharding", None) for equation in equations(program) for v in equation.outvars)
    return any(sharding is not None and AxisType.Explicit in sharding.mesh.axis_types for sharding in shardings)


def subprograms(options: Mapping[str, Any]) -> list[Any]:
    flat = [item for option in options.values() for item in (option if isinstance(option, tuple) else (option,))]
    return [item for item in flat if isinstance(item, core.Jaxpr | core.ClosedJaxpr)]


def equations(program: Any) -> Iterator[Any]:
    """Every equation, also those inside calls, branches and loops."""
    for equation in program.eqns:
        yield equation
        for inner in subprograms(equation.params):
            yield from equations(inner)


@functools.cache
def _printing() -> frozenset[Any]:
    """The effects of `jax.debug`, which change no value."""
    return frozenset(jax.make_jaxpr(lambda: [jax.debug.print("", ordered=flag) for flag in (False, True)])().effects)


def require_no_effects(program: Any) -> None:
    """An effect changes values behind the program's back, so that its steps no longer say what it computes."""
    for equation in equations(program):
        if not subprograms(equation.params) and set(equation.effects) - _printing():
            raise UnsupportedError(
                f"the model has a side effect ({equation.primitive.name}), such as a mutable array or a call to the "
                "host, so its program does not say what it computes. Trace a pure version of it, with plain arrays."
            )


def map_jaxprs(change: Callable[[Any], Any], holder: Any) -> Any:
    """Changes a jaxpr, open or closed, or each one in an equation's options."""
    if isinstance(holder, core.Jaxpr | core.ClosedJaxpr):
        inner = getattr(holder, "jaxpr", holder)
        return change(inner) if inner is holder else holder.replace(jaxpr=change(inner))
    if type(holder) is dict:
        return {key: map_jaxprs(change, option) for key, option in holder.items()}
    return tuple(map_jaxprs(change, option) for option in holder) if type(holder) is tuple else holder


def exact_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """An equation's options, with no sharding and the highest precision, also in its branches and loops."""
    precision = {"precision": (lax.Precision.HIGHEST, lax.Precision.HIGHEST)} if "precision" in options else {}
    unplaced = dict.fromkeys({"sharding", "out_sharding"} & options.keys())
    return map_jaxprs(_exact, dict(options)) | precision | unplaced


def _exact(program: Any) -> Any:
    """Without its prints, too, which would otherwise be repeated for every example."""
    kept = [
        equation.replace(primitive=lax.copy_p, params={})
        if equation.primitive.name in ("sharding_constraint", "reshard")
        else equation.replace(params=exact_options(equation.params), effects=frozenset(equation.effects) - _printing())
        for equation in program.eqns
        if equation.outvars
    ]
    return program.replace(eqns=kept, effects=frozenset(program.effects) - _printing())


def evaluate(program: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    return core.jaxpr_as_fun(program)(*arrays)


def runner(program: Any) -> Callable[..., jax.Array]:
    """The program as a function of arrays of any type, with its first output."""

    def run(*arrays: Any) -> jax.Array:
        pairs = zip(arrays, program.in_avals, strict=True)
        cast = [array if array.dtype == kind.dtype else array.astype(kind.dtype) for array, kind in pairs]
        return evaluate(map_jaxprs(_exact, program), cast)[0]

    return run


def coarsest_precision(program: Any) -> float:
    """The spacing of the coarsest type in which a program computes. Types below 16 bits only hold numbers."""
    dtypes = {getattr(variable.aval, "dtype", None) for equation in equations(program) for variable in equation.outvars}
    floats = [dtype for dtype in dtypes if dtype is not None and jnp.issubdtype(dtype, jnp.floating)]
    return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.dtype("float32"), *floats] if dtype.itemsize > 1)


def with_plain_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays, with its convolutions in the one layout that XLA's CPU compiler runs fast in a loop.

    Outside a loop the compiler changes a derivative's layouts itself; inside, they are ten times slower.
    """

    def call(*args: Any) -> Any:
        program, kinds = jax.make_jaxpr(function, return_shape=True)(*args)
        if any(map(_is_unusual, equations(program))):
            program = map_jaxprs(_in_usual_layout, program)
        return jax.tree.unflatten(jax.tree.structure(kinds), evaluate(program, jax.tree.leaves(args)))

    return call


def _in_usual_layout(program: Any) -> Any:
    def rewrite(equation: Any) -> Any:
        if not _is_unusual(equation):
            return equation.replace(params=map_jaxprs(_in_usual_layout, dict(equation.params)))
        plain = jax.jit(functools.partial(_plain_convolution, equation.params))
        (call,) = make_jaxpr(plain, [variable.aval for variable in equation.invars]).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    return program.replace(eqns=list(map(rewrite, program.eqns)))


def _usual_layout(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _is_unusual(equation: Any) -> bool:
    numbers = equation.params.get("dimension_numbers")
    return isinstance(numbers, lax.ConvDimensionNumbers) and numbers != _usual_layout(len(numbers.lhs_spec))


def _plain_convolution(options: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    given, usual = options["dimension_numbers"], _usual_layout(x.ndim)

    def order(old: Any, new: Any) -> list[int]:
        return np.array(old)[np.argsort(new)].tolist()

    x, kernel = x.transpose(order(given[0], usual[0])), kernel.transpose(order(given[1], usual[1]))
    result = lax.conv_general_dilated_p.bind(x, kernel, **options | {"dimension_numbers": usual})
    return result.transpose(order(usual[2], given[2]))
