"""Any ReLU graph as layers, and as a tree (Neyshabur, Tomioka and Srebro 2015, Theorems 6 and 9)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, UnsupportedError, as_float, is_concrete, to_device, whole_number
from jaxbounds.constructions._network import Construction, relu_network
from jaxbounds.network import Activation, Kernels, Net, Node, bind, check_net, walk

_MOST_ENTRIES = 2**24


class _Stage(NamedTuple):
    """Units of one depth, or the outputs: their weights from each earlier stage, the input first, and their bias."""

    kernels: dict[int, np.ndarray]
    bias: np.ndarray


def layered_network(net: Net, params: Params, *, most_weights: int = _MOST_ENTRIES) -> Construction:
    """Rewrites a ReLU graph, such as a residual net, as a chain of dense layers with the same function and depth.

    An edge that skips layers passes through a new unit in each, with weight 1. An input is signed, so it passes as
    relu(x) and relu(−x). The path norm φ_p therefore grows by at most 2^{1/p}, if no two paths join without a ReLU
    between. Mark: printed; the paper's proof overlooks the sign.

    Args:
      net: The result of `trace`: ReLUs and linear steps, convolutions included, on one array of inputs.
      params: The parameters. It runs on the host, outside `jit`.
      most_weights: Refuse a result with more entries than this.

    Returns:
      A `Construction`, whose model takes the same inputs and gives each example's outputs as a vector.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> w, x = jnp.array([[2.0]]), jnp.array([[-3.0], [1.0]])
      >>> model, params = jb.constructions.layered_network(jb.trace(lambda w, x: x + jax.nn.relu(x @ w), w, x), w)
      >>> model(params, x).tolist()
      [[-3.0], [3.0]]

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorem 6.
    """
    sizes, stages = _stages(net, params, most_weights)
    # How each earlier stage is read off the units of the layer at hand. The input's two halves are carried apart.
    eye, layers = np.eye(sizes[0]), list[dict[str, np.ndarray]]()
    readings, halves = {0: eye}, np.hstack([eye, -eye])
    for depth, stage in enumerate(stages, 1):
        parts = {depth: np.sum([readings[source] @ kernel for source, kernel in stage.kernels.items()], 0)}
        for source in {source for later in stages[depth:] for source in later.kernels if source < depth}:
            parts[source] = readings[source] if source else halves
        kernel = np.hstack(list(parts.values()))
        _require_within(kernel.size + sum(layer["kernel"].size for layer in layers), most_weights)
        bias = np.pad(stage.bias, (0, kernel.shape[1] - len(stage.bias)))
        layers.append({"kernel": kernel} | ({"bias": bias} if bias.any() else {}))
        ends = np.cumsum([part.shape[1] for part in parts.values()])
        readings = {
            s: np.eye(ends[-1], p.shape[1], p.shape[1] - end) for (s, p), end in zip(parts.items(), ends, strict=True)
        }
        if 0 in readings:
            halves, readings[0] = readings[0], readings[0] @ np.vstack([eye, -eye])
    return _construction(layers)


def tree_network(net: Net, params: Params, *, most_weights: int = _MOST_ENTRIES) -> Construction:
    """Rewrites a ReLU graph so that each hidden unit has one outgoing edge, with the same function and path norms.

    From the outputs backwards, each unit is copied once for each edge that leaves it. That gives a tree for each
    output, over shared inputs. Its size is exponential in the depth. The arguments and the result are those of
    `layered_network`. Mark: printed.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorem 9.
    """
    sizes, stages = _stages(net, params, most_weights)
    # For each stage, the original unit behind each copy.
    copies, layers, total = {len(stages): np.arange(sizes[-1])}, [dict[str, Any]() for _ in stages], 0
    for source in reversed(range(len(stages))):
        readers = {
            d: stage.kernels[source][:, copies[d]] for d, stage in enumerate(stages, 1) if source in stage.kernels
        }
        edges = {depth: np.nonzero(kernel) for depth, kernel in readers.items()}
        copies[source] = np.concatenate([np.zeros(0, int), *(units for units, _ in edges.values())])
        # A stage with no copy keeps one idle unit, since a layer cannot be empty.
        copies[source], first = copies[source] if copies[source].size else np.zeros(1, int), 0
        for depth, (units, targets) in edges.items():
            total += (len(copies[source]) if source else sizes[0]) * len(copies[depth])
            _require_within(total, most_weights)
            kernel = readers[depth]
            if source:
                kernel = np.zeros((len(copies[source]), len(copies[depth])))
                kernel[first + np.arange(len(units)), targets] = readers[depth][units, targets]
                first += len(units)
            layers[depth - 1]["kernel" if source == depth - 1 else f"from_{source}"] = kernel
    for depth, stage in enumerate(stages, 1):
        layers[depth - 1] |= {"bias": stage.bias[copies[depth]]} if stage.bias.any() else {}
    return _construction(layers)


def flat_relu_network(params: Any, x: jax.Array) -> jax.Array:
    return relu_network(params, as_float(x).reshape(len(x), -1))


def _construction(layers: Any) -> Construction:
    return Construction(flat_relu_network, to_device(layers))


def _require_within(entries: int, most: int) -> None:
    if entries > most:
        raise ValueError(f"the result would have at least {entries:,} weights, more than most_weights={most:,}")


def _stages(net: Net, params: Params, most: int) -> tuple[list[int], list[_Stage]]:
    """The graph as affine maps between its ReLUs, grouped by depth; and each stage's size, the input's first."""
    check_net(net)
    graph, weights = net._graph, bind(net, params)
    graph.require_gains()
    if not is_concrete(list(weights.values.values())):
        raise ValueError("the result's shapes depend on the weights; call this outside jit, vmap and grad")
    if weights.status:
        raise ValueError("the weights hold NaN or infinity")
    if not graph.inputs.is_array:
        raise UnsupportedError("this needs a net that reads one array")
    # For each node its depth, and the stages that it reads through linear steps alone.
    depths, sources, relus = [0], [{0}], dict[int, list[int]]()
    for index, node in enumerate(graph.nodes[1:], 1):
        operation, depth = node.operation, max(depths[source] for source in node.inputs)
        is_relu = isinstance(operation, Activation) and operation.function is jax.nn.relu
        if not (is_relu or operation.linear):
            raise UnsupportedError(
                f"this needs only ReLUs and linear steps, but there is {operation.label} {graph.place(index)}"
            )
        depths.append(depth + is_relu)
        sources.append({depth + 1} if is_relu else set().union(*(sources[source] for source in node.inputs)))
        if is_relu:
            relus.setdefault(depth + 1, []).append(index)
    members = [[0], *(relus[depth] for depth in sorted(relus))]
    reads = [[graph.nodes[index].inputs[0] for index in own] for own in members[1:]] + [[len(graph.nodes) - 1]]
    sizes = [sum(math.prod(graph.nodes[index].shape) for index in own) for own in (*members, reads[-1])]
    _require_within(sum(sizes[1:]) * sum(sizes[:-1]) // len(sizes), whole_number("most_weights", most, 1))

    def affine(given: list[jax.Array], weights: Kernels) -> list[jax.Array]:
        """What each stage reads, with the input and the ReLUs' outputs as free variables."""
        free, read = dict[int, jax.Array](), dict[int, jax.Array]()
        for own, vector in zip(members, given, strict=True):
            nodes = [graph.nodes[index] for index in own]
            pieces = jnp.split(vector, np.cumsum([math.prod(node.shape) for node in nodes])[:-1])
            free |= {id(node): piece.reshape(node.shape) for node, piece in zip(nodes, pieces, strict=True)}

        def through(node: Node, *inputs: jax.Array) -> jax.Array:
            read[id(node)] = inputs[0]
            return free[id(node)] if id(node) in free else node.operation.apply(*inputs)

        output, _ = walk(graph, weights.values, free[id(graph.nodes[0])], through=through)
        hidden = [jnp.concatenate([read[id(graph.nodes[index])].ravel() for index in own]) for own in members[1:]]
        return [*hidden, output.ravel()]

    zeros = [np.zeros(size, weights.dtype) for size in sizes[:-1]]
    biases, slopes = jax.device_get(jax.jit(lambda *at: (affine(*at), jax.jacfwd(affine)(*at)))(zeros, weights))
    used = [set().union(*(sources[index] for index in own)) for own in reads]
    return sizes, [
        _Stage({source: np.float64(row[source].T) for source in sorted(own)}, np.float64(bias))  # type: ignore[arg-type, misc]
        for row, own, bias in zip(slopes, used, biases, strict=True)
    ]
