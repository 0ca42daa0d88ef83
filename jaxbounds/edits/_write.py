"""Writes new effective weights back into the parameter tree that they came from, and checks what was written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbounds._base import (
    Params,
    UnsupportedError,
    as_float,
    filtered_jit,
    is_concrete,
    listed,
    named_leaves,
    placed_like,
    replace_leaves,
)
from jaxbounds.network import (
    Graph,
    Leaves,
    Net,
    Value,
    arrays_of,
    compute,
    leaves_of,
    leaves_on,
    plain_leaves,
    route,
    steps_behind,
)

_Arrays = Mapping[str, jax.Array]
# Shares of a kernel's largest entry: for float32's arithmetic, and the most that a narrow type's rounding may add.
_TOLERANCE, _MOST_ROUNDING = 2e-5, 0.02


class Written(NamedTuple):
    """The leaves that an edit changed, by the net's paths, and for each layer whether it missed its target."""

    leaves: dict[str, jax.Array]
    missed: dict[int, jax.Array]


def require_writable(net: Net, indices: Iterable[int], advice: str, part: str = "kernel") -> None:
    """Refuses layers whose weights no leaf holds entry by entry."""
    graph = net._graph
    for layer in (graph.layers[index] for index in indices):
        value = getattr(layer, part)
        if value is not None and route(graph, value):
            continue
        kinds = {path: graph.layout.used[path] for path in sorted(value.leaves if value else ())}
        if whole := [
            f"{path} ({kind.dtype})" for path, kind in kinds.items() if jnp.issubdtype(kind.dtype, jnp.integer)
        ]:
            cause = f"it is stored as whole numbers, in {listed(whole)}. Convert those weights to floats first"
        elif kinds:
            steps = dict.fromkeys(step.name for step in steps_behind([value]))
            cause = f"it is computed from {listed(kinds)} by more than rearranging and scaling ({listed(steps, 8)})"
        else:
            cause = "it is frozen"
        raise UnsupportedError(f"the {part} of layer '{layer.name}' cannot be written back: {cause}. {advice}".strip())


def written(
    net: Net, leaves: Leaves, kernels: Mapping[int, jax.Array], biases: Mapping[int, jax.Array] | None = None
) -> Written:
    """The leaves that give the layers with these indices these effective kernels and biases.

    Folded scales, such as batch norm's, stay as they are.
    """
    graph, biases = net._graph, biases or {}
    old = arrays_of(net, leaves)
    plain = {index: path for index, path in plain_leaves(net).items() if index in kernels and index not in biases}
    plain = {index: path for index, path in plain.items() if old[path].dtype.itemsize > 1}
    new = old | {path: kernels[index].astype(old[path].dtype) for index, path in plain.items()}
    # Those need no solving and no check, unless something else is made from them.
    shared = frozenset().union(*(layer.bias.leaves for layer in graph.layers if layer.bias))
    kernels = {index: kernel for index, kernel in kernels.items() if plain.get(index) in (None, *shared)}
    for part, targets in (("kernel", kernels), ("bias", biases)):
        require_writable(net, targets, "", part)
        for index, target in targets.items():
            value = getattr(graph.layers[index], part)
            solved = _solve(graph, new, value, route(graph, value, last=part == "bias"), target)
            new |= {path: leaf.astype(old[path].dtype) for path, leaf in solved.items()}

    def misses(value: Value | None, target: jax.Array | None) -> jax.Array:
        if value is None or (target is None and all(new[path] is old[path] for path in value.leaves)):
            return jnp.bool(False)
        before, after = (_effective(graph, arrays, [value])[0] for arrays in (old, new))
        target = before if target is None else target
        rounding = min(4 * spacing(net, leaves, value), _MOST_ROUNDING)
        allowed = (_TOLERANCE + rounding) * jnp.abs(target).max() + rounding * jnp.abs(before).max() / 2
        return jnp.isfinite(target).all() & ~(jnp.abs(after - target) <= allowed).all()

    layers = {index: graph.layers[index] for index in {*kernels, *biases}}
    missed = {
        i: misses(layer.kernel, kernels.get(i)) | misses(layer.bias, biases.get(i)) for i, layer in layers.items()
    }
    return Written({path: leaf for path, leaf in new.items() if leaf is not old[path]}, missed)


def spacing(net: Net, leaves: Leaves, value: Value) -> float:
    """The relative spacing of the coarsest type through which a weight passes."""
    dtypes = [leaf.dtype for path, leaf in arrays_of(net, leaves).items() if path in value.leaves]
    dtypes += [step.outputs[0].dtype for step in steps_behind([value]) if step.name == "round_to"]
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))


def in_tree(net: Net, params: Params, edit: Written) -> Params:
    """`params` with an edit. A miss raises; under `jit`, where it cannot, the layer's leaves become NaN."""
    graph, leaves = net._graph, dict(edit.leaves)
    if is_concrete(edit.missed):
        if missed := [index for index, flag in sorted(jax.device_get(edit.missed).items()) if flag]:
            raise UnsupportedError(_explain(net, params, missed))
    else:
        for index, flag in edit.missed.items():
            for path in graph.layers[index].kernel.leaves & leaves.keys():
                leaves[path] = jnp.where(flag, jnp.nan, leaves[path])
    given = named_leaves(params)
    paths = graph.layout.paths_in(given)
    return replace_leaves(params, {paths[path]: placed_like(leaf, given[paths[path]]) for path, leaf in leaves.items()})


_written = filtered_jit(written)


def with_weights(
    net: Net, params: Params, kernels: Mapping[int, jax.Array], biases: Mapping[int, jax.Array] | None = None
) -> Params:
    return in_tree(net, params, _written(net, leaves_of(net, params), kernels, biases))


def _explain(net: Net, params: Params, missed: Sequence[int]) -> str:
    graph = net._graph
    layer = graph.layers[missed[0]]
    way = route(graph, layer.kernel)
    others = [other for other in graph.layers if other is not layer and other.kernel.leaves & leaves_on(way)]
    if any(side.leaves & leaves_on(way) for side in _sides(way)):
        cause = "it divides its weights by a norm of them, as spectral normalization does, which undoes the change"
    elif spacing(net, leaves_of(net, params), layer.kernel) > _MOST_ROUNDING:
        cause = "its weights are rounded to fewer than 16 bits"
    elif others and not any(side.shape == layer.kernel.shape for side in _sides(way)):
        cause = (
            f"it shares weights with layer '{others[0].name}', which needs other values, or a mask fixes some of them"
        )
    else:
        cause = "a mask or a zero scale fixes some of its weights"
    names = listed([f"'{graph.layers[index].name}'" for index in missed])
    return (
        f"the parameters cannot hold the new weights of layer {names}: {cause}. Name only the other layers; "
        "split_layers gives the factors without writing them."
    )


def _effective(graph: Graph, arrays: _Arrays, values: Sequence[Value]) -> list[Any]:
    found = compute(values, graph.bind_arguments(list(arrays.values())))
    return [as_float(array) if jnp.issubdtype(array.dtype, jnp.floating) else array for array in found]


def _sides(way: Sequence[Value]) -> list[Value]:
    """The factors, masks and offsets that meet a route."""
    return list(dict.fromkeys(side for link in way if link.step for side in link.step.inputs if side not in way))


def _solve(graph: Graph, arrays: _Arrays, value: Value, way: list[Value], target: jax.Array) -> dict[str, jax.Array]:
    """The leaves at which `value` equals `target`. Entries that the value does not read keep theirs."""
    sides, arguments = _sides(way), dict(zip(graph.layout.used, graph.arguments, strict=True))
    held = dict(zip(sides, _effective(graph, arrays, sides), strict=True))

    def effective(leaves: _Arrays) -> jax.Array:
        return as_float(compute([value], held | {arguments[path]: leaf for path, leaf in leaves.items()})[0])

    leaves = {path: as_float(arrays[path]) for path in leaves_on(way)}
    # Behind a barrier, or the compiler would spend seconds on each large layer working with these constants.
    zeros, ones = lax.optimization_barrier([jax.tree.map(fill, leaves) for fill in (jnp.zeros_like, jnp.ones_like)])
    offset, linear = jax.linearize(effective, zeros)
    factor = linear(ones)
    # Pulling back multiplies by the factor once more: target/factor² arrives as target/factor, and 1/factor as 1.
    reached = factor != 0
    factor = jnp.where(reached, factor, 1)
    pull_back = jax.linear_transpose(linear, leaves)
    (wanted,) = pull_back(jnp.where(reached, (target.astype(offset.dtype) - offset) / factor / factor, 0))
    (read,) = pull_back(jnp.where(reached, 1 / factor, 0))
    solved = {path: jnp.where(read[path] != 0, wanted[path], leaf) for path, leaf in leaves.items()}
    if not any(side.leaves & leaves.keys() for side in sides):
        return solved
    # The weights are divided by their own norm, so that only their direction was set. A scale sets the length.
    read_first = (source for step in steps_behind([value]) for source in step.inputs if source.step is None)
    scale = next((leaves_on([source]) for source in read_first if source not in way and route(graph, source)), ())
    return solved | {path: _fitted(graph, {**arrays, **solved}, value, path, target) for path in scale}


def _fitted(graph: Graph, arrays: _Arrays, value: Value, path: str, target: jax.Array) -> jax.Array:
    """The least-squares values of a leaf whose entries each multiply a part of `value`."""
    scale = as_float(arrays[path])
    now, linear = jax.linearize(lambda leaf: _effective(graph, {**arrays, path: leaf}, [value])[0], scale)
    pull_back = jax.linear_transpose(linear, scale)
    (wanted,), (squares,) = pull_back(target.astype(now.dtype) - now), pull_back(linear(jnp.ones_like(scale)))
    return scale + wanted / jnp.where(squares == 0, 1, squares)
