"""Checks that a model computes the same for an example in a batch of any size, and at any place in it.

Programs that are alike need no numbers. Where they differ, the model is tried on random weights and inputs.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import UnsupportedError
from jaxbounds.network import Step, Value, steps_behind
from jaxbounds.tracing._constants import collapsed, is_float, undecorated
from jaxbounds.tracing._digest import numbers_in, options_text
from jaxbounds.tracing._models import Program

_LARGE_ENTRIES, _LARGE_SIZES = 2**24, (64, 2**17)
_MOST_TRIED_ENTRIES = 2**27
# JAX leaves these out, or adds them, where an axis has one entry.
_RESHAPES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "convert_element_type"}
_INDEXING = {"gather", "dynamic_slice", "dynamic_update_slice", "while", "cond"}
_WHOLE_NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")


def require_any_batch_size(
    program: Callable[[int], Program], single: Program, some: Program, arguments: Mapping[str, Value], given: int
) -> None:
    """Compares the programs for one example, for `some`, for two, for a large batch and for the `given` size."""
    widest = max(math.prod(v.shape) for s in steps_behind([single.output]) for v in s.outputs if v.on_input)
    large = int(np.clip(_LARGE_ENTRIES // widest, *_LARGE_SIZES))
    numbers, outline, (words, counts) = fixed_numbers(single.output), _outline(single.output), _spelling(some.output)
    base = some.inputs[0].shape[0]
    if _reaches_along_batch(some) and _agree(single, some, arguments) is False:
        raise _dependence(base)
    for size in sorted({2, base, large, max(2, min(given, large))}):
        other = program(size)
        if fixed_numbers(other.output) != numbers or other.output.shape != (size, *some.output.shape[1:]):
            raise _dependence(size)
        its_words, its_counts = _spelling(other.output)
        pairs = zip(counts, its_counts, strict=False)
        alike = its_words == words and all(a == b or a * size == b * base for a, b in pairs)
        if alike and _outline(other.output) == outline:
            continue
        if size * widest > _MOST_TRIED_ENTRIES or not _agree(single, other, arguments):
            raise _dependence(size)


def _reaches_along_batch(program: Program) -> bool:
    """Whether a step writes to places that it names, or sums constants over the batch. Either may be harmless."""
    batch = program.inputs[0].shape[0]

    def batch_axes(value: Value) -> int:
        return sum(size % batch == 0 for size in value.shape if size)

    def reaches(step: Step) -> bool:
        if step.name.startswith(("scatter", "dynamic_update_slice")):
            return True
        kept = batch_axes(step.outputs[0])
        runs_along = kept > 0 and step.name.startswith(("cum", "reduce_window"))
        return not step.outputs[0].on_input and (runs_along or any(batch_axes(v) > kept for v in step.inputs))

    return any(map(reaches, steps_behind([program.output])))


def _dependence(size: int) -> ValueError:
    return ValueError(
        "the model's output for an example depends on the batch size, or on the example's place in the batch: it "
        f"computes something else for {size} examples than for one. Take len(x) and x.shape[0] out of its arithmetic."
    )


def fixed_numbers(output: Value) -> set[float]:
    """The single numbers with which a program does floating-point arithmetic."""
    steps = [step for step in steps_behind([output]) if is_float(step.outputs[0]) and step.name not in _INDEXING]
    roots = {undecorated(value) for step in steps for value in step.inputs}
    numbers = {
        float(root.constant) for root in roots if root.constant is not None and not root.shape and _is_real(root)
    }
    return {number for number in numbers if not math.isnan(number)}


def _is_real(value: Value) -> bool:
    return is_float(value) or jnp.issubdtype(value.dtype, jnp.integer)


def _content(value: Value) -> Any:
    """Equal for constants that differ only in how often they are repeated."""
    if value.constant is None or value.learned:
        return value.on_input or sorted(value.leaves)
    return zlib.crc32(collapsed(numbers_in(value.constant)).tobytes())


def _outline(output: Value) -> int:
    """A hash of what is computed from what, which no reshaping changes."""
    known: dict[Value, int] = {}

    def of(value: Value) -> int:
        return known[value] if value in known else hash(str(_content(value)))

    for step in steps_behind([output]):
        # Picking one entry of each example counts the examples, and is checked by `observe`.
        inputs = step.inputs[:1] if step.name == "gather" else step.inputs
        length = step.outputs[0].shape[step.options["dimension"]] if step.name == "iota" else 0
        found = of(inputs[0]) if step.name in _RESHAPES else hash((step.name, length, *map(of, inputs)))
        known.update((value, found + place) for place, value in enumerate(step.outputs))
    return of(output)


def _spelling(output: Value) -> tuple[str, list[int]]:
    """The whole program as text without its whole numbers, and those numbers, which may grow with the batch."""
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        if value.constant is not None and not value.shape and jnp.issubdtype(value.dtype, jnp.integer):
            return str(value.constant)
        return names.setdefault(value, f"v{len(names)}")

    def line(step: Step) -> str:
        return f"{step.name} {options_text(step)} {[(name(v), v.shape) for v in (*step.inputs, *step.outputs)]}"

    text = "\n".join(map(line, steps_behind([output])))
    return _WHOLE_NUMBER.sub("#", text), list(map(int, _WHOLE_NUMBER.findall(text)))


def _agree(single: Program, batched: Program, arguments: Mapping[str, Value]) -> bool | None:
    """None if the outputs were all 0 or not finite, which shows nothing."""
    rng = np.random.default_rng(0)

    def draw(value: Value) -> Any:
        if not _is_real(value):
            return jnp.ones(value.shape, value.dtype)
        if not is_float(value):
            return rng.integers(2, size=value.shape).astype(value.dtype)
        if value.on_input:
            return rng.standard_normal(value.shape, np.float32)
        # A vector may be a variance.
        spread = math.prod(value.shape[:-1]) ** -0.5
        return (rng.random(value.shape, np.float32) * 2 - 1) * spread + np.float32(1.5 * (len(value.shape) < 2))

    def both(leaves: list[Any], x: list[Any]) -> tuple[jax.Array, jax.Array]:
        together = batched.run(leaves, x)
        alone = jax.vmap(lambda one: single.run(leaves, [array[None] for array in one]))(x)
        return together, alone.reshape(together.shape)

    try:
        with jax.ensure_compile_time_eval():
            results = jax.jit(both)(list(map(draw, arguments.values())), list(map(draw, batched.inputs)))
    except NotImplementedError as error:
        raise UnsupportedError(
            f"the model cannot be run on one example at a time ({str(error).partition(chr(10))[0]}). "
            "Trace a version of it that is written without that step."
        ) from error
    together, alone = (np.asarray(result, np.float64) for result in results)
    finite = np.abs(alone[np.isfinite(alone)])
    close = np.isclose(together, alone, 0, max(1e-4, 8 * single.precision) * finite.max(initial=0), equal_nan=True)
    return None if close.all() and not finite.any() else bool(close.all())
