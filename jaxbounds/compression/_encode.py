"""Parameters to bytes, at given steps and ranks."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbounds._base import Params, whole_number
from jaxbounds._codec import (
    LARGEST,
    Quantized,
    Steps,
    coded_paths,
    host_arrays,
    largest_rank,
    nearest_step_index,
    per_leaf,
    reference_arrays,
    step_indices,
    step_of,
    write,
)
from jaxbounds.network import Net


def encode(
    net: Net,
    params: Params,
    *,
    step: Steps,
    rank: int | Mapping[str, int | None] | None = None,
    reference: Params | None = None,
) -> bytes:
    """Rounds every leaf that the net reads to multiples of a step, and codes the integers.

    Args:
      step: One step for all leaves, or a dict from every leaf's path, such as `Dense_0/kernel`. It is rounded to the
        nearest of 1, 1.25, 1.5 and 1.75 times a power of two. Batch statistics get a fine step of their own, unless a
        dict names them: they were never trained to lie on a grid, and a variance rounded to 0 ruins the net.
      rank: One rank for all matrices and kernels, or a dict from some leaves' paths. Such a leaf is cut by SVD, as a
        matrix whose columns are its last axis, and sent as two integer factors whose product the step multiplies.
        A leaf that is too small to have a higher rank is sent whole.
      reference: A tree fixed before the data was seen, such as the initial one. Only the difference from it is sent.

    Returns:
      The bytes, for `decode` and `bounds.compression`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.outer(jnp.arange(40.0) % 3, jnp.arange(30.0) % 5)}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 40)))
      >>> len(jb.compression.encode(net, params, step=1, rank=1)) < len(jb.compression.encode(net, params, step=1)) / 10
      True
    """
    leaves = targets(net, params, reference)
    paths = [leaf.path for leaf in leaves]
    steps = dict(zip(paths, per_leaf("step", step, paths), strict=True))
    for leaf in leaves:
        if leaf.path in net._graph.statistics and (steps[leaf.path] is None or not isinstance(step, Mapping)):
            steps[leaf.path] = leaf.fine_step()
    quantized = []
    for leaf, index, kept in zip(leaves, step_indices(steps, paths), per_leaf("rank", rank, paths), strict=True):
        rounded = leaf.quantize(index, None if kept is None else whole_number("rank", kept, 1))
        if rounded is None:
            raise ValueError(
                f"a step of {step_of(index):g} is too fine for '{leaf.path}': no integer may pass {LARGEST:,}"
            )
        quantized.append(rounded)
    return write(quantized)


class Target:
    """A leaf less its reference: what the integers are to approximate."""

    def __init__(self, path: str, leaf: np.ndarray, base: np.ndarray | None) -> None:
        self.path, self.base = path, base
        self.array = np.asarray(leaf if base is None else leaf - base)

    @functools.cached_property
    def _svd(self) -> Any:
        return np.linalg.svd(self.array.reshape(-1, self.array.shape[-1]), full_matrices=False)

    @functools.cached_property
    def unit_index(self) -> int:
        """The step that is nearest the entries' root mean square."""
        return nearest_step_index(float(np.linalg.norm(self.array.ravel())) / max(1, self.array.size) ** 0.5 or 1.0)

    @functools.cached_property
    def factor_index(self) -> int:
        """The step at which the leading factors' integers have a root mean square of about 1."""
        return nearest_step_index(2 * self._svd.S[:8].mean() / (len(self._svd.U) + self.array.shape[-1]) or 1.0)

    def fine_step(self) -> float:
        """A step that moves no entry by more than 1/8,000 of the largest, nor a variance by more than 0.2%."""
        whole = self.array if self.base is None else self.array + self.base
        wanted = min(np.abs(whole).max() / 4096, whole.min() / 256 if whole.min() > 0 else np.inf)
        return float(max(wanted, 2 * np.abs(self.array).max() / LARGEST)) or 1.0

    def grid_index(self) -> int | None:
        """The coarsest step of which the entries are multiples already, if they are small ones."""
        sizes = np.abs(self.array[self.array != 0])
        for multiple in range(1, 17):
            index = nearest_step_index(sizes.min() / multiple if sizes.size else 1.0)
            scaled = sizes / step_of(index)
            if (np.abs(scaled - np.rint(scaled)) < 1e-3).all() and scaled.max(initial=0) < 1000:
                return index
        return None

    def quantize(self, step_index: int, rank: int | None, dead_zone: float = 0.5) -> Quantized | None:
        """Entries within `dead_zone` steps of zero become zero. None if an integer is too large for the format."""

        def rounded(array: np.ndarray) -> np.ndarray:
            return np.where(np.abs(array) < dead_zone, 0, np.rint(array))

        scaled = self.array / step_of(step_index)
        if rank is None or rank > largest_rank(scaled.shape):
            factors = [rounded(scaled)]
        else:
            left = rounded(self._svd.U[:, :rank] * np.sqrt(self._svd.S[:rank] / step_of(step_index)))
            # Fitting the right factor to the rounded left one makes up for part of that rounding.
            right = np.linalg.lstsq(left, scaled.reshape(len(left), -1))[0]
            factors = [left.reshape(*scaled.shape[:-1], rank), rounded(right)]
        if any(np.abs(factor).max(initial=0) > LARGEST for factor in factors):
            return None
        return Quantized(step_index, tuple(factor.astype(np.int64) for factor in factors))


def targets(net: Net, params: Params, reference: Params | None) -> list[Target]:
    return list(map(Target, coded_paths(net), host_arrays(net, params, "params"), reference_arrays(net, reference)))
