"""The result of `matrices` for a run of another width or depth: the same axes, on that run's own shapes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbounds._base import named_leaves
from jaxbounds.checkpoints import model_leaves, split_name
from jaxbounds.network import Net, Stack, of_stacks, stored_matrices


def resized(net: Net, leaves: Mapping[str, Any]) -> Net:
    """A leaf that the net lacks is read as those whose paths differ only in their numbers. Otherwise it is `net`."""
    held = {"/".join(key): leaf for key, leaf in model_leaves(_as_shapes(leaves)).items()}
    first = {each.stack.path: each for each in reversed(stored_matrices(net))}
    known = {_plain(path): first.get(path) for path in named_leaves(net._graph.layout.template)}
    alike = {_family(path): each for path, each in known.items()}
    stacks, names, is_same = list[Stack](), dict[str, str](), True
    for path, leaf in held.items():
        each = known.get(_plain(path), alike.get(_family(_plain(path))))
        if (each is None and _family(_plain(path)) not in alike and leaf.ndim > 1) or (
            each is not None and leaf.ndim != len(each.stack.shape)
        ):
            return net
        if each is not None:
            stacks.append(dataclasses.replace(each.stack, path=path, shape=leaf.shape))
            is_same &= _plain(path) in known and leaf.shape == each.stack.shape
            if _plain(path) in known:
                names[path] = re.sub(r"\[\d+\]$", "", each.name) if each.stack.sizes[0] > 1 else each.name
    if not stacks or (is_same and len(stacks) == len(first)):
        return net
    order = {_family(_plain(path)): place for place, path in enumerate(net._graph.layout.used)}
    stacks.sort(key=lambda stack: order[_family(_plain(stack.path))])
    return of_stacks({path: jax.ShapeDtypeStruct(a.shape, a.dtype) for path, a in held.items()}, stacks, names)


def _as_shapes(leaves: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {path: leaf for path, leaf in leaves.items() if isinstance(getattr(leaf, "dtype", None), np.dtype)}
    return {path: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) for path, leaf in arrays.items()}


def _plain(path: str) -> str:
    return "/".join(split_name(path)).removeprefix("params/")


def _family(path: str) -> str:
    return re.sub(r"\d+", "", path)
