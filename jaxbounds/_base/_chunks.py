"""The one loop over data: in chunks of one shape, so that one compiled body serves them all."""

import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxbounds._base._devices import AXIS, SPLIT
from jaxbounds._base._filtered_jit import filtered_jit
from jaxbounds._base._host import as_numpy, is_traced, to_host, xp
from jaxbounds._base._meshes import is_sharded


class Folded(NamedTuple):
    """What a fold keeps. Each field is a pytree of arrays.

    Attributes:
      rows: Has an entry for each row.
      sums: Is added up over the chunks.
      parts: Is kept for each chunk, along a new first axis.
    """

    rows: Any = None
    sums: Any = None
    parts: Any = None


def even_size(total: int, largest: int) -> int:
    """The size, at most `largest`, of the fewest equal parts that cover `total` with the least to spare."""
    return math.ceil(total / math.ceil(total / max(1, largest)))


def fold(
    visit: Callable[[Any, Any], Folded], rows: Any, size: int, *, traced: bool | None = None, mesh: Mesh | None = None
) -> Folded:
    """Calls `visit(chunk, counted)` on the rows of a pytree of arrays. `counted` is false for rows that only fill up.

    Under a transformation it is a loop of the program, with chunks of at most `size`. Otherwise it is one of Python,
    with chunks of just that size, whose results are gathered in NumPy; `visit` should then call compiled functions.

    Args:
      visit: Gives what is kept of one chunk.
      rows: Arrays with one leading axis. Those on the host stay there, memory-mapped ones too.
      size: The rows in a chunk.
      traced: Whether `visit` reads traced values. By default the rows tell, or a surrounding `jit`.
      mesh: Devices that each take `size` of a chunk's known rows. Traced rows go by the mesh that `sweep` has set.
    """
    total = len(jax.tree.leaves(rows)[0])
    if is_traced(rows) if traced is None else traced:
        return _scanned(visit, rows, total, size)
    chunks, kept, sums = chunks_of(rows, size * (mesh.size if mesh else 1)), [], None
    if mesh is not None:
        chunks = (jax.device_put(chunk, NamedSharding(mesh, SPLIT)) for chunk in chunks)
    for found in _one_behind(visit(*chunk) for chunk in chunks):
        kept.append(jax.tree.map(as_numpy, (found.rows, found.parts)))
        sums = to_host(found.sums) if sums is None else jax.tree.map(np.add, sums, to_host(found.sums))
    by_row, parts = jax.tree.map(lambda *arrays: np.stack(arrays), *kept)
    return Folded(jax.tree.map(lambda array: _joined(array, total), by_row), sums, parts)


def _scanned(visit: Callable[[Any, Any], Folded], rows: Any, total: int, largest: int) -> Folded:
    mesh = jax.sharding.get_abstract_mesh()
    devices = mesh.size if AXIS in mesh.auto_axes else 1
    size = even_size(total, largest * devices)

    def shared_out(chunk: Any) -> Any:
        return lax.with_sharding_constraint(chunk, SPLIT) if devices > 1 else chunk

    if size == total:
        found = visit(shared_out(rows), jnp.ones(total, bool))
        return found._replace(parts=jax.tree.map(lambda part: part[None], found.parts))

    # Traced once, for the shapes and for the loop.
    @jax.jit
    def at(start: jax.Array) -> Folded:
        first = jnp.minimum(start, total - size)
        chunk = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, first, size), rows)
        return visit(shared_out(chunk), first + jnp.arange(size, dtype=start.dtype) >= start)

    def step(sums: Any, start: jax.Array) -> tuple[Any, Any]:
        found = at(start)
        return jax.tree.map(jnp.add, sums, found.sums), (found.rows, found.parts)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(at, jnp.int32(0)).sums)
    sums, (by_row, parts) = lax.scan(step, zeros, jnp.arange(0, total, size, dtype=jnp.int32))
    return Folded(jax.tree.map(lambda array: _joined(array, total), by_row), sums, parts)


def chunks_of(rows: Any, size: int) -> Iterator[tuple[Any, np.ndarray]]:
    """Chunks of known arrays, and which of their rows count.

    The last chunk reaches back over rows already seen, so that nothing is padded or copied. If all the rows do not
    fill one chunk, it begins with copies of the first.
    """
    rows = jax.tree.map(lambda array: np.asarray(array) if is_on_host(array) else array, rows)
    total = len(jax.tree.leaves(rows)[0])
    maps = [mapped for mapped in map(_file_map, jax.tree.leaves(rows)) if mapped is not None and mapped.mode != "c"]
    for start in range(0, total, size):
        places = min(start, total - size) + np.arange(size, dtype=np.int32)
        yield jax.tree.map(lambda array, places=places: _taken(array, places), rows), places >= start
        # Pages once read would otherwise stay resident, and the whole file end up in memory.
        for mapped in maps if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def is_on_host(array: Any) -> bool:
    """Whether NumPy can read an array where it lies."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return not isinstance(array, jax.Array)
    return array.is_fully_addressable and not is_sharded(array) and next(iter(array.devices())).platform == "cpu"


def _taken(array: Any, places: np.ndarray) -> Any:
    if places[0] < 0 or isinstance(array, jax.Array):
        return take_rows(array, np.maximum(places, 0))
    return array[places[0] : places[-1] + 1]


def take_rows(array: Any, places: np.ndarray) -> Any:
    """Some rows of an array, which compiles nothing if that is known and on the host."""
    return np.asarray(array)[places] if is_on_host(array) else _gathered(array, places)


@filtered_jit
def _gathered(array: jax.Array, places: jax.Array) -> jax.Array:
    return array[places]


def _joined(by_chunk: Any, total: int) -> Any:
    """One entry for each row, from those of each chunk."""
    earlier = by_chunk[:-1].reshape((len(by_chunk) - 1) * by_chunk.shape[1], *by_chunk.shape[2:])
    return xp.concatenate([earlier, by_chunk[-1, len(earlier) - total :]])


def _one_behind(results: Iterator[Folded]) -> Iterator[Folded]:
    """The device works on the next chunk while one is read, and no more pile up there."""
    waiting = next(results)
    for result in results:
        yield waiting
        waiting = result
    yield waiting


def _file_map(x: Any) -> np.memmap | None:
    """The memory map that an array is a view of, if any."""
    while x is not None and not (isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap)):
        x = getattr(x, "base", None)
    return x
