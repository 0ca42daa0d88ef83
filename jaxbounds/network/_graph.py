"""The graph of a network, read once from a model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxbounds._base import UnsupportedError, floating, listed
from jaxbounds.network._arithmetic import Bias
from jaxbounds.network._inputs import Examples, Inputs
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._layout import Layout, Leaves
from jaxbounds.network._operations import Affine, Opaque, Operation, Reshape, Shape
from jaxbounds.network._program import Value, compute, steps_behind
from jaxbounds.network._walk import walk


@dataclasses.dataclass(frozen=True)
class Node:
    """An operation on the outputs of earlier nodes. Shapes are those of a batch of one example."""

    operation: Operation
    inputs: tuple[int, ...]
    shape: Shape

    @property
    def layer(self) -> int | None:
        """The index of the layer that it applies, if it is one."""
        return self.operation.layer if isinstance(self.operation, Affine) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Original:
    """The model as JAX traced it, against which the graph is checked.

    Attributes:
      of_pair: From the used leaves and the arrays of a batch of two to the model's output.
      precision: The spacing of the coarsest floating-point type in which the model computes its activations.
      ending: The name of a final softmax or log-softmax, which the graph leaves out, or "".
    """

    of_pair: Callable[[Sequence[jax.Array], Sequence[jax.Array]], jax.Array]
    precision: float
    ending: str

    def finish(self, logits: jax.Array) -> jax.Array:
        """The model's output, from the graph's."""
        endings: dict[str, Any] = {"softmax": jax.nn.softmax, "log-softmax": jax.nn.log_softmax}
        return endings[self.ending](logits) if self.ending else logits


@dataclasses.dataclass(frozen=True, eq=False)
class Masks:
    """What the model makes of its inputs with no weights, and then applies to its activations.

    Both functions take the arrays of a batch of one example.

    Attributes:
      arrays: Gives all such arrays.
      shut: Gives, for each position of the outputs, whether one of those arrays shuts it off. None if none can.
    """

    arrays: Callable[[Sequence[jax.Array]], list[jax.Array]]
    shut: Callable[[Sequence[jax.Array]], jax.Array] | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Layers:
    """A net's layers, and the program that makes their weights from a tree.

    Attributes:
      arguments: The weight program's value for each leaf of `layout.used`.
      statistics: The paths of batch norm's means and variances among the parameters.
      frozen_statistics: Batch statistics are constants of the model, so a reference cannot bring its own.
      proved_norms: Upper bounds of norms cover the worst case of rounding.
    """

    layers: tuple[GraphLayer, ...]
    layout: Layout
    arguments: tuple[Value, ...]
    statistics: frozenset[str] = frozenset()
    frozen_statistics: bool = False
    proved_norms: bool = True

    @functools.cached_property
    def other_values(self) -> tuple[Value, ...]:
        return ()

    @functools.cached_property
    def shifts(self) -> dict[int, Bias]:
        return {}

    @functools.cached_property
    def weight_values(self) -> tuple[Value, ...]:
        """Every value of the weight program that a node reads."""
        values = [value for layer in self.layers for value in (layer.kernel, layer.bias) if value is not None]
        return (*values, *self.other_values)

    @property
    def frozen_layers(self) -> list[str]:
        """The names of those whose kernel does not depend on the parameters."""
        return [layer.name for layer in self.layers if not layer.kernel.leaves]

    def bind_arguments(self, arrays: Sequence[jax.Array]) -> dict[Value, jax.Array]:
        floats = (floating(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf for leaf in arrays)
        return dict(zip(self.arguments, floats, strict=True))

    def compute_weights(self, leaves: Leaves) -> dict[Value, jax.Array]:
        arrays = compute(self.weight_values, self.bind_arguments(leaves.arrays))
        return dict(zip(self.weight_values, arrays, strict=True))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Unconnected(Layers):
    """What the result of `matrices` holds. It refuses all that only a `Graph` has."""

    left_out: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Graph, name) or name in Graph.__annotations__):
            raise AttributeError(name)
        raise UnsupportedError(
            "this needs to know how the layers are connected, and the result of matrices(params) holds the weights "
            "alone; pass the result of trace(model, params, x)"
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Graph(Layers):
    """What a traced `Net` holds.

    Attributes:
      nodes: In execution order; the first is the input and the last gives the logits.
      masks: None if the model has nothing that could be one.
      trusts_labels: The user vouches for labels that repeat the inputs, or that stand at masked positions.
    """

    nodes: tuple[Node, ...]
    output_shape: Shape
    inputs: Inputs
    original: Original
    masks: Masks | None
    trusts_labels: bool = False

    @functools.cached_property
    def other_values(self) -> tuple[Value, ...]:
        """Those that the operations between the layers read."""
        return tuple(dict.fromkeys(value for node in self.nodes for value in node.operation.reads))

    @functools.cached_property
    def trained_values(self) -> frozenset[Value]:
        """Those of the weight program behind all but a frozen encoder: the part that no trainable leaf reaches."""
        reached, found = set[int](), set[Value]()
        for index, node in enumerate(self.nodes):
            layer = None if node.layer is None else self.layers[node.layer]
            read = [*node.operation.reads, *(filter(None, (layer.kernel, layer.bias)) if layer else ())]
            if not reached.isdisjoint(node.inputs) or any(value.leaves & self.layout.trainable for value in read):
                reached.add(index)
                found.update(read)
        return frozenset([*found, *(value for step in steps_behind(found) for value in step.inputs)])

    @property
    def holds_trained_state(self) -> bool:
        """Whether, beyond a frozen encoder, the model reads batch statistics or module state that is not in params."""
        return any(value.learned and not value.leaves for value in self.trained_values)

    @functools.cached_property
    def shifts(self) -> dict[int, Bias]:
        """The learned shifts that belong to no layer, by node."""
        return {i: node.operation for i, node in enumerate(self.nodes) if isinstance(node.operation, Bias)}

    @functools.cached_property
    def left_out(self) -> tuple[str, ...]:
        """The floating-point leaves that the model reads, but that are in no layer."""
        held = {path for layer in self.layers for value in (layer.kernel, layer.bias) if value for path in value.leaves}
        floats = (path for path, kind in self.layout.used.items() if jnp.issubdtype(kind.dtype, jnp.floating))
        return tuple(path for path in floats if path not in held)

    @functools.cached_property
    def continuous_inputs(self) -> list[int]:
        """The input arrays that can be moved a little: floats, or else pixels that are only read as floats."""
        kinds = self.inputs.kinds.values()
        floats = [place for place, kind in enumerate(kinds) if jnp.issubdtype(kind.dtype, jnp.floating)]
        if len(floats) < len(kinds) and any(layer.operator.kind == "embedding" for layer in self.layers):
            return []
        steps = [node.operation.step for node in self.nodes if isinstance(node.operation, Opaque)]
        counts = any(value.on_input and jnp.issubdtype(value.dtype, jnp.integer) for s in steps for value in s.inputs)
        return floats or ([] if counts else list(range(len(kinds))))

    @functools.cached_property
    def widest(self) -> int:
        """The most numbers that one node holds for one example."""
        return max(math.prod(node.shape) for node in self.nodes)

    @property
    def last_step(self) -> Node:
        """The node that gives the logits, up to a reshape."""
        node = self.nodes[-1]
        while isinstance(node.operation, Reshape):
            node = self.nodes[node.inputs[0]]
        return node

    def logits(self, weights: Mapping[Value, jax.Array], x: Examples) -> jax.Array:
        return jax.vmap(lambda example: walk(self, weights, example[None])[0].reshape(self.output_shape))(x)

    def activations(self, weights: Mapping[Value, jax.Array], example: Examples) -> list[tuple[jax.Array, jax.Array]]:
        """What each layer reads and writes for one example, which has no batch axis."""

        def through_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, _: Any, read: jax.Array) -> Any:
            output = layer.apply(kernel, bias, read)
            return output, (read, output)

        return walk(self, weights, example[None], through_layer)[1]

    def source(self, layer: GraphLayer) -> int:
        """The node that a layer reads."""
        return self.nodes[layer.node].inputs[0]

    def place(self, index: int) -> str:
        """Where a node is, in words."""
        earlier = [layer.name for layer in self.layers if layer.node < index]
        return f"after layer '{earlier[-1]}'" if earlier else f"before layer '{self.layers[0].name}'"

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether every layer is a matrix that is applied to one vector, and every gain is known."""
        return self.has_gains and all(layer.operator.kind == "dense" and layer.positions == 1 for layer in self.layers)

    @functools.cached_property
    def has_gains(self) -> bool:
        return not any(isinstance(node.operation, Opaque) for node in self.nodes)

    def require_gains(self) -> None:
        """Raises `UnsupportedError` if some operation has no known Lipschitz constant."""
        if self.has_gains:
            return
        opaque = [(i, node.operation) for i, node in enumerate(self.nodes) if isinstance(node.operation, Opaque)]
        # A named construct says more than the dozen primitives that it is made of.
        places: dict[str, str] = {}
        for index, operation in [entry for entry in opaque if entry[1].kind] or opaque:
            scope = f" in '{operation.step.scope}'" if operation.step.scope else ""
            places.setdefault(operation.kind or operation.label, f"{operation.label}{scope} {self.place(index)}")
        raise UnsupportedError(
            f"no Lipschitz constant is known for {listed(places.values(), 4)}. Margins, per-layer norms, spectra and "
            "truncation still work, and so do the rates with measured gains: observe(..., gains=True), and then "
            "measured=True. If this is an elementwise activation with a bounded slope, declare it: "
            "trace(..., activations={function: slope})."
        )
