"""A net's layers and leaves, for the packages that change or differentiate its weights."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxbounds._base import Params, named_leaves
from jaxbounds.network._layer import GraphLayer
from jaxbounds.network._layout import Leaves
from jaxbounds.network._net import Net, check_net


def layers_of(net: Net) -> tuple[GraphLayer, ...]:
    return net._graph.layers


def leaves_of(net: Net, params: Params, role: str = "params") -> Leaves:
    """The leaves that the net reads, checked. An error calls the tree by its `role`."""
    check_net(net)
    return net._graph.layout.match(params, role)


def arrays_of(net: Net, params: Params, role: str = "params") -> dict[str, jax.Array]:
    """`leaves_of`, by the net's paths."""
    return dict(zip(net._graph.layout.used, leaves_of(net, params, role).arrays, strict=True))


def with_arrays(net: Net, params: Params, arrays: Mapping[str, jax.Array]) -> Leaves:
    """`leaves_of`, with these arrays at some of the net's paths."""
    return Leaves(tuple({**arrays_of(net, params), **arrays}.values()))


def paths_of(net: Net, params: Params) -> dict[str, str]:
    """For each of the net's paths that a tree has, what it is called there."""
    return net._graph.layout.paths_in(named_leaves(params))


def tree_of(net: Net, arrays: Mapping[str, Any]) -> Params:
    """The traced tree with these arrays at the net's paths, and zeros for its other arrays."""
    return net._graph.layout.tree(arrays)
