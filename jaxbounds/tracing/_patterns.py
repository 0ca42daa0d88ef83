"""Finds activations, a final softmax and layer norms by their structure."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds.network import Step, Value, steps_behind
from jaxbounds.tracing._activations import ARITHMETIC_FORMS, ELEMENTWISE_ADVICE, FORMS, Form
from jaxbounds.tracing._constants import fixed_arrays, is_float, is_root, number_of, readers_of, undecorated
from jaxbounds.tracing._flatten import flatten, rewrite

Binding = dict[Value, Value | float]

_COMMUTATIVE = {"add", "mul", "max", "min", "eq", "ne"}
_COMPARED_OPTIONS = ("y", "axes", "broadcast_dimensions", "shape", "new_dtype", "rounding_method")
_ARITHMETIC = _COMMUTATIVE | {"sub", "div", "neg", "abs", "clamp", "select_n", "lt", "le", "gt", "ge"}
_ELEMENTWISE = _ARITHMETIC | set(
    """sign pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic tanh sin cos tan asin acos atan
    atan2 sinh cosh asinh acosh atanh erf erfc erf_inv floor ceil round rem and or not is_finite
    convert_element_type""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class _Pattern:
    """A reference, traced by the running JAX."""

    root: Value
    x: Value
    parameters: tuple[Value, ...]

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [step for step in steps_behind([self.root]) if step.outputs[0].on_input]

    def match(self, value: Value) -> Binding | None:
        return next(filter(self._is_consistent, self._bindings(self.root, value, {})), None)

    def _is_consistent(self, binding: Binding) -> bool:
        """Whether the numbers met where the pattern computes from its parameters, as in √b, are what it computes."""
        derived = {ours: met for ours, met in binding.items() if isinstance(met, float) and ours not in self.parameters}
        if not binding.keys() >= set(self.parameters):
            return False
        arrays = fixed_arrays(list(derived), {ours: np.asarray(binding[ours], ours.dtype) for ours in self.parameters})
        pairs = zip(arrays, derived.values(), strict=True)
        return all(np.allclose(array, met, rtol=2e-7, atol=0) for array, met in pairs)

    def _bindings(self, ours: Value, theirs: Value, binding: Binding) -> Iterator[Binding]:
        if not ours.on_input:
            yield from self._constant_bindings(ours, theirs, binding)
        elif not theirs.on_input:
            return
        elif ours is self.x:
            if binding.get(ours, theirs) is theirs:
                yield {**binding, ours: theirs}
        elif ours.step is not None and theirs.step is not None and _same_operation(ours.step, theirs.step):
            yield from self._all_bindings(ours.step.inputs, theirs.step.inputs, binding)
            if ours.step.name in _COMMUTATIVE:
                yield from self._all_bindings(ours.step.inputs, theirs.step.inputs[::-1], binding)

    def _all_bindings(self, ours: Sequence[Value], theirs: Sequence[Value], binding: Binding) -> Iterator[Binding]:
        if not ours:
            yield binding
            return
        for extended in self._bindings(ours[0], theirs[0], binding):
            yield from self._all_bindings(ours[1:], theirs[1:], extended)

    def _constant_bindings(self, ours: Value, theirs: Value, binding: Binding) -> Iterator[Binding]:
        number = number_of(theirs)
        if number is None:
            return
        parameter = undecorated(ours)
        if parameter.learned:
            if binding.get(parameter, number) == number:
                yield {**binding, parameter: number}
        elif (expected := number_of(ours)) is not None:
            tolerance = 2 * float(jnp.finfo(theirs.dtype).eps) if is_float(theirs) else 0.0
            if math.isclose(number, expected, rel_tol=max(tolerance, 2e-7)):
                yield binding


def _same_operation(ours: Step, theirs: Step) -> bool:
    same_options = all(ours.options.get(key) == theirs.options.get(key) for key in _COMPARED_OPTIONS)
    return ours.name == theirs.name and len(ours.inputs) == len(theirs.inputs) and same_options


def _pattern(function: Callable[..., Any], shape: tuple[int, ...], parameters: int = 0, dtype: Any = float) -> _Pattern:
    dtype = jnp.result_type(dtype)
    x = Value(shape, dtype, on_input=True)
    numbers = tuple(Value((), dtype, learned=True) for _ in range(parameters))
    return _Pattern(flatten(lambda *arrays: [function(*arrays)], [x, *numbers])[0], x, numbers)


def _elementwise_pattern(form: Form, dtype: Any = float) -> _Pattern:
    pattern = _pattern(form.function, (2, 3), form.parameters, dtype)
    for step in pattern.steps:
        if step.name not in _ELEMENTWISE:
            raise ValueError(f"a declared activation uses {step.name}. {ELEMENTWISE_ADVICE}")
    return pattern


@functools.cache
def _known_patterns(dtype: Any, *, arithmetic: bool) -> list[tuple[Form, _Pattern]]:
    """Longest first. Traced in the model's own type too, since some of JAX's functions choose constants by type."""
    dtypes, forms = dict.fromkeys([jnp.result_type(float), dtype]), ARITHMETIC_FORMS if arithmetic else FORMS
    pairs = [(form, _elementwise_pattern(form, kind)) for kind in dtypes for form in forms]
    return sorted(pairs, key=lambda pair: -len(pair[1].steps))


def fuse_activations(output: Value, declared: Sequence[Form]) -> None:
    """Rewrites the program in place, so that each activation is one step, named `activation`."""
    custom = [(form, pattern) for form in declared if (pattern := _elementwise_pattern(form)).steps]
    steps, needed = steps_behind([output]), {output}
    arithmetic = {step.name for step in steps if step.outputs[0].on_input} & _ELEMENTWISE <= _ARITHMETIC
    # From the end, so that a whole gelu is found before the tanh inside it.
    for step in reversed(steps):
        if needed.isdisjoint(step.outputs):
            continue
        if step.name in _ELEMENTWISE and step.outputs[0].on_input and is_float(step.outputs[0]):
            _fuse(step, custom + _known_patterns(step.outputs[0].dtype, arithmetic=arithmetic))
        needed.update(step.inputs)


def _fuse(step: Step, patterns: Sequence[tuple[Form, _Pattern]]) -> None:
    (result,) = step.outputs
    for form, pattern in patterns:
        binding = pattern.match(result)
        if binding is None:
            continue
        source = binding[pattern.x]
        activation = form.build(*(binding[parameter] for parameter in pattern.parameters))
        if activation is not None and isinstance(source, Value) and source.shape == result.shape:
            step.name, step.inputs, step.options = "activation", (source,), {"activation": activation}
            return


_ENDINGS: dict[str, list[Callable[..., Any]]] = {
    "log-softmax": [
        jax.nn.log_softmax,
        lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True),
        lambda x: jnp.log(jax.nn.softmax(x)),
    ],
    "softmax": [
        jax.nn.softmax,
        lambda x: jnp.exp(jax.nn.log_softmax(x)),
        lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)),
        lambda x: (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
    ],
}


def without_softmax(output: Value) -> tuple[Value, str]:
    """The logits behind a final softmax or log-softmax over the classes, which changes no prediction, and its name."""
    if output.shape and output.shape[-1] > 1 and output.step and output.step.name in ("sub", "log", "div", "exp"):
        for name, spelling in ((name, each) for name, spellings in _ENDINGS.items() for each in spellings):
            pattern = _pattern(spelling, output.shape)
            logits = (pattern.match(output) or {}).get(pattern.x)
            if isinstance(logits, Value) and logits.shape == output.shape:
                return logits, name
    return output, ""


def gather_normalizations(output: Value) -> None:
    """Brings a layer norm's learned scale next to its bias, so that the two are one diagonal layer.

    Libraries multiply the scale into the reciprocal deviation first, which is the same number with fewer operations.
    """
    steps = steps_behind([output])
    readers, scaled = readers_of(steps), set()
    for step in steps:
        if len(step.inputs) != 2 or not all(value.on_input for value in step.inputs):
            continue
        if step.name in ("mul", "div") and _scale_last(step, readers):
            scaled.add(step)
        elif step.name == "add":
            _factor_out(step, scaled)


def _learned_operand(value: Value, name: str) -> tuple[Value, Value] | None:
    """(activation, weight), if the value is their product or their sum."""
    if value.step is None or value.step.name != name:
        return None
    weight, activation = sorted(value.step.inputs, key=lambda operand: operand.on_input)
    return (activation, weight) if activation.on_input and weight.learned and not weight.on_input else None


def _is_deviation(value: Value) -> bool:
    """Whether it is a root, at most repeated, shifted or inverted."""
    while (step := value.step) is not None and not is_root(step):
        sources = [source for source in step.inputs if source.on_input]
        if len(sources) != 1 or step.name not in ("broadcast_in_dim", "reshape", "add", "div", "integer_pow", "max"):
            return False
        (value,) = sources
    return step is not None


def _scale_last(step: Step, readers: Mapping[Value, Sequence[Step]]) -> bool:
    """x·(r·s), (x·s)·r and (x·s)/r become (x·r)·s or (x/r)·s, where r is a deviation."""
    for product, other in (step.inputs, step.inputs[::-1])[: 2 if step.name == "mul" else 1]:
        if (parts := _learned_operand(product, "mul")) is None:
            continue
        # A scaled value that is read elsewhere is the normalization's input, and its scale an earlier layer's.
        if _is_deviation(parts[0]) or (_is_deviation(other) and len(readers[product]) == 1):
            multiplies = step.name == "mul"
            rewrite(step, lambda a, s, b, times=multiplies: (a * b if times else a / b) * s, [*parts, other])
            return True
    return False


def _factor_out(step: Step, scaled: set[Step]) -> None:
    """u·s + (v·s + b), as Keras writes it, becomes (u + v)·s + b."""
    for first, second in (step.inputs, step.inputs[::-1]):
        second, *bias = _learned_operand(second, "add") or (second,)
        ours, theirs = (_learned_operand(value, "mul") if value.step in scaled else None for value in (first, second))
        if ours and theirs and ours[1] is theirs[1]:
            rewrite(step, lambda u, v, s, *b: (u + v) * s + b[0] if b else (u + v) * s, [ours[0], *theirs, *bias])
            return
