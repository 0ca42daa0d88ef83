"""A rule for each kind of step: it adds the step's nodes, or returns None, which leaves the step opaque."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_float
from jaxbounds.network import Add, Mask, MaxPool, Scale, Sort, Step, SumPool, Windows, derive
from jaxbounds.tracing import _layer_rules
from jaxbounds.tracing._builder import Builder, Flow
from jaxbounds.tracing._constants import array_of, fixed_arrays, is_fixed, is_float, number_of
from jaxbounds.tracing._elementwise import Adjustment, adjust

Rule = Callable[[Builder, Step, Sequence[Flow]], Flow | list[Flow] | None]


def _activation(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    return builder.add(step.options["activation"], flows, flows[0].shape)


def _negated(builder: Builder, flow: Flow) -> Flow:
    return builder.add(Scale(np.array(-1.0)), [flow], flow.shape)


def _sum(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    if len(flows) != 2:
        return None
    shape = step.outputs[0].shape
    first, second = (builder.broadcast(flow, shape) for flow in flows)
    return builder.add(Add(), [first, _negated(builder, second) if step.name == "sub" else second], shape)


def _pooled(builder: Builder, flow: Flow, windows: Windows, reduction: str) -> Flow:
    if reduction == "min":
        return _negated(builder, _pooled(builder, _negated(builder, flow), windows, "max"))
    operation = MaxPool(windows) if reduction == "max" else SumPool(windows, np.ones((1,) * len(flow.shape)))
    return builder.add(operation, [flow], windows.output_shape)


def _reduce(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    windows = Windows.whole(flows[0].shape, tuple(step.options["axes"]))
    return builder.reshape(_pooled(builder, flows[0], windows, step.name[-3:]), step.outputs[0].shape)


def _reduce_window(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    options, (flow,) = step.options, flows
    if set(options["base_dilation"]) - {1}:
        return None
    size, strides, dilation = (
        tuple(map(int, options[key])) for key in ("window_dimensions", "window_strides", "window_dilation")
    )
    padding = tuple((int(low), int(high)) for low, high in options["padding"])
    return _pooled(builder, flow, Windows(flow.shape, size, strides, padding, dilation), step.name[-3:])


def _extremum(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    """The larger or smaller of two activations, as in maxout: a pooling over their stack."""
    if len(flows) != 2:
        return None
    shape = step.outputs[0].shape
    stack = builder.concatenate([builder.reshape(builder.broadcast(flow, shape), (1, *shape)) for flow in flows], 0)
    return builder.reshape(_pooled(builder, stack, Windows.whole(stack.shape, (0,)), step.name), shape)


def _reshape(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    order = step.options.get("dimensions") if step.name == "reshape" else None
    return builder.reshape(builder.transpose(flows[0], order) if order else flows[0], step.outputs[0].shape)


def _transpose(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    return builder.transpose(flows[0], step.options["permutation"])


def _broadcast(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    axes, shape = list(step.options["broadcast_dimensions"]), step.outputs[0].shape
    if axes != sorted(axes):
        return None
    sizes = dict(zip(axes, flows[0].shape, strict=True))
    return builder.broadcast(builder.reshape(flows[0], [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    options = step.options
    strides = options["strides"] or (1,) * len(flows[0].shape)
    return builder.take(flows[0], list(map(np.arange, options["start_indices"], options["limit_indices"], strides)))


def _reverse(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    axes = step.options["dimensions"]
    return builder.take(flows[0], [np.arange(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(flows[0].shape)])


def _split(builder: Builder, step: Step, flows: Sequence[Flow]) -> list[Flow]:
    axis, flow = step.options["axis"], flows[0].shared()
    sizes = step.options.get("sizes", [1] * flow.shape[axis])
    pieces = np.split(np.arange(flow.shape[axis]), np.cumsum(sizes)[:-1])
    taken = [builder.take_along(flow, axis, piece) for piece in pieces]
    return [builder.reshape(piece, output.shape) for piece, output in zip(taken, step.outputs, strict=True)]


def _with_fill(builder: Builder, step: Step, flow: Flow) -> Flow:
    """Adds what a pad or a join puts beside the input's entries: the step's output at a zero input."""
    fills = [value for value in step.inputs if not value.on_input]
    if all(not math.prod(value.shape) or number_of(value) == 0 for value in fills):
        return flow

    def at_zero(*arrays: jax.Array) -> jax.Array:
        given = iter(arrays)
        operands = [jnp.zeros(value.shape, value.dtype) if value.on_input else next(given) for value in step.inputs]
        return as_float(step.function(*operands)[0])

    return adjust(builder, flow, [Adjustment("plus", derive("fill", at_zero, flow.shape, *fills))])


def _pad(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    if step.inputs[1].on_input:
        return None
    indices = []
    for size, total, (low, _, between) in zip(
        flows[0].shape, step.outputs[0].shape, step.options["padding_config"], strict=True
    ):
        source, remainder = np.divmod(np.arange(total) - low, between + 1)
        indices.append(np.where((remainder == 0) & (source >= 0) & (source < size), source, -1))
    return _with_fill(builder, step, builder.take(flows[0], indices))


def _join(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow:
    if step.name == "stack":
        axis = step.options["axis"]
        flows = [builder.reshape(flow, (*flow.shape[:axis], 1, *flow.shape[axis:])) for flow in flows]
        sizes = [1] * len(step.inputs)
    else:
        axis = step.options["dimension"]
        sizes = [value.shape[axis] for value in step.inputs]
    on_input = np.repeat([value.on_input for value in step.inputs], sizes)
    spread = np.where(on_input, np.cumsum(on_input) - 1, -1)
    return _with_fill(builder, step, builder.take_along(builder.concatenate(flows, axis), axis, spread))


def _pick(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    """Any step that only copies entries to fixed places: running it on their numbers shows where each goes."""
    source, *positions = step.inputs
    size = math.prod(source.shape)
    if not all(map(is_fixed, positions)) or not is_float(source) or size >= 2**24:
        return None
    numbers = np.arange(size, dtype=np.float32).reshape(source.shape)
    first, second = (fixed_arrays(step.outputs, {source: numbers + k})[0].ravel() for k in (0, 1))
    # An entry that did not follow its source is a fill value for an index out of range.
    copied = second == first + 1
    if not (copied | (first == 0)).all():
        return None
    picked = builder.take(builder.reshape(flows[0], (size,)), [np.where(copied, first, -1).astype(int)])
    return builder.reshape(picked, step.outputs[0].shape)


def _gather(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    return _pick(builder, step, flows) if step.inputs[0].on_input else _layer_rules.embedding(builder, step, flows)


def _convolution(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    """A fixed kernel with a single 1 for each output only extracts patches, as for a locally connected layer."""
    if is_fixed(kernel := step.inputs[1]) and not kernel.random:
        weights = np.broadcast_to(array_of(kernel), kernel.shape)
        axis = step.options["dimension_numbers"].rhs_spec[0]
        by_unit = np.moveaxis(weights, axis, 0).reshape(kernel.shape[axis], -1)
        if np.isin(by_unit, (0, 1)).all() and (by_unit.sum(1) == 1).all() and (picked := _pick(builder, step, flows)):
            return picked
    return _layer_rules.convolution(builder, step, flows)


def _sort(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    return builder.add(Sort(step.options["dimension"]), flows, flows[0].shape) if len(step.inputs) == 1 else None


def _mask(builder: Builder, step: Step, flows: Sequence[Flow]) -> Flow | None:
    choice, *cases = step.inputs
    kept = int(cases[-1].on_input)
    fill = number_of(cases[1 - kept]) if len(cases) == 2 and is_fixed(choice) else None
    if fill is None:
        return None
    mask = np.broadcast_to(found := array_of(choice) == kept, found.shape or (1,) * len(flows[0].shape))
    return builder.add(Mask(mask, fill), flows, flows[0].shape)


def absorb_infinite_padding(step: Step) -> None:
    """Rewrites a max pool of a value padded with −inf as a max pool with that padding."""
    pad = step.inputs[0].step if step.name == "reduce_window_max" else None
    if pad is None or pad.name != "pad" or number_of(pad.inputs[1]) != -math.inf:
        return
    config = np.array(pad.options["padding_config"])
    if (config >= 0).all() and not config[:, 2].any() and set(step.options["base_dilation"]) == {1}:
        step.inputs = pad.inputs[:1]
        step.options = {**step.options, "padding": (config[:, :2] + step.options["padding"]).tolist()}


ARITHMETIC: dict[str, Rule] = {
    "activation": _activation,
    "dot_general": _layer_rules.dense,
    "conv_general_dilated": _convolution,
    "sort": _sort,
    "select_n": _mask,
    **dict.fromkeys(("add", "add_any", "sub"), _sum),
    **dict.fromkeys(("max", "min"), _extremum),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _reduce),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _reduce_window),
    "pad": _pad,
    **dict.fromkeys(("concatenate", "stack"), _join),
}
REARRANGEMENTS: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "rev": _reverse,
    **dict.fromkeys(("split", "unstack"), _split),
    "gather": _gather,
    **dict.fromkeys(("dynamic_slice", "tile"), _pick),
}


def rule_for(step: Step) -> Rule | None:
    # Integer arithmetic wraps round, so only rearranging is linear for every dtype.
    return REARRANGEMENTS.get(step.name) or (ARITHMETIC.get(step.name) if is_float(step.outputs[0]) else None)
