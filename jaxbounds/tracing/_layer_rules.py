"""Products, convolutions and lookups with a weight, brought into the layouts that layers use."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from jaxbounds.linalg import ConvGeometry
from jaxbounds.network import Conv, Dense, Embedding, Opaque, Step, rearranged
from jaxbounds.tracing._builder import Builder, Draft, Flow
from jaxbounds.tracing._constants import is_float


def _without(rank: int, *groups: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in group for group in groups)]


def dense(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    if len(flows) != 1:
        return None
    (flow,) = flows
    side = 0 if step.inputs[0].on_input else 1
    weight = step.inputs[1 - side]
    contracted, paired = step.options["dimension_numbers"]
    summed, weight_summed, batch, weight_batch = contracted[side], contracted[1 - side], paired[side], paired[1 - side]
    free, weight_free = (
        _without(len(flow.shape), summed, batch),
        _without(len(weight.shape), weight_summed, weight_batch),
    )
    positions, units = [flow.shape[axis] for axis in free], [weight.shape[axis] for axis in weight_free]
    blocks = [flow.shape[axis] for axis in batch]
    groups, fan_in = math.prod(blocks), math.prod(flow.shape[axis] for axis in summed)
    outputs = groups * math.prod(units)
    flow = builder.transpose(flow, [*free, *batch, *summed])
    order = [*weight_summed, *weight_batch, *weight_free]
    if groups == 1:
        draft = Draft(Dense(), rearranged(weight, order, (fan_in, outputs)), None, weight)
        leading = positions
    else:
        # A matrix for each head or block is a grouped convolution with one tap.
        geometry = ConvGeometry((1,), (1,), (1,), ((0, 0),), (1,), (1,), groups, (False,))
        draft = Draft(Conv(geometry), rearranged(weight, order, (1, fan_in, outputs)), None, weight)
        leading = [math.prod(positions), 1]
    flow = builder.reshape(flow, [*leading, groups * fan_in])
    flow = builder.add_layer(draft, flow, [*leading, outputs], np.arange(outputs))
    flow = builder.reshape(flow, [*positions, *blocks, *units])
    parts = np.split(np.arange(len(flow.shape)), [len(positions), len(positions) + len(blocks)])
    return builder.transpose(flow, np.concatenate([parts[1], parts[2 * side], parts[2 - 2 * side]]).tolist())


def looked_up_axis(step: Step) -> int | None:
    """The axis of a learned table, if a `gather` picks whole rows along it by the input."""
    (table, indices), numbers = step.inputs, step.options["dimension_numbers"]
    if table.on_input or not table.learned or not indices.on_input or numbers.operand_batching_dims:
        return None
    cut = [axis for axis, size in enumerate(step.options["slice_sizes"]) if size < table.shape[axis]]
    return (
        cut[0]
        if len(cut) == 1 and step.options["slice_sizes"][cut[0]] == 1 and cut[0] in numbers.start_index_map
        else None
    )


def embedding(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    axis, (table, indices), options = looked_up_axis(step), step.inputs, step.options
    # Indices pass through float32.
    if axis is None or not is_float(table) or table.shape[axis] > 2**24:
        return None
    numbers, shape = options["dimension_numbers"], step.outputs[0].shape
    column = numbers.start_index_map.index(axis)
    lookup = Step("gather", lambda found: [found[..., column]], (indices,), scope=step.scope)
    lookup.produce([jax.ShapeDtypeStruct(indices.shape[:-1], indices.dtype)])
    flow = builder.add(Opaque(lookup, 0, "an embedding lookup"), flows, indices.shape[:-1])
    units = math.prod(table.shape) // table.shape[axis]
    kernel = rearranged(table, [axis, *_without(len(table.shape), [axis])], (table.shape[axis], units))
    fill = None if options["fill_value"] is None or math.isnan(options["fill_value"]) else float(options["fill_value"])
    draft = Draft(Embedding(options["mode"] != lax.GatherScatterMode.FILL_OR_DROP, fill), kernel, None, table)
    flow = builder.add_layer(draft, flow, (*flow.shape, units), np.arange(units))
    order = [*_without(len(shape), numbers.offset_dims), *numbers.offset_dims]
    return builder.transpose(builder.reshape(flow, [shape[place] for place in order]), np.argsort(order).tolist())


def convolution(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    options, weight = step.options, step.inputs[1]
    if weight.on_input or options["batch_group_count"] != 1:
        return None
    (batch, channel, *space), (units, fan_in, *taps), (out_batch, out_channel, *out_space) = options[
        "dimension_numbers"
    ]
    kernel_shape = [weight.shape[axis] for axis in (*taps, fan_in, units)]
    flow, padding, circular = _absorb_padding(builder, flows[0], step, space, kernel_shape)
    geometry = ConvGeometry(
        input_shape=tuple(flow.shape[axis] for axis in space),
        kernel_shape=tuple(kernel_shape[:-2]),
        strides=tuple(map(int, options["window_strides"])),
        padding=padding,
        input_dilation=tuple(map(int, options["lhs_dilation"])),
        kernel_dilation=tuple(map(int, options["rhs_dilation"])),
        groups=int(options["feature_group_count"]),
        circular=circular,
    )
    draft = Draft(Conv(geometry), rearranged(weight, (*taps, fan_in, units), kernel_shape), None, weight)
    layout = (out_batch, *out_space, out_channel)
    shape = [step.outputs[0].shape[axis] for axis in layout]
    flow = builder.add_layer(draft, builder.transpose(flow, (batch, *space, channel)), shape, np.arange(shape[-1]))
    return builder.transpose(flow, np.argsort(layout).tolist())


def _absorb_padding(
    builder: Builder, flow: Flow, step: Step, space: Sequence[int], kernel_shape: Sequence[int]
) -> tuple[Flow, tuple[tuple[int, int], ...], tuple[bool, ...]]:
    """Makes a zero or circular pad before a convolution part of it: alone, a circular pad has a gain above 1."""
    base, indices = builder.view(flow)
    padding, circular = [], []
    for position, axis in enumerate(space):
        low, high = map(int, step.options["padding"][position])
        index, size = indices[axis], base.shape[axis]
        added, wraps = len(index) - size, False
        if added > 0 and step.options["lhs_dilation"][position] == 1:
            before = int(np.argmax(index == 0))
            ramp = np.arange(len(index)) - before
            reach = (kernel_shape[position] - 1) * step.options["rhs_dilation"][position]
            # With more wrapped than the kernel reaches, one tap would read an input twice, which the bounds rule out.
            wraps = (low, high) == (0, 0) and before <= added <= reach and np.array_equal(index, ramp % size)
            zeros = before <= added and np.array_equal(index, np.where((ramp >= 0) & (ramp < size), ramp, -1))
            if wraps or zeros:
                low, high, indices[axis] = low + before, high + added - before, np.arange(size)
        padding.append((low, high))
        circular.append(bool(wraps))
    if tuple(map(len, indices)) != flow.shape:
        flow = builder.take(base, indices)
    return flow, tuple(padding), tuple(circular)
