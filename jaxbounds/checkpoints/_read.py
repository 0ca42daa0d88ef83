"""The arrays of a checkpoint by path, whatever its format."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import listed, path_name
from jaxbounds._io import MAX_BYTES, UNTYPED_BYTE, as_path, file_format, on_disk, read_npz, reading, require_within
from jaxbounds.checkpoints._find import find
from jaxbounds.checkpoints._foreign import foreign_format
from jaxbounds.checkpoints._orbax import read_orbax
from jaxbounds.checkpoints._shards import INDEX_SUFFIX, parts, weight_map

_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "C64": "<c8",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_FLAX_ARRAY_CODES = (1, 3)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array that is still in its safetensors file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def read(self, max_bytes: int) -> np.ndarray:
        size = math.prod(self.shape) * self.dtype.itemsize
        require_within(size, max_bytes)
        return np.fromfile(self.file, np.uint8, size, offset=self.offset).view(self.dtype).reshape(self.shape)


def read_leaves(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES, *, lazy: bool = False) -> dict[str, Any]:
    """Every array and number in a checkpoint. A file that cannot be used raises `ValueError`.

    With `lazy`, each array of a safetensors file on a disk is a `Tensor`, and takes no memory.
    """
    path = as_path(path)
    with reading(path):
        if path.is_dir():
            path, *others = find(path)
            if others:
                raise ValueError(
                    f"it holds several checkpoints; name one of {listed([str(path), *map(str, others)], 3)}"
                )
        leaves: dict[str, Any] = {}
        for part in parts(path):
            with on_disk(part, max_bytes) as local:
                tree = _read_tree(local, max_bytes, lazy and local is part)
            for keys, leaf in jax.tree.leaves_with_path(tree):
                array = leaf if isinstance(leaf, Tensor) else np.asarray(leaf)
                if array.dtype in (bool, UNTYPED_BYTE) or jnp.issubdtype(array.dtype, jnp.number):
                    name = path_name(keys)
                    if name in leaves:
                        raise ValueError(f"two of its arrays have the path '{name}'")
                    leaves[name] = array
            require_within(sum(leaf.nbytes for leaf in leaves.values() if isinstance(leaf, np.ndarray)), max_bytes)
        if not leaves:
            raise ValueError("it holds no arrays")
        promised = weight_map(path) if path.name.endswith(INDEX_SUFFIX) else {}
        if absent := [name for name in promised if name not in leaves]:
            raise ValueError(f"its shards lack {listed(absent)}")
        return leaves


def metadata_of(path: Path) -> dict[str, str]:
    """What a safetensors checkpoint says of itself, such as its `format`. Other formats say nothing."""
    import safetensors

    first = parts(path)[0]
    if first.is_dir():
        return {}
    with reading(path), on_disk(first, MAX_BYTES) as local:
        if file_format(local) != "safetensors":
            return {}
        with safetensors.safe_open(local, "numpy") as file:
            return file.metadata() or {}


def typed(name: str, array: Any, dtype: Any) -> Any:
    """An array that NumPy saved as bytes of no type takes the type of the model's leaf. Any other stays as it is."""
    if getattr(array, "dtype", None) != UNTYPED_BYTE:
        return array
    if dtype is None or np.dtype(dtype).str[1:] != "V1":
        raise ValueError(
            f"'{name}' was saved by NumPy as bytes of no type, as float8 is. Load it with a `like` whose leaf has the "
            "type that it was saved from, or save it as safetensors or msgpack, which keep the type"
        )
    return array.view(dtype)


def _read_tree(path: Path, max_bytes: int, lazy: bool) -> Any:
    if path.is_dir():
        return read_orbax(path, max_bytes)
    size, kind = path.stat().st_size, file_format(path)
    if not size:
        raise ValueError("it is empty")
    if lazy and kind == "safetensors":
        return _tensors(path, size)
    require_within(size, max_bytes)
    if advice := foreign_format(path):
        raise ValueError(advice)
    match kind:
        case "npz":
            return read_npz(path, max_bytes)
        case "safetensors":
            return {name: tensor.read(max_bytes) for name, tensor in _tensors(path, size).items()}
        case "msgpack":
            return _read_msgpack(path)
    raise ValueError("it is not an Orbax, Flax msgpack, safetensors or npz checkpoint")


def _tensors(path: Path, size: int) -> dict[str, Tensor]:
    import safetensors

    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > size - 8:
            raise ValueError(f"its header claims {header_size:,} bytes, but the file holds {size:,}")
        # The library checks the header against the file. Its readers lack some types, so the bytes are read here.
        with safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"'{name}' has the type {entry['dtype']}, which is not supported")
        offset = 8 + header_size + entry["data_offsets"][0]
        tensors[name] = Tensor(path, offset, tuple(entry["shape"]), np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]))
    return tensors


def _read_msgpack(path: Path) -> Any:
    # Flax's own reader refuses the integer keys that its writer leaves in an NNX state.
    import msgpack

    def array(code: int, data: bytes) -> np.ndarray | None:
        if code not in _FLAX_ARRAY_CODES:
            return None
        shape, dtype, buffer = msgpack.unpackb(data)
        return np.frombuffer(buffer, jnp.dtype(dtype)).reshape(shape).copy()

    def node(entries: dict[Any, Any]) -> Any:
        if "__msgpack_chunked_array__" in entries:
            return np.concatenate(list(entries["chunks"].values())).reshape(list(entries["shape"].values()))
        return {str(key): child for key, child in entries.items()}

    try:
        return msgpack.unpackb(path.read_bytes(), ext_hook=array, object_hook=node, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"it is damaged, or is no Flax msgpack file ({error!r:.200})") from error
