"""Rough norms of many arrays of matrices, by one loop of fixed length that leaves each array as it is stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds.linalg._lanczos import advance, begin, scramble
from jaxbounds.linalg._powers import top_by_squaring


class Watched(NamedTuple):
    """An array with a matrix for each index of its `others` axes, and the axes of those matrices' two sides."""

    array: jax.Array
    others: tuple[int, ...]
    short: tuple[int, ...]
    long: tuple[int, ...]

    def shape(self, axes: Sequence[int]) -> list[int]:
        return [self.array.shape[axis] for axis in axes]

    def times(self, vector: jax.Array, summed: Sequence[int], kept: Sequence[int]) -> jax.Array:
        labels = [*self.others, *summed], self.array, list(range(self.array.ndim)), [*self.others, *kept]
        return jnp.einsum(vector, *labels, precision=lax.Precision.HIGHEST)


def rough_norms(items: Sequence[Watched], steps: int) -> tuple[jax.Array, jax.Array]:
    """The spectral norm from below after this many Lanczos steps, and the Frobenius norm, of all the matrices in order.

    All share one recurrence on padded vectors, so that little is compiled for each array.
    """
    dtype = np.float64 if any(item.array.dtype == np.float64 for item in items) else np.float32
    items = [item._replace(array=lax.stop_gradient(item.array).astype(dtype)) for item in items]
    counts = [math.prod(item.shape(item.others)) for item in items]
    sides = [math.prod(item.shape(item.short)) for item in items]
    largest = jnp.concatenate([abs(item.array).max(item.short + item.long).ravel() for item in items])
    # The vectors are scaled, so that no square leaves the range and no matrix is copied.
    scale = jnp.clip(largest, 2.0**-100, 2.0**100)
    inverse, ends = 1 / scale, np.cumsum(counts)

    def own(rows: jax.Array, place: int, axes: Sequence[int] = ()) -> jax.Array:
        rows = rows[ends[place] - counts[place] : ends[place]]
        return (rows[:, : sides[place]] if axes else rows).reshape(items[place].shape([*items[place].others, *axes]))

    def squares(place: int, item: Watched) -> jax.Array:
        factor = lax.broadcast_in_dim(own(inverse, place), item.array.shape, item.others)
        return jnp.square(item.array * factor).sum(item.short + item.long).ravel()

    def matvec(x: jax.Array) -> jax.Array:
        x, found = x * inverse[:, None], []
        for place, item in enumerate(items):
            y = item.times(item.times(own(x, place, item.short), item.short, item.long), item.long, item.short)
            found.append(jnp.pad(y.reshape(counts[place], -1), ((0, 0), (0, max(sides) - sides[place]))))
        return jnp.concatenate(found) * inverse[:, None]

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        state, diagonal = advance(matvec, state)
        return state, jnp.stack([diagonal, state.coupling], -1)

    entries = lax.scan(step, begin(_starts(counts, sides, dtype)), length=steps)[1].transpose(2, 1, 0)[..., None]
    upper = entries[1] * np.eye(steps, k=1, dtype=dtype)[None]
    top = top_by_squaring(entries[0] * np.eye(steps, dtype=dtype)[None] + upper + upper.mT)[0]
    total = jnp.concatenate([squares(place, item) for place, item in enumerate(items)])
    return tuple(jnp.where(jnp.isfinite(largest), scale * jnp.sqrt(each), jnp.nan) for each in (top, total))  # type: ignore[return-value]


def _starts(counts: Sequence[int], sides: Sequence[int], dtype: Any) -> jax.Array:
    """The same at every call, so that a curve along training does not jitter."""
    entries = (scramble(scramble(np.arange(1, max(sides) + 1, dtype=np.uint32))) | 1).view(np.int32).astype(np.float64)
    lengths = np.repeat(sides, counts).astype(np.int32)
    factors = (1 / np.sqrt(np.cumsum(entries**2)[lengths - 1])).astype(dtype)
    inside = lax.broadcasted_iota(jnp.int32, (len(lengths), len(entries)), 1) < lengths[:, None]
    return jnp.where(inside, entries.astype(dtype)[None], 0) * factors[:, None]
