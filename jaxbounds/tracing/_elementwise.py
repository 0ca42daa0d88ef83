"""Scales and shifts: folded into the layer before them, or else a diagonal layer or an operation."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_float, floating, stop_gradient, xp
from jaxbounds.network import Bias, Diagonal, Reshape, Scale, Shape, Shift, Step, SumPool, Value, constant, derive
from jaxbounds.tracing._builder import Builder, Draft, Flow
from jaxbounds.tracing._constants import array_of, is_fixed, is_float, number_of, varying_shape

# In units of the smallest normal number. Beside an entry of this size, those that underflow are below its rounding.
_FAINTEST = 2.0**30
_MINUS_ONE = constant(np.float32(-1))


class Adjustment(NamedTuple):
    """Multiplies by, divides by or adds a value that does not depend on the input."""

    kind: Literal["times", "over", "plus"]
    operand: Value


def adjustments_of(step: Step) -> list[Adjustment] | None:
    """What a step does to its one input-dependent operand, if that is only to scale and shift it."""
    name, inputs = step.name, step.inputs
    if sum(value.on_input for value in inputs) != 1 or not is_float(step.outputs[0]):
        return None
    other = next((value for value in reversed(inputs) if not value.on_input), _MINUS_ONE)
    if name in ("neg", "mul"):
        return [Adjustment("times", other)]
    if name == "div" and inputs[0].on_input:
        return [Adjustment("over", other)]
    if name in ("add", "add_any"):
        return [Adjustment("plus", other)]
    if name == "sub" and inputs[0].on_input:
        return [Adjustment("plus", derive("neg", xp.negative, other.shape, other))]
    if name == "sub":
        return [Adjustment("times", _MINUS_ONE), Adjustment("plus", other)]
    if name == "select_n" and len(inputs) == 3 and not inputs[0].on_input:
        kept = 1 if inputs[2].on_input else 0
        fill = number_of(other)
        # One fixed fill is a `Mask`. One that is not finite cannot be multiplied and added.
        if fill and (is_fixed(inputs[0]) or not math.isfinite(fill)):
            return None
        mask = derive("mask", lambda choice: as_float(choice == kept), inputs[0].shape, inputs[0])
        if fill == 0:
            return [Adjustment("times", mask)]
        rest = derive("fill", lambda mask, fill: jnp.where(mask, 0, fill), other.shape, mask, other)
        return [Adjustment("times", mask), Adjustment("plus", rest)]
    return None


def adjust(builder: Builder, flow: Flow, adjustments: Sequence[Adjustment]) -> Flow:
    """Applies a run of scales and shifts, whose operands broadcast to the flow's shape."""
    remaining = [adjustment for adjustment in adjustments if not _does_nothing(adjustment)]
    while remaining:
        first = remaining[0]
        if _fold(flow, first):
            del remaining[0]
        elif diagonal := _diagonal(builder, flow, remaining):
            flow = diagonal
        else:
            flow = _fixed(builder, flow, first) if is_fixed(first.operand) else _bias(builder, flow, first.operand)
            del remaining[0]
    return flow


def _diagonal(builder: Builder, flow: Flow, adjustments: Sequence[Adjustment]) -> Flow | None:
    """A learned factor is no free gain, so it opens a layer. That takes in what precedes it too, such as a mean."""
    place = next((i for i, (kind, operand) in enumerate(adjustments) if kind != "plus" and operand.learned), None)
    if place is None:
        return None
    factors = [operand for kind, operand in adjustments if kind != "plus" and operand.learned]
    shape = np.broadcast_shapes(*(_varying(operand, flow) for operand in factors))
    for _, operand in adjustments[:place]:
        if np.broadcast_shapes(shape, _varying(operand, flow)) != shape or not _is_finite(operand):
            return None
    namesake = max(factors, key=lambda operand: bool(operand.leaves))
    draft = Draft(Diagonal(shape), constant(np.ones((1, math.prod(shape)), np.float32)), None, namesake)
    return builder.add_layer(draft, flow, flow.shape, np.arange(math.prod(shape)).reshape(shape))


def _bias(builder: Builder, flow: Flow, operand: Value) -> Flow:
    shape = _varying(operand, flow)

    def unrepeated(array: jnp.ndarray) -> jnp.ndarray:
        return floating(array)[tuple(slice(size) for size in shape[: array.ndim])].reshape(shape)

    return builder.add(Bias("", derive("unrepeated", unrepeated, shape, operand)), [flow], flow.shape)


def _is_finite(operand: Value) -> bool:
    return not is_fixed(operand) or bool(np.isfinite(array_of(operand)).all())


def _does_nothing(adjustment: Adjustment) -> bool:
    return number_of(adjustment.operand) == (0 if adjustment.kind == "plus" else 1)


def _varying(operand: Value, flow: Flow) -> Shape:
    if is_fixed(operand):
        shape = array_of(operand).shape
    elif operand.step is not None and operand.step.name == "neg":
        return _varying(operand.step.inputs[0], flow)
    else:
        shape = varying_shape(operand)
    return shape or (1,) * len(flow.shape)


def _fold(flow: Flow, adjustment: Adjustment) -> bool:
    """Folds the adjustment into the flow's layer, if it is the same at all positions of each channel."""
    draft, (kind, operand) = flow.draft, adjustment
    if draft is None or flow.channels is None or not _is_finite(operand):
        return False
    shape = _varying(operand, flow)
    outputs = draft.kernel.shape[-1]
    channels, entries = np.broadcast_arrays(flow.channels, np.arange(math.prod(shape)).reshape(shape))
    entry_of = np.zeros(outputs, np.int32)
    entry_of[channels] = entries
    if not np.array_equal(entry_of[channels], entries):
        return False

    def per_channel(array: jnp.ndarray) -> jnp.ndarray:
        vector = floating(array)[tuple(slice(size) for size in shape[: array.ndim])].ravel()
        if vector.size == 1 or np.array_equal(entry_of, np.arange(vector.size)):
            return xp.broadcast_to(vector, (outputs,))
        return vector[entry_of]

    vector = derive("per_channel", per_channel, (outputs,), operand)
    if kind == "plus":
        draft.bias = vector if draft.bias is None else derive("add", xp.add, (outputs,), draft.bias, vector)
        return True
    name, function = ("mul", xp.multiply) if kind == "times" else ("div", xp.divide)

    def scaled(array: jnp.ndarray, by: jnp.ndarray) -> jnp.ndarray:
        return function(array, xp.broadcast_to(by, array.shape))

    def scaled_kernel(kernel: jnp.ndarray, by: jnp.ndarray) -> jnp.ndarray:
        """NaN if the whole kernel underflows: its norm would be 0, though a factor elsewhere may make up for it."""
        sizes = stop_gradient(xp.abs(kernel).reshape(-1, outputs).max(0))
        faint = xp.abs(function(sizes, stop_gradient(by))).max() < _FAINTEST * float(jnp.finfo(kernel.dtype).tiny)
        return scaled(kernel, by * xp.where(faint & ((sizes != 0) & (by != 0)).any(), xp.nan, 1).astype(by.dtype))

    draft.kernel = derive(name, scaled_kernel, draft.kernel.shape, draft.kernel, vector)
    draft.bias = draft.bias and derive(name, scaled, draft.bias.shape, draft.bias, vector)
    return True


def _fixed(builder: Builder, flow: Flow, adjustment: Adjustment) -> Flow:
    array = array_of(adjustment.operand).astype(np.float64).reshape(_varying(adjustment.operand, flow))
    if adjustment.kind == "plus":
        return builder.add(Shift(array), [flow], flow.shape)
    with np.errstate(divide="ignore"):
        factor = array if adjustment.kind == "times" else 1 / array
    # The division of a mean comes after its axes were dropped.
    reshaped = factor.size == 1 and isinstance(builder.operation(flow), Reshape)
    index = builder.source(flow).node if reshaped else flow.node
    node = builder.nodes[index]
    if flow.sole and isinstance(node.operation, SumPool):
        combined = node.operation.factor * (factor.item() if reshaped else factor)
        builder.nodes[index] = dataclasses.replace(node, operation=SumPool(node.operation.windows, combined))
        return flow
    return builder.add(Scale(factor), [flow], flow.shape)
