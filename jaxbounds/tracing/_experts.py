"""Rewrites a product with a stack of experts as one product for each, so that each is a layer.

A stack of experts has the shape of a stack of attention heads. They are told apart by use: the input chooses among
experts, by an index or by gates.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds.network import Step, Value, steps_behind
from jaxbounds.tracing._axes import Axes, Axis, dot_labels, long_axes
from jaxbounds.tracing._constants import is_root
from jaxbounds.tracing._flatten import rewrite
from jaxbounds.tracing._layer_rules import looked_up_axis


def split_experts(output: Value) -> None:
    steps = steps_behind([output])
    if not any(_is_stack(v) for step in steps if step.name in ("dot_general", "gather") for v in step.inputs):
        return
    axes = Axes(steps)
    products = [step for step in steps if step.name == "dot_general" and step.outputs[0].on_input]
    for step in products:
        for side in (0, 1):
            if step.inputs[1 - side].on_input and _split_chosen(step, side):
                break
    steps = steps_behind([output])
    gated = [(step, side) for step in products if step in steps and step.name == "dot_general" for side in (0, 1)]
    stacks = [(step, side, step.inputs[side]) for step, side in gated if _is_stack(step.inputs[side])]
    meetings = [s for s in steps if s.name in ("gather", "mul", "dot_general") and all(v.on_input for v in s.inputs)]
    # An expert's first matrix is chosen along the same axis as its last.
    chosen = {_gated_axis(stack, meetings, axes) for *_, stack in stacks}
    for step, side, stack in stacks:
        for axis in [axis for axis in long_axes(stack.shape) if axes.of(stack, axis) in chosen][:1]:
            _split_gated(step, side, axis)


def _is_stack(value: Value) -> bool:
    return value.learned and not value.on_input and len(long_axes(value.shape)) >= 3


def _einsum(*operands: Any) -> jax.Array:
    return jnp.einsum(*operands, precision=lax.Precision.HIGHEST)


def _without(labels: Sequence[int], label: int) -> list[int]:
    return [other for other in labels if other != label]


def _split_chosen(step: Step, side: int) -> bool:
    """x·W[choice], and x·(Σ gate·W), become Σ_e gate_e·(x·W_e). An expert reads only what is routed to it."""
    *sides, result = dot_labels(step)
    chosen, x = step.inputs[side], step.inputs[1 - side]
    labels, x_labels = (
        [found[axis] for axis in long_axes(v.shape)] for v, found in ((chosen, sides[side]), (x, sides[1 - side]))
    )
    while (source := chosen.step) is not None and _only_reorders(source):
        if source.name == "transpose":
            order = [axis for axis in source.options["permutation"] if source.inputs[0].shape[axis] > 1]
            labels = [labels[order.index(axis)] for axis in sorted(order)]
        chosen = source.inputs[0]
    selection = None if source is None else _selection(source)
    if selection is None:
        return False
    stack, axis, selector, gates_of, matrix_axes = selection
    # Two products with one stack can be read either way round.
    is_mixture = source is not None and source.name == "dot_general"
    if is_mixture and _gate_score(selector) < max(_gate_score(x), (True, -math.inf)):
        return False
    is_matrix = [place in matrix_axes for place in long_axes(chosen.shape)]
    matrix, routes = (
        [label for label, flag in zip(labels, is_matrix, strict=True) if flag == wanted] for wanted in (True, False)
    )
    # A matrix is summed over one axis and gives a new one. Queries are a product with a stack too, but give none.
    if set(matrix) <= set(result) or set(matrix) <= set(x_labels):
        return False
    result = [result[place] for place in long_axes(step.outputs[0].shape)]
    routed = list(dict.fromkeys([*routes, *x_labels]))
    outputs = list(dict.fromkeys([*routes, *result]))

    def by_expert(x: jax.Array, stack: jax.Array, selector: jax.Array) -> jax.Array:
        x, terms = x.squeeze().astype(stack.dtype), []
        for index, gate in enumerate(gates_of(selector)):
            gate, kernel = gate.squeeze().astype(x.dtype), lax.index_in_dim(stack, index, axis).squeeze()
            read = _einsum((gate != 0).astype(x.dtype), routes, x, x_labels, routed)
            terms.append(_einsum(gate, routes, _einsum(read, routed, kernel, matrix, outputs), outputs, result))
        return functools.reduce(operator.add, terms).reshape(step.outputs[0].shape)

    rewrite(step, by_expert, [x, stack, selector])
    return True


def _gate_score(value: Value) -> tuple[bool, float]:
    """Gates come from a softmax or a choice since the last product, or else are fewer than a matrix's inputs."""
    steps = steps_behind([value])
    products = {output for step in steps if step.name == "dot_general" for output in step.outputs}
    recent = {step.name for step in steps_behind([value], products)}
    return bool(recent & {"exp", "logistic", "top_k", "argmax", "eq"}), -math.prod(value.shape)


def _only_reorders(step: Step) -> bool:
    if step.name in ("squeeze", "broadcast_in_dim") or (step.name == "reshape" and not step.options["dimensions"]):
        before, after = ([size for size in value.shape if size != 1] for value in (step.inputs[0], step.outputs[0]))
        return before == after
    return step.name == "transpose"


def _selection(step: Step) -> tuple[Value, int, Value, Any, Sequence[int]] | None:
    """For a step that picks or mixes a stack's matrices by the input.

    Returns:
      The stack and its experts' axis; the value that selects, and a function from it to each expert's gates; and the
      output's axes that are those of a matrix.
    """
    if step.name == "gather" and _is_stack(stack := step.inputs[0]) and (axis := looked_up_axis(step)) is not None:
        count = stack.shape[axis]

        def one_hot(indices: jax.Array) -> list[jax.Array]:
            return [jnp.clip(indices, 0, count - 1) == index for index in range(count)]

        return stack, axis, step.inputs[1], one_hot, step.options["dimension_numbers"].offset_dims
    if step.name != "dot_general" or not any(map(_is_stack, step.inputs)):
        return None
    side = int(step.inputs[0].on_input)
    summed, paired = step.options["dimension_numbers"]
    if len(summed[side]) != 1 or paired[side]:
        return None
    *sides, result = dot_labels(step)
    matrix_axes = [place for place, label in enumerate(result) if label in sides[side]]
    gates_of = functools.partial(jnp.unstack, axis=summed[1 - side][0])
    return step.inputs[side], summed[side][0], step.inputs[1 - side], gates_of, matrix_axes


def _gated_axis(stack: Value, steps: Sequence[Step], axes: Axes) -> Axis | None:
    """The axis of a stack along which one of the steps picks the results by the input, or weights them by gates."""
    own = {axes.of(stack, axis) for axis in long_axes(stack.shape)}
    return next((axis for step in steps for axis in _chosen_along(step, own, axes)), None)


def _chosen_along(step: Step, own: set[Axis], axes: Axes) -> set[Axis]:
    first, second = ({axes.of(value, axis) for axis in long_axes(value.shape)} & own for value in step.inputs)
    if step.name == "gather":
        picked = {axes.of(step.inputs[0], axis) for axis in step.options["dimension_numbers"].start_index_map} & own
        return picked if first - picked else set()
    readings = [(step.inputs[0], first, second), (step.inputs[1], second, first)]
    if len(first) == len(second) == 1:
        readings.sort(key=lambda reading: _gate_score(reading[0]), reverse=True)
    for gates, ours, theirs in readings:
        if len(ours) != 1 or not theirs - ours or not _gate_score(gates)[0] or _is_scale(gates):
            continue
        summed: Any = (
            step.options["dimension_numbers"][0][gates is step.inputs[1]] if step.name == "dot_general" else ()
        )
        # Attention's weights sum over the keys, and keep the heads apart.
        if (summed := {axes.of(gates, axis) for axis in summed if gates.shape[axis] > 1}) <= ours or ours <= summed:
            return ours
    return set()


def _is_scale(value: Value) -> bool:
    """Whether it normalizes, as the deviation of each head's queries does."""
    return value.step is not None and is_root(value.step)


def _split_gated(step: Step, side: int, axis: int) -> None:
    *sides, result = dot_labels(step)
    labels, x_labels = sides[side], sides[1 - side]
    expert = labels[axis]

    def by_expert(stack: jax.Array, x: jax.Array) -> jax.Array:
        terms = []
        for index in range(stack.shape[axis]):
            read = lax.index_in_dim(x, index, x_labels.index(expert), False) if expert in x_labels else x
            kernel = lax.index_in_dim(stack, index, axis, False)
            names = [_without(each, expert) for each in (x_labels, labels, result)]
            terms.append(_einsum(read, names[0], kernel, names[1], names[2]))
        return jnp.stack(terms, result.index(expert)) if expert in result else functools.reduce(operator.add, terms)

    rewrite(step, by_expert, [step.inputs[side], step.inputs[1 - side]])
