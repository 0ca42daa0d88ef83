"""Between the format's list of leaves and a net's parameter tree."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, UnsupportedError, listed
from jaxbounds._codec._format import read
from jaxbounds.network import Net, arrays_of, check_net, tree_of


def decode(net: Net, data: bytes, *, reference: Params | None = None) -> Params:
    """The parameters that the bytes stand for, the same to the last bit on every platform.

    Args:
      net: The result of `trace`. It gives the leaves' paths and shapes, which are not in the bytes.
      data: The result of `encode`, or the `data` of `compress`.
      reference: The tree that the bytes were written against, if any.

    Returns:
      A tree like the one that the net was traced with, in float32. Arrays that the net does not read are zeros.

    Raises:
      ValueError: The bytes are cut off, have more after their end, are corrupt, or are of an unknown version.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.array([[0.9, 0.0], [-0.4, 2.1]])}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> jb.compression.decode(net, jb.compression.encode(net, params, step=0.5))["w"].tolist()
      [[1.0, 0.0], [-0.5, 2.0]]
    """
    paths = coded_paths(net)
    bases = reference_arrays(net, reference)
    leaves = read(data, [net._graph.layout.used[path].shape for path in paths])
    return as_tree(net, [leaf.values(base) for leaf, base in zip(leaves, bases, strict=True)])


def coded_paths(net: Net) -> list[str]:
    """Every leaf that the net reads, in an order that depends on neither container types nor linen's `params` level."""
    check_net(net)
    used = net._graph.layout.used
    if others := [path for path, kind in used.items() if not jnp.issubdtype(kind.dtype, jnp.floating)]:
        raise UnsupportedError(
            f"only floating-point leaves can be compressed, but the net reads {listed(others)}. Store them as floats, "
            "or, if they do not depend on the data, make them constants of the model."
        )
    return sorted(used, key=lambda path: (path.removeprefix("params/"), path))


def host_arrays(net: Net, tree: Params, role: str) -> list[np.ndarray]:
    """A tree's leaves in the order of `coded_paths`, in float64."""
    paths, arrays = coded_paths(net), arrays_of(net, tree, role)
    if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
        raise ValueError(
            f"compression works on the host, so {role} cannot be traced; call it outside jit, vmap and grad"
        )
    leaves = [np.asarray(arrays[path]).astype(np.float64) for path in paths]
    if bad := [path for path, leaf in zip(paths, leaves, strict=True) if not np.isfinite(leaf).all()]:
        raise ValueError(f"{role} holds NaN or infinity, which no bytes stand for, in {listed(bad)}")
    return leaves


def reference_arrays(net: Net, reference: Params | None) -> Sequence[np.ndarray | None]:
    if isinstance(reference, str):
        raise ValueError(f"for compression, reference must be None or a parameter tree, not {reference!r}")
    return [None] * len(coded_paths(net)) if reference is None else host_arrays(net, reference, "reference")


def as_tree(net: Net, arrays: Sequence[np.ndarray]) -> Params:
    return tree_of(net, dict(zip(coded_paths(net), jax.device_put(arrays), strict=True)))
