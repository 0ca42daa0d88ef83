"""From a jaxpr to a straight-line program: calls inlined, scans unrolled, half precision widened."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxbounds._base import any_in_jax
from jaxbounds.network import Step, Value, constant, steps_behind
from jaxbounds.tracing._casts import is_narrow, rounded, widened
from jaxbounds.tracing._constants import MOVES, is_root
from jaxbounds.tracing._jaxprs import evaluate, exact_options, make_jaxpr, subprograms

_CALLS = {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_CALLS |= {"composite"}
_IDENTITIES = {"copy", "copy_p", "name", "sharding_constraint", "device_put", "optimization_barrier", "reshard"}


def flatten(function: Callable[..., Sequence[Any]], arguments: Sequence[Value], scope: str = "") -> list[Value]:
    """Traces a function of flat arguments, and returns its outputs as values computed from `arguments`."""
    return inline(make_jaxpr(function, arguments), arguments, scope)


def _captured(array: Any) -> Value:
    if isinstance(array, jax.core.Tracer):
        raise ValueError("the model closes over a traced value; call trace outside jit, or put the value in params")
    return constant(array)


def inline(program: Any, arguments: Sequence[Value], scope: str) -> list[Value]:
    jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, core.ClosedJaxpr) else (program, [])
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_captured, constants), *arguments], strict=True))

    def read(atom: Any) -> Value:
        kind = atom.aval
        return constant(np.asarray(atom.val, kind.dtype)) if isinstance(atom, core.Literal) else known[atom]

    # An equation without outputs is a print: all other effects have been refused.
    for equation in (equation for equation in jaxpr.eqns if equation.outvars):
        inner_scope = "/".join(filter(None, [scope, str(equation.source_info.name_stack)]))
        outputs = _translate(equation, [read(atom) for atom in equation.invars], inner_scope)
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _translate(equation: Any, inputs: list[Value], scope: str) -> Sequence[Value]:
    name, options = equation.primitive.name, equation.params
    if name in _CALLS:
        return inline(subprograms(options)[0], inputs, scope)
    if name == "scan" and options["length"] > 0:
        return _unroll(equation, inputs, scope)
    if name in _IDENTITIES or (name == "stop_gradient" and inputs[0].on_input):
        return inputs
    if name == "concatenate" and 0 < len(filled := [value for value in inputs if 0 not in value.shape]) < len(inputs):
        # Padding by zero entries joins empty slices, which would look like picking from the batch.
        return flatten(lambda *parts: [jnp.concatenate(parts, options["dimension"])], filled, scope)
    if name == "conv_general_dilated" and len(inputs[0].shape) == 2:
        return flatten(functools.partial(_with_one_tap, options), inputs, scope)
    if name == "convert_element_type" and jnp.issubdtype(dtype := options["new_dtype"], jnp.floating):
        (value,) = inputs
        # Below 16 bits a cast is a quantization, which stays in the graph as a step with no gain.
        if value.on_input and dtype.itemsize > 1 and not jnp.issubdtype(value.dtype, jnp.complexfloating):
            return inputs
        if is_narrow(dtype):
            return [rounded(value, dtype)]
    step = Step(name, _runner(equation), tuple(inputs), options, scope)
    outputs = step.produce(variable.aval for variable in equation.outvars)
    if is_root(step) and not outputs[0].on_input and outputs[0].shape:
        # The root of a fixed vector is batch norm's, with statistics closed over. They came from the data.
        outputs[0].learned = True
    inexact = name not in MOVES | {"neg", "select_n", "convert_element_type", "stop_gradient", "iota"}
    return [rounded(v, v.dtype) if inexact and is_narrow(v.dtype) and not v.on_input else v for v in outputs]


def _with_one_tap(options: Mapping[str, Any], x: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    """A convolution over no axes, as one over a single position."""
    numbers = lax.ConvDimensionNumbers(*((*layout, 2) for layout in options["dimension_numbers"]))
    groups = {key: options[key] for key in ("feature_group_count", "batch_group_count")}
    operands = x[..., None], kernel.astype(x.dtype)[..., None]
    return [lax.conv_general_dilated(*operands, (1,), "VALID", dimension_numbers=numbers, **groups)[..., 0]]


def _runner(equation: Any) -> Callable[..., Sequence[Any]]:
    """Runs an equation in full precision, whatever the model asked for."""
    primitive, options = equation.primitive, exact_options(equation.params)
    dtypes = [atom.aval.dtype for atom in equation.invars]
    if not subprograms(options) and primitive.name != "bitcast_convert_type":
        dtypes = [widened(dtype) for dtype in dtypes]
        for key in {"new_dtype", "dtype", "preferred_element_type"} & options.keys():
            options[key] = None if options[key] is None else widened(options[key])
    return _Primitive(primitive, tuple(options.items()), tuple(dtypes))


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new_axes), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# What usually lies between a leaf and its layer. Known weights pass through these with no compilation.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "add": np.add,
    "sub": np.subtract,
    "mul": lambda x, y, out_dtype=None: np.multiply(x, y, dtype=out_dtype),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
}
# And what constants are made with, by the kind of the operands. For other kinds NumPy's result may not be JAX's.
_BY_KIND: dict[str, dict[str, Callable[..., Any]]] = {
    "f": {"neg": np.negative, "div": np.divide, "sqrt": lambda x, **_: np.sqrt(x)},
    "i": {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def _in_numpy(name: str, dtypes: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any] | None:
    kind = getattr(dtypes[0], "kind", "") if dtypes else ""
    if name == "convert_element_type" and kind + getattr(options["new_dtype"], "kind", "") in ("ff", "if", "bf", "ii"):
        return lambda x, new_dtype, **_: x.astype(new_dtype)
    return _IN_NUMPY.get(name) or _BY_KIND.get(kind, {}).get(name)


@dataclasses.dataclass(frozen=True)
class _Primitive:
    """Unlike a closure, it equals another that computes the same, which is how repeated blocks are found."""

    primitive: core.Primitive
    options: tuple[tuple[str, Any], ...] = dataclasses.field(hash=False)
    dtypes: tuple[Any, ...]

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        cast = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in zip(arrays, self.dtypes, strict=True)]
        options = dict(self.options)
        if not any_in_jax(cast) and (on_host := _in_numpy(self.primitive.name, self.dtypes, options)):
            with np.errstate(all="ignore"):
                return [np.asarray(on_host(*cast, **options))]
        result = self.primitive.bind(*cast, **options)
        return result if self.primitive.multiple_results else [result]


def _unroll(equation: Any, inputs: list[Value], scope: str) -> list[Value]:
    (body,) = subprograms(equation.params)
    inner = getattr(body, "jaxpr", body)
    # JAX versions describe a scan's carry differently, but ranks tell it in all of them.
    carries = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True))
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, inner.invars, strict=True))
    shared, carry, scanned = inputs[: whole - carries], inputs[whole - carries : whole], inputs[whole:]
    if not carries and scanned and all(value.on_input for value in scanned):
        # `lax.map`, which may run over the batch.
        mapped = jax.vmap(lambda *arrays: evaluate(body, arrays), (None,) * len(shared) + (0,) * len(scanned))
        return flatten(mapped, inputs, scope)
    order = range(equation.params["length"])
    collected: dict[int, list[Value]] = {}
    for index in reversed(order) if equation.params["reverse"] else order:
        slices = flatten(lambda *xs, index=index: [lax.index_in_dim(x, index, keepdims=False) for x in xs], scanned)
        outputs = inline(body, [*shared, *carry, *slices], scope)
        carry, collected[index] = outputs[:carries], outputs[carries:]
    columns = zip(*(collected[index] for index in order), strict=True)
    return [*carry, *(flatten(lambda *ys: [jnp.stack(ys)], column, scope)[0] for column in columns)]


def has_derivatives(program: Any, wanted: Sequence[bool] | None = None) -> list[bool]:
    """For each argument, whether a gradient gets there from the `wanted` outputs, past every `stop_gradient`."""
    jaxpr = getattr(program, "jaxpr", program)
    reached = {id(variable) for place, variable in enumerate(jaxpr.outvars) if wanted is None or wanted[place]}
    for equation in reversed(jaxpr.eqns):
        name, outputs = equation.primitive.name, [id(variable) in reached for variable in equation.outvars]
        if name == "stop_gradient" or not any(outputs):
            continue
        inputs = [True] * len(equation.invars)
        # A function with a derivative of its own may have one where its steps have none.
        if name == "scan" or (name in _CALLS and not name.startswith("custom")):
            inputs = has_derivatives(subprograms(equation.params)[0], None if name == "scan" else outputs)
        passing = (variable for variable, flag in zip(equation.invars, inputs, strict=True) if flag)
        reached |= {id(variable) for variable in passing if jnp.issubdtype(variable.aval.dtype, jnp.inexact)}
    return [id(variable) in reached for variable in jaxpr.invars]


def inner_outputs(step: Step) -> list[Value]:
    """The outputs of one run of each branch or loop body of a step that was not inlined."""
    outputs = []
    for program in subprograms(step.options):
        shapes = [variable.aval.shape for variable in getattr(program, "jaxpr", program).invars]
        operands = step.inputs[len(step.inputs) - len(shapes) :]
        if shapes == [value.shape for value in operands]:
            outputs += inline(program, operands, step.scope)
    return outputs


def rewrite(step: Step, function: Callable[..., Any], operands: Sequence[Value]) -> None:
    """Makes a step compute `function(*operands)`, which must be the same number in another way."""
    (result,) = flatten(lambda *arrays: [function(*arrays)], operands, step.scope)
    *added, last = steps_behind([result], set(operands))
    earliest = max([step.serial - 1, *(value.step.serial for value in operands if value.step)])
    for place, new in enumerate(added, 1):
        new.serial = earliest + (step.serial - earliest) * place / (len(added) + 1)
    step.name, step.function, step.inputs, step.options = last.name, last.function, last.inputs, last.options
