"""`Net`: the graph as users hold it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxbounds._base import Params, Printable, Report, filtered_jit
from jaxbounds.network._description import describe_graph, describe_matrices
from jaxbounds.network._graph import Graph
from jaxbounds.network._inputs import Examples
from jaxbounds.network._layout import Leaves
from jaxbounds.network._operations import Shape


@jax.tree_util.register_static
class Net(Printable):
    """The structure of a network, as `trace` returns it, or its layers alone from `matrices`. It holds no weights.

    It is a pytree with no leaves, so it passes through `jit` as it is, and two traces of one model are equal and
    share their compilations. Print it to see the layers in execution order.
    """

    def __init__(self, graph: Graph, digest: str, retrace: Callable[[Any], "Net"] | None = None) -> None:
        self._graph = graph
        self._digest = digest
        self._retrace = retrace

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Net) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The weight layers in execution order, which every per-layer result follows."""
        return tuple(layer.name for layer in self._graph.layers)

    @property
    def left_out(self) -> tuple[str, ...]:
        """The leaves that the model reads but that are in no layer, such as a class token or a table of positions."""
        return self._graph.left_out

    @property
    def input_shape(self) -> Any:
        """The shape of one example; for a pytree of inputs, the same pytree of shapes."""
        inputs = self._graph.inputs
        return jax.tree.unflatten(inputs.structure, [kind.shape for kind in inputs.kinds.values()])

    @property
    def output_shape(self) -> Shape:
        """The shape of one example's logits."""
        return self._graph.output_shape

    def apply(self, params: Params, x: Any) -> jax.Array:
        """The logits of a batch, in full precision and without the model's final softmax or log-softmax."""
        return _apply(self, self._graph.layout.match(params), self._graph.inputs.match(x))

    def _report(self) -> Report:
        return describe_graph(self._graph) if is_connected(self) else describe_matrices(self._graph)


def is_connected(net: Net) -> bool:
    """Whether it has a graph, unlike the result of `matrices`."""
    return isinstance(net._graph, Graph)


@filtered_jit
def _apply(net: Net, leaves: Leaves, x: Examples) -> jax.Array:
    return net._graph.logits(net._graph.compute_weights(leaves), x)


def check_net(net: Any) -> None:
    if not isinstance(net, Net):
        raise ValueError(
            f"net must be the result of trace(model, params, x) or matrices(params), not a {type(net).__name__}"
        )
