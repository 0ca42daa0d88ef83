"""npz archives. Every size is checked against the file before any memory is taken."""

import io
import math
import struct
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxbounds._io._files import require_within

_DEFLATE_MAX_RATIO = 1040
# Real arrays shrink by far less than this, but a small file of zeros is harmless.
_BOMB_RATIO, _BOMB_BYTES = 200, 2**27
_LOCAL_HEADER = struct.Struct("<26xHH")
_MAX_HEADER_BYTES = 2**14
# What NumPy saves the other eight-bit floats and the four-bit integers as. The file does not say which it was.
UNTYPED_BYTE = np.dtype("V1")


def array_names(path: Path) -> list[str]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        return list(_members(archive))


def array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Those of the arrays of numbers, from their headers."""
    with zipfile.ZipFile(path) as archive:
        headers = {}
        for name, info in _members(archive).items():
            with archive.open(info) as member:
                headers[name] = _header(member)
    return {name: shape for name, (shape, _, dtype, *_) in headers.items() if dtype.kind not in "OSU"}


def read_npz(
    path: Path, max_bytes: int, *, names: Collection[str] | None = None, mapped: bool = False
) -> dict[str, np.ndarray]:
    """The arrays of these names, or all. With `mapped`, those stored uncompressed stay on disk."""
    with zipfile.ZipFile(path) as archive:
        members = {name: info for name, info in _members(archive).items() if names is None or name in names}
        _check_sizes(members.values(), path.stat().st_size, max_bytes)
        return {name: _read_member(archive, info, path, mapped) for name, info in members.items()}


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    infos = archive.infolist()
    if any(info.filename.endswith("data.pkl") for info in infos):
        raise ValueError("it is a PyTorch pickle, and pickles are never loaded; save it as safetensors")
    arrays = [info for info in infos if info.filename.endswith(".npy")]
    members = {info.filename.removesuffix(".npy"): info for info in arrays}
    if len(members) < len(arrays):
        raise ValueError("two of its arrays have the same name")
    return members


def _check_sizes(members: Collection[zipfile.ZipInfo], file_size: int, max_bytes: int) -> None:
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_MAX_RATIO}
    if any(info.compress_type not in ratios for info in members):
        raise ValueError("it is compressed in a way that NumPy does not write; save it with numpy.savez")
    packed, unpacked = sum(info.compress_size for info in members), sum(info.file_size for info in members)
    if packed > file_size or any(info.file_size > ratios[info.compress_type] * info.compress_size for info in members):
        raise ValueError("its directory claims more than the file holds")
    require_within(unpacked, max_bytes)
    if unpacked > max(_BOMB_BYTES, _BOMB_RATIO * packed):
        raise ValueError(
            f"its {packed:,} bytes would unpack to {unpacked:,}, past the limit of {_BOMB_RATIO} times as many; "
            "if it is genuine, save it uncompressed with numpy.savez"
        )


def _header(member: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any], int, bytes]:
    """The shape, whether the order is Fortran's, the type, where the numbers start, and the header's own bytes."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    # NumPy saves float8_e5m2 under a code that it cannot read back.
    head = member.read(_MAX_HEADER_BYTES)
    header = io.BytesIO(head.replace(b"{'descr': '<f1'", b"{'descr': '|V1'", 1))
    return *read_header(header), npy.MAGIC_LEN + header.tell(), head


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, path: Path, mapped: bool) -> np.ndarray:
    name, npy = info.filename.removesuffix(".npy"), np.lib.format
    with archive.open(info) as member:
        shape, fortran_order, dtype, start, head = _header(member)
        size = math.prod(shape) * dtype.itemsize
        order: Literal["C", "F"] = "F" if fortran_order else "C"
        if dtype.hasobject:
            raise ValueError(
                f"'{name}' holds pickled Python objects, which are never loaded; save each array under its own name"
            )
        if start + size != info.file_size:
            raise ValueError(f"the header of '{name}' claims {size:,} bytes, but it holds {info.file_size - start:,}")
        if mapped and size and shape and info.compress_type == zipfile.ZIP_STORED:
            offset = _data_offset(path, info) + start
            array: np.ndarray = np.memmap(path, dtype, "r", offset, shape, order)
        elif dtype == UNTYPED_BYTE:
            member.seek(start)
            array = np.frombuffer(bytearray(member.read()), dtype).reshape(shape, order=order)
            array = array.view(jnp.float8_e5m2) if head.startswith(b"{'descr': '<f1'", 2) else array
        else:
            member.seek(0)
            array = npy.read_array(member, allow_pickle=False)
    # NumPy writes bfloat16 as two bytes of no type.
    if dtype == np.dtype("V2"):
        return array.view(jnp.bfloat16)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def _data_offset(path: Path, info: zipfile.ZipInfo) -> int:
    with path.open("rb") as file:
        file.seek(info.header_offset)
        name_size, extra_size = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return info.header_offset + _LOCAL_HEADER.size + name_size + extra_size
