"""What a theorem may ask of a network's structure."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbounds._base import UnsupportedError, listed
from jaxbounds.network import Activation, Affine, Net, Reshape, Scale, check_net, steps_behind, tied_layers


class UnmetHypothesisError(UnsupportedError):
    """A refusal, before which `formula` puts its own name."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def require(holds: object, hypothesis: str, fault: str) -> None:
    """Unless `holds` is true, raises `UnsupportedError`: "NAME needs HYPOTHESIS, but FAULT"."""
    if not holds:
        raise UnmetHypothesisError(f"needs {hypothesis}, but {fault}")


def require_gains(net: Net) -> None:
    """Refuses a net with an operation, such as attention, whose Lipschitz constant is not known."""
    net._graph.require_gains()


def require_chain(net: Net) -> None:
    """Refuses a net in which branches meet."""
    graph = net._graph
    for index, node in enumerate(graph.nodes):
        if len(node.inputs) > 1:
            graph.require_gains()
            require(False, "a chain of layers", f"branches meet ({node.operation.label}) {graph.place(index)}")


def is_dense_chain(net: Net) -> bool:
    """Whether the net is what most papers study: matrices and activations applied to a vector, one after another."""
    graph = net._graph
    plain = all(isinstance(node.operation, Affine | Activation | Reshape) for node in graph.nodes[1:])
    return plain and graph.is_dense


class Between(NamedTuple):
    label: str
    place: str
    gain: float
    max_gain: float
    linear: bool
    homogeneous: bool
    at_zero: float
    scaling: bool
    unavoidable: bool
    elementwise: bool
    depth: int


def operations(net: Net) -> list[Between]:
    """Lists what lies between the layers, in execution order.

    Returns:
      A record for each operation. `label` and `place` name it in words. `gain` and `max_gain` are its Lipschitz
      constants in ℓ₂ and ℓ∞. `linear` and `homogeneous` (for positive factors) hold up to an added constant.
      `at_zero` is an activation's σ(0), and 0 for the others. `scaling` says that it multiplies by a fixed array,
      and `unavoidable` that every path from the input to the logits passes through it. `elementwise` marks an
      activation, and `depth` counts the operations that are not linear on the longest path up to and with it.
    """
    return list(_operations(net))


@functools.lru_cache(maxsize=8)
def _operations(net: Net) -> list[Between]:
    graph, found, oldest = net._graph, [], len(net._graph.nodes)
    depths = [0]
    for node in graph.nodes[1:]:
        depths.append(max(depths[source] for source in node.inputs) + (not node.operation.linear))
    for index in reversed(range(1, len(graph.nodes))):
        node = graph.nodes[index]
        operation = node.operation
        if node.layer is None:
            at_zero = operation.at_zero if isinstance(operation, Activation) else 0.0
            rules = operation.gain, operation.max_gain, operation.linear, operation.homogeneous, at_zero
            kinds = isinstance(operation, Scale), oldest >= index, isinstance(operation, Activation), depths[index]
            found.append(Between(operation.label, graph.place(index), *rules, *kinds))
        oldest = min(oldest, *node.inputs)
    return found[::-1]


@functools.lru_cache(maxsize=8)
def weight_count(net: Net) -> int:
    """Counts the weights that the net applies. Biases are left out, and a tied matrix counts once."""
    graph = net._graph
    repeats = {index for group in tied_layers(net) for index in group[1:]}
    kernels = [layer.kernel for i, layer in enumerate(graph.layers) if i not in repeats]
    counted = frozenset().union(*(kernel.leaves for kernel in kernels))
    nodes = [node for index, node in enumerate(graph.nodes) if index not in graph.shifts]
    others = {value for node in nodes for value in node.operation.reads if value.leaves - counted}
    return sum(math.prod(value.shape) for value in [*kernels, *others])


def require_no_hidden_weights(net: Net, *, trust_constants: bool = False) -> None:
    """Refuses a net that holds, outside its parameters, what may have come from the data and would not be paid for.

    Args:
      trust_constants: Accept frozen layers and fixed arrays. Batch statistics outside the parameters are accepted
        only in a frozen encoder: a part of the net that no trainable weight comes before.
    """
    check_net(net)
    graph = net._graph
    values = [*graph.weight_values, *(value for step in steps_behind(graph.weight_values) for value in step.inputs)]
    if graph.holds_trained_state:
        raise UnsupportedError(
            "this net holds batch statistics or other module state as constants, so the bound would not pay for them. "
            "Trace with all of it inside params: all of linen's variables, or nnx.state(model). What was "
            "fixed before the data was seen costs next to nothing if the reference holds it too."
        )
    arrays = [value.constant for value in values if value.constant is not None]
    arrays += [array for node in graph.nodes for array in node.operation.constants]
    frozen = [f"layer '{name}'" for name in graph.frozen_layers]
    held = frozen or dict.fromkeys(f"an array of shape {np.shape(array)}" for array in arrays if _varies(array))
    if held and not trust_constants:
        raise UnsupportedError(
            f"this net holds constants that the bound would not pay for: {listed(held)}. Put them inside params; or, "
            "if they were fixed without looking at the training data, say so with trust_constants=True."
        )


def _varies(array: Any) -> bool:
    """Whether a constant is more than one number. Masks count: pruning chooses them from the data."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return not is_key and np.unique(array).size > 1
