"""A model whose cut matrices are two thin factors each."""

import concurrent.futures
import dataclasses
import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, as_float, as_numpy, differences, floating, is_key, named_leaves
from jaxbounds._io import local_path, replace_whole
from jaxbounds.edits._factors import as_kernel
from jaxbounds.network import GraphLayer, Net, compute, input_tree, named_inputs, walk

FACTORED_KEY, FACTORED_VERSION = "jaxbounds.factored", 1


class Place(NamedTuple):
    """Where a layer finds its weights: below `path`, as `left` and `right` or as `whole`, and perhaps a `reference`.

    A later use of a tied matrix may apply its transpose, times a fixed `scale`.
    """

    path: str
    is_transposed: bool = False
    scale: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Factored:
    """What `factorize` returns.

    Attributes:
      params: The model's tree, with `{"left": [inputs, rank], "right": [rank, outputs]}` in the place of each cut
        matrix. A leaf that held several layers becomes a dict of those, by number. A matrix that factors would not make
        smaller is kept whole.
      ranks: The rank of each layer that was cut, by name.
    """

    params: Params
    ranks: dict[str, int]
    _net: Net = dataclasses.field(repr=False)
    _places: Mapping[str, Place] = dataclasses.field(repr=False)

    def __repr__(self) -> str:
        now, before = (
            sum(map(np.size, named_leaves(t).values())) for t in (self.params, self._net._graph.layout.template)
        )
        return f"Factored model: {now:,} of {before:,} parameters ({now / before:.1%}), {len(self.ranks)} layers cut"

    def apply(self, params: Params, x: Any) -> jax.Array:
        """The model's outputs for a batch, from a tree like `self.params`. No full matrix is formed.

        It works under `jit`, `vmap` and `grad`, and `trace` reads it. Inputs of a new shape trace the model again.
        """
        net, given, own = self._net_for(x), by_path(params), by_path(self.params)
        graph, arrays = net._graph, {path: jnp.asarray(given[path]) for path in own if path in given}
        if len(arrays) < len(own):
            raise ValueError(
                f"params does not match the factors: {differences([p for p in own if p not in given], [])}"
            )
        factored = {layer.kernel: self._places[layer.name] for layer in graph.layers if layer.name in self._places}
        paths = graph.layout.paths_in(named_leaves(graph.layout.template))
        known = {value: arrays.get(paths[path]) for path, value in zip(graph.layout.used, graph.arguments, strict=True)}
        known = {
            v: floating(a) if jnp.issubdtype(a.dtype, jnp.floating) else a for v, a in known.items() if a is not None
        }
        others = [value for value in graph.weight_values if value not in factored]
        values: dict[Any, Any] = dict(zip(others, compute(others, known), strict=True))
        values |= {value: _parts(arrays, place) for value, place in factored.items()}

        def of_example(example: Any) -> jax.Array:
            return walk(graph, values, example[None], _through_layer)[0].reshape(graph.output_shape)

        return graph.original.finish(jax.vmap(of_example)(jax.tree.map(jnp.asarray, graph.inputs.match(x))))

    @functools.cached_property
    def _nets(self) -> dict[Any, Net]:
        return {_shapes(self._net._graph.inputs.kinds, 0): self._net}

    def _net_for(self, x: Any) -> Net:
        tree = input_tree(x)
        if (shapes := _shapes(named_inputs(tree), 1)) not in self._nets:
            kinds = jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype), tree)
            # In a thread of its own, which no surrounding `jit` reaches.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                net = pool.submit(self._net._retrace, kinds).result()  # type: ignore[arg-type]
            if _outline(net) != _outline(self._net):
                raise ValueError("on inputs of this shape the model has other layers than those that were cut")
            self._nets[shapes] = net
        return self._nets[shapes]

    def save(self, path: str | os.PathLike[str], params: Params = None) -> None:
        """Writes a safetensors file, which `checkpoints.load_factored` reads.

        Args:
          path: It must end in `.safetensors`. Only an earlier file of factors is replaced.
          params: A tree like `self.params`, such as one that was fine-tuned. By default that one.
        """
        import safetensors.numpy

        file, graph, own = factored_path(path), self._net._graph, by_path(self.params)
        arrays = own if params is None else by_path(params)
        if odd := [name for name in {*own, *arrays} if np.shape(own.get(name, ())) != np.shape(arrays.get(name, ()))]:
            raise ValueError(f"params does not match the factors, at '{min(odd)}'")
        inputs = jax.tree.unflatten(graph.inputs.structure, list(graph.inputs.kinds.values()))
        about = {"version": FACTORED_VERSION, "ranks": self.ranks, "places": self._places}
        about |= {"tree": _skeleton(graph.layout.template), "inputs": _skeleton(inputs)}
        about |= {"shapes": {name: np.shape(leaf) for name, leaf in named_leaves(graph.layout.template).items()}}
        tensors = {name: np.asarray(as_numpy(array), order="C") for name, array in arrays.items()}
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_whole(file, safetensors.numpy.save(tensors, {FACTORED_KEY: json.dumps(about)}))


def factored_path(path: str | os.PathLike[str]) -> Any:
    """Where factors may be written."""
    import safetensors

    file = local_path(path, "factors are written to a disk")
    if file.suffix != ".safetensors":
        raise ValueError(f"a file of factors must end in .safetensors, not '{file.name}'")
    if file.exists():
        try:
            with safetensors.safe_open(file, "numpy") as earlier:
                is_ours = FACTORED_KEY in (earlier.metadata() or {})
        except (safetensors.SafetensorError, OSError):
            is_ours = False
        if not is_ours:
            raise ValueError(f"{file} exists, and holds no factors. It is left as it is; choose another output.")
    return file


def by_path(params: Params) -> dict[str, Any]:
    """The arrays of numbers, without the level that NNX wraps round what stands in a leaf's place."""
    wrapper = re.compile(r"/(raw_)?value(?=(/\d+)?/(left|right|whole|reference)$)")
    leaves = named_leaves(params).items()
    return {wrapper.sub("", path): leaf for path, leaf in leaves if hasattr(leaf, "dtype") and not is_key(leaf)}


def _shapes(arrays: Mapping[str, Any], first_axis: int) -> Any:
    return tuple(sorted((path, tuple(array.shape[first_axis:])) for path, array in arrays.items()))


def _outline(net: Net) -> Any:
    return [(layer.name, layer.kernel.shape) for layer in net._graph.layers]


def _skeleton(tree: Any) -> Any:
    """A tree of plain containers and shapes, as JSON can hold it. A class of another library is only marked."""
    if isinstance(tree, jax.ShapeDtypeStruct) and isinstance(tree.dtype, np.dtype):
        return {"array": [list(tree.shape), tree.dtype.name]}
    if type(tree) is dict and all(isinstance(key, str | int) for key in tree):
        return {"dict": [[key, _skeleton(child)] for key, child in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: list(map(_skeleton, tree))}
    return {"value": tree} if tree is None or isinstance(tree, int | float | str) else {"class": type(tree).__name__}


def _parts(arrays: Mapping[str, jax.Array], place: Place) -> dict[str, jax.Array]:
    names = (name for name in ("left", "right", "whole", "reference") if f"{place.path}/{name}".lstrip("/") in arrays)
    parts = {name: as_float(arrays[f"{place.path}/{name}".lstrip("/")]) for name in names}
    if place.is_transposed:
        parts = {{"left": "right", "right": "left"}.get(name, name): part.mT for name, part in parts.items()}
    return {name: part if name == "left" or place.scale == 1 else part * place.scale for name, part in parts.items()}


def _through_layer(layer: GraphLayer, kernel: Any, bias: Any, _: Any, read: jax.Array) -> tuple[jax.Array, None]:
    if not isinstance(kernel, dict):
        return layer.apply(kernel, bias, read), None
    if "whole" in kernel:
        return layer.apply(as_kernel(layer, kernel["whole"]), bias, read), None
    thin, right = layer.apply(as_kernel(layer, kernel["left"]), None, read), kernel["right"]
    if right.ndim == 2:
        output = jnp.matmul(thin, right.astype(thin.dtype), precision="highest")
    else:
        by_group = thin.reshape(*thin.shape[:-1], len(right), -1)
        output = jnp.einsum("...gr,gro->...go", by_group, right, precision="highest").reshape(*thin.shape[:-1], -1)
    if "reference" in kernel:
        output += layer.apply(as_kernel(layer, kernel["reference"]), None, read)
    return output if bias is None else output + bias.astype(output.dtype).reshape(
        layer.operator.channels(output.shape)
    ), None
