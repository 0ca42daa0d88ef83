"""A hash of arrays' bits. Integer sums make it the same on the host and in any program on any device."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds._base import any_in_jax, is_key, stop_gradient, xp
from jaxbounds.linalg import scramble
from jaxbounds.network._alike import figures

_ENTRIES_IN_CACHE = 2**16


def hash_of(arrays: Sequence[Any], seed: int) -> jax.Array:
    hashes = figures(_hash, [(jax.random.key_data(a) if is_key(a) else a,) for a in arrays], cheap=True)
    return xp.asarray(_in_order(hashes) ^ np.uint32(seed))


def hashes_by_example(x: Any) -> jax.Array:
    """An odd number for each example of a pytree of arrays. Equal examples get the same one, whatever their types."""
    rows = [scramble(_by_row(xp.asarray(array.reshape(len(array), -1), np.float32))) for array in jax.tree.leaves(x)]
    return functools.reduce(lambda before, hashes: scramble(before) + hashes, rows) | np.uint32(1)


def _hash(array: Any) -> Any:
    """Row by row, since that keeps the shards of a matrix apart."""
    return _in_order(_by_row(array))


def _by_row(array: Any) -> Any:
    bits = array if array.dtype == np.uint32 else stop_gradient(xp.asarray(array, np.float32)).view(np.uint32)
    rows = bits.reshape(math.prod(bits.shape[:-1]), math.prod(bits.shape[-1:]))
    odd = (scramble(np.arange(1, rows.shape[1] + 1, dtype=np.uint32)) | np.uint32(1))[None]
    pieces = [rows] if any_in_jax([rows]) else np.array_split(rows, 1 + rows.size // _ENTRIES_IN_CACHE)
    return xp.concatenate([_folded(_folded(piece) * odd).sum(1, dtype=np.uint32) for piece in pieces])


def _folded(bits: Any) -> Any:
    """Products and sums carry only upward, so without this two changes of sign could cancel."""
    return bits ^ (bits >> 16)


def _in_order(hashes: Any) -> Any:
    places = scramble(np.arange(1, len(hashes) + 1, dtype=np.uint32))
    return scramble(hashes + places).sum(dtype=np.uint32)
