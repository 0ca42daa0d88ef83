"""Finds where a model applies a mask, by what the steps compute."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxbounds.network import Masks, Step, Value, compute, steps_behind
from jaxbounds.tracing._axes import Axes, long_axes
from jaxbounds.tracing._constants import is_float, readers_of, undecorated

_APPLYING = {"select_n", "mul", "add", "sub", "min"}
_LAYERS = {"dot_general", "conv_general_dilated", "gather"}
# The exponential of a score below this is 0.
_RULED_OUT = -1e4


def may_mask(output: Value) -> bool:
    return any(map(_is_meeting, steps_behind([output])))


def masks_of(inputs: Sequence[Value], output: Value) -> Masks | None:
    """Of a program for one example, whose steps have not been rewritten."""
    steps = steps_behind([output])
    if not (meetings := list(filter(_is_meeting, steps))):
        return None
    sides = list(dict.fromkeys(undecorated(value) for step in meetings for value in step.inputs if _is_side(value)))
    along = _along_positions(steps, meetings, output)

    def arrays(x: Sequence[jax.Array]) -> list[jax.Array]:
        return compute(sides, dict(zip(inputs, x, strict=True)))

    def shut(x: Sequence[jax.Array]) -> jax.Array:
        known = dict(zip(inputs, x, strict=True))
        return functools.reduce(jnp.logical_or, (_shut_by(step, axes, known) for step, axes in along))

    return Masks(arrays, shut if along else None)


def _is_side(value: Value) -> bool:
    """Whether it is made from the inputs alone."""
    return value.on_input and not value.learned


def _is_meeting(step: Step) -> bool:
    """Whether such a value meets a learned one, other than as a layer's input."""
    learned = [value for value in step.inputs if value.learned]
    is_layer = step.name in _LAYERS and not any(value.on_input for value in learned)
    return bool(learned) and not is_layer and any(map(_is_side, step.inputs))


def _along_positions(steps: Sequence[Step], meetings: Sequence[Step], output: Value) -> list[tuple[Step, list[int]]]:
    """The meetings that have the outputs' positions as an axis, each kind once, with those axes."""
    if len(long := long_axes(output.shape)) != 2:
        return []
    axes, readers, found = Axes(steps), readers_of(steps), {}
    for step in (step for step in meetings if step.name in _APPLYING and is_float(step.outputs[0])):
        (result,) = step.outputs
        # A flag times a learned vector is an embedding of the flag.
        if step.name == "mul" and not all(value.on_input for value in step.inputs):
            continue
        if own := [axis for axis in long_axes(result.shape) if axes.of(result, axis) == axes.of(output, long[0])]:
            # Nor is it a mask if it only switches a branch that is then added to others.
            if len(own) == 1 and readers[result] and all(map(_joins_branches, readers[result])):
                continue
            sides = tuple(undecorated(value) for value in step.inputs if _is_side(value))
            found[step.name, result.shape, sides] = step, own
    return list(found.values())


def _joins_branches(step: Step) -> bool:
    return step.name == "add" and all(value.on_input and value.learned for value in step.inputs)


def _shut_by(step: Step, axes: Sequence[int], known: dict[Value, Any]) -> jax.Array:
    """A position is shut if the step lets nothing of it through, as a query, as a key, or as a row."""
    fixed = [value for value in step.inputs if not value.learned]
    arrays = dict(zip(fixed, compute(fixed, known), strict=True))

    def applied(level: jax.Array) -> jax.Array:
        return step.function(*(jnp.full(v.shape, level, v.dtype) if v.learned else arrays[v] for v in step.inputs))[0]

    result, slope = jax.jvp(applied, (0.0,), (1.0,))
    blocked = (slope == 0) | (result <= _RULED_OUT)
    whole = jnp.stack([jnp.moveaxis(blocked, axis, 0).reshape(blocked.shape[axis], -1).all(1) for axis in axes])
    # A factor that only happens to be 0 somewhere, such as a rotary position's sine, is no mask.
    return whole.any(0) & ((slope == 0) | (abs(slope) == 1)).all()
