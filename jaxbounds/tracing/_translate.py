"""Walks a program along the input's path and turns each step into nodes."""

import math
from collections.abc import Mapping, Sequence

import jax

from jaxbounds._base import UnsupportedError
from jaxbounds.network import Opaque, Part, Step, Value, steps_behind
from jaxbounds.tracing._builder import Builder, Flow
from jaxbounds.tracing._constants import is_root, number_of, readers_of
from jaxbounds.tracing._elementwise import Adjustment, adjust, adjustments_of
from jaxbounds.tracing._jaxprs import subprograms
from jaxbounds.tracing._rules import absorb_infinite_padding, rule_for


def translate(x: Sequence[Value], output: Value, *, is_array: bool) -> tuple[Builder, Flow]:
    """The nodes of the program from the input's arrays to `output`, and the one that gives the output."""
    for step in steps_behind([output]):
        absorb_infinite_padding(step)
    steps = [step for step in steps_behind([output]) if step.outputs[0].on_input]
    readers = readers_of(steps)
    whole = Flow(0, x[0].shape if is_array else (1, sum(math.prod(value.shape) for value in x)))
    builder = Builder(whole.shape)
    flows = {value: whole if is_array else builder.add(Part(i), [whole], value.shape) for i, value in enumerate(x)}
    absorbed: set[Step] = set()
    for step in steps:
        if step in absorbed:
            continue
        inputs = [flows[v] if len(readers[v]) == 1 else flows[v].shared() for v in step.inputs if v.on_input]
        adjustments = adjustments_of(step)
        if adjustments is None:
            flows.update(zip(step.outputs, _nodes_of(builder, step, inputs), strict=True))
            continue
        # A batch norm is several steps in a row, which must become one layer if they cannot be folded.
        (result,) = step.outputs
        while len(readers[result]) == 1 and readers[result][0].outputs[0].shape == result.shape:
            (following,) = readers[result]
            more = adjustments_of(following)
            if more is None:
                break
            adjustments += more
            absorbed.add(following)
            (result,) = following.outputs
        flow = builder.broadcast(inputs[0], result.shape)
        if _scales_scores(adjustments[-1], result, readers):
            flow, adjustments = adjust(builder, flow, adjustments[:-1]).shared(), adjustments[-1:]
        flows[result] = adjust(builder, flow, adjustments)
    return builder, flows[output]


def _scales_scores(adjustment: Adjustment, result: Value, readers: Mapping[Value, list[Step]]) -> bool:
    """Some libraries scale attention's queries and others its scores, so that number belongs to no layer."""
    while len(readers[result]) == 1 and readers[result][0].name in ("transpose", "reshape", "squeeze"):
        result = readers[result][0].outputs[0]
    products = (step.name == "dot_general" and all(v.on_input for v in step.inputs) for step in readers[result])
    return adjustment.kind != "plus" and any(products) and number_of(adjustment.operand) is not None


def _nodes_of(builder: Builder, step: Step, inputs: Sequence[Flow]) -> list[Flow]:
    rule = rule_for(step)
    result = rule(builder, step, inputs) if rule else None
    if result is not None:
        return result if isinstance(result, list) else [result]
    _require_runnable(step, builder.runnable)
    kind = _construct(step)
    return [builder.add(Opaque(step, i, kind), inputs, value.shape) for i, value in enumerate(step.outputs)]


def _require_runnable(step: Step, runnable: set[str]) -> None:
    """The graph runs on one example and is mapped over the rest, which not every primitive allows."""
    if step.name in runnable and not subprograms(step.options):
        return
    kinds = [jax.ShapeDtypeStruct((2,) * value.on_input + value.shape, value.dtype) for value in step.inputs]
    try:
        jax.eval_shape(jax.vmap(step.function, tuple(0 if value.on_input else None for value in step.inputs)), *kinds)
    except Exception as error:
        raise UnsupportedError(
            f"the model uses {step.name}, which cannot be run on one example at a time ({type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}). Trace a version of the model that is written without it."
        ) from error
    runnable.add(step.name)


def _construct(step: Step) -> str:
    """What an opaque step is likely part of; for messages only."""
    if step.name == "dot_general":
        return "attention or another product of activations"
    if is_root(step):
        return "layer norm or another normalization by the input"
    if step.name == "gather" and not step.inputs[0].on_input:
        return "a lookup in a table"
    if step.name == "div" and step.inputs[0].step is not None and step.inputs[0].step.name == "exp":
        return "softmax"
    if step.name == "select_n" and any(_is_learned_multiple(value) for value in step.inputs):
        return "an activation with a learned slope"
    return ""


def _is_learned_multiple(value: Value) -> bool:
    return value.step is not None and value.step.name == "mul" and any(factor.leaves for factor in value.step.inputs)
