"""Reads the file that the result of `factorize` saves."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, align_paths, listed, named_leaves, replace_leaves
from jaxbounds._io import as_path, reading
from jaxbounds.checkpoints._read import metadata_of, read_leaves
from jaxbounds.edits import FACTORED_KEY, FACTORED_VERSION, Factored, Place, unread_leaves
from jaxbounds.network import paths_of
from jaxbounds.tracing import adapt, trace


def load_factored(
    path: str | os.PathLike[str], model: Any, *, like: Params = None, call_kwargs: Mapping[str, Any] | None = None
) -> Factored:
    """Reads what `factorize(...).save(path)` wrote. The model's old weights are not needed.

    Args:
      path: The safetensors file.
      model: The uncut model, as `trace` takes it.
      like: The uncut tree's shapes. They are needed only if a plain function takes a tree with classes of its own.
      call_kwargs: As for `trace`.

    Returns:
      What `factorize` returns.

    Raises:
      ValueError: The file holds no factors, is damaged or of a later format, or was saved from another model.
    """
    file = as_path(path)
    arrays = read_leaves(file)
    with reading(file):
        if FACTORED_KEY not in (metadata := metadata_of(file)):
            raise ValueError("it holds no factors; checkpoints.load reads an ordinary checkpoint")
        about = json.loads(metadata[FACTORED_KEY])
        if about["version"] != FACTORED_VERSION:
            raise ValueError(f"it has format {about['version']}, and this release reads {FACTORED_VERSION}; upgrade")
        x = jax.tree.map(lambda kind: jax.ShapeDtypeStruct((1, *kind.shape), kind.dtype), _tree(about["inputs"]))
        places = {name: Place(*place) for name, place in about["places"].items()}
        shapes = {name: tuple(shape) for name, shape in about["shapes"].items()}
    template = _template(about["tree"], shapes, model, x, call_kwargs) if like is None else like
    net = trace(model, template, x, call_kwargs=call_kwargs)
    ours = align_paths(shapes, named_leaves(template))
    if unknown := [name for name in places if name not in net.layer_names]:
        raise ValueError(f"{file} was saved from another model: this one has no layer {listed(unknown)}")
    leaves: dict[str, Any] = dict.fromkeys(map(paths_of(net, template).get, unread_leaves(net, places)))  # type: ignore[arg-type]
    for name, array in arrays.items():
        holder = max((path for path in shapes if f"{name}/".startswith(f"{path}/".lstrip("/"))), key=len)
        *levels, last = [ours[holder], *filter(None, name.removeprefix(holder).split("/"))]
        node = leaves
        for level in levels:
            node[level] = node = node.get(level) or {}
        node[last] = jnp.asarray(array)
    places = {name: place._replace(path=_renamed(place.path, ours)) for name, place in places.items()}
    return Factored(replace_leaves(template, leaves), about["ranks"], net, places)


def _renamed(path: str, names: Mapping[str, str]) -> str:
    holder = path if path in names else path.rpartition("/")[0]
    return names[holder] + path.removeprefix(holder)


def _template(skeleton: Any, shapes: Mapping[str, Any], model: Any, x: Any, options: Any) -> Params:
    try:
        return _tree(skeleton)
    except LookupError:
        trees = adapt(model, options).trees(x)
    for tree in reversed(trees):
        held = named_leaves(tree)
        ours = align_paths(shapes, held)
        if all(ours[name] in held and np.shape(held[ours[name]]) == shape for name, shape in shapes.items()):
            return tree
    raise ValueError("the factors were saved from a tree that this model does not have; pass its shapes as like=")


def _tree(skeleton: Any) -> Any:
    ((kind, content),) = skeleton.items()
    return {
        "array": lambda: jax.ShapeDtypeStruct(tuple(content[0]), jnp.dtype(content[1])),
        "dict": lambda: {key: _tree(child) for key, child in content},
        "list": lambda: list(map(_tree, content)),
        "tuple": lambda: tuple(map(_tree, content)),
        "value": lambda: content,
    }[kind]()
