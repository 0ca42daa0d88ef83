"""What layers are called, and which ones a name, a kind or a pattern stands for."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

import numpy as np

from jaxbounds._base import listed
from jaxbounds.network._net import Net
from jaxbounds.network._operators import Kind

GENERIC_LEAF_NAMES = frozenset({"kernel", "weight", "w", "W", "scale", "embedding", "embeddings"})


def layer_name(path: str, generic: Collection[str] = GENERIC_LEAF_NAMES) -> str:
    """That of the module which holds a leaf, unless the leaf's own name says more."""
    path = path.removeprefix("params/")
    module, _, leaf = path.rpartition("/")
    return (module if module and leaf in generic else path) or "weights"


def chosen_layers(net: Net, layers: Any, option: str = "layers") -> list[int]:
    """The matrices among the layers that None (all), a kind, a name, a pattern or a list of those stands for."""
    matrices = {index: layer for index, layer in enumerate(net._graph.layers) if layer.operator.is_matrix}
    if layers is None:
        return list(matrices)
    found: set[int] = set()
    for item in layers if isinstance(layers, Collection) and not isinstance(layers, str) else [layers]:
        if not isinstance(item, str | re.Pattern):
            raise ValueError(f"{option} must hold kinds, names or patterns, not {item!r}")
        matches = {index for index, layer in matrices.items() if _matches(layer.name, layer.operator.kind, item)}
        if not matches:
            kinds = listed(dict.fromkeys(layer.operator.kind for layer in matrices.values()))
            raise ValueError(
                f"{option} names {item!r}, which matches no layer with a matrix. The kinds are {kinds}, and the layers "
                f"are {listed(net.layer_names, 20)}; a pattern such as '*mlp*' must match a whole name."
            )
        found |= matches
    return sorted(found)


def _matches(name: str, kind: str, item: str | re.Pattern[str]) -> bool:
    if isinstance(item, re.Pattern):
        return bool(item.search(name))
    if item in get_args(Kind):
        return item in (kind, name)
    # Experts and the steps of a scan are numbered in brackets, and their common name stands for them all.
    literal = re.sub(r"\[(\d+)\]$", r"[[]\1]", item)
    tried = [(name, item), (name, literal), (name.rpartition("[")[0], item)]
    return name == item or any(text and fnmatch.fnmatchcase(text, pattern) for text, pattern in tried)


def per_layer(net: Net, name: str, option: Any) -> dict[int, Any]:
    """By layer index, from one number, a sequence with None for a layer to leave out, or a mapping.

    A mapping's keys are as in `chosen_layers`. Of several that match a layer, the one that matches fewest decides.
    """
    names = net.layer_names
    if isinstance(option, Mapping):
        matches = {key: [names.index(key)] if key in names else chosen_layers(net, key, name) for key in option}
        broad_first = sorted(matches, key=lambda key: (-len(matches[key]), key in names))
        by_index = {index: option[key] for key in broad_first for index in matches[key]}
        option = [by_index.get(index) for index in range(len(names))]
    elif not isinstance(option, list | tuple) and np.ndim(option) == 0:
        option = [option] * len(names)
    if len(option) != len(names) or any(np.ndim(value) for value in option):
        raise ValueError(
            f"{name} must be one number, or one for each of the {len(names)} layers; for several use jax.vmap"
        )
    return {index: value for index, value in enumerate(option) if value is not None}
