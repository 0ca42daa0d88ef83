"""What every reader of files shares: paths here and in buckets, a limit on size, and one kind of error."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 16 * 2**30
# pathlib turns the two slashes into one.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://?(.*)", re.DOTALL)


def require_within(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"it takes {size:,} bytes, past the limit of {max_bytes:,} (the option max_bytes, or --max-gib)"
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure into a `ValueError` that names the file: on damaged input, parsers raise every type."""
    try:
        yield
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = "it is not text in UTF-8. If it is a table, save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"
        # TensorStore appends its whole configuration.
        cause = cause.partition(" [source locations")[0].partition(" [tensorstore_spec")[0].strip()[:500]
        raise ValueError(f"cannot read {path}: {cause or type(error).__name__}") from error


def as_path(path: str | os.PathLike[str]) -> Path:
    """A `pathlib.Path`, or for a bucket an `epath.Path`, which has the same methods."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser()
    if url[1] not in ("gs", "s3", "az"):
        raise ValueError(f"cannot use {path}: give a local path, or an address that starts with gs://, s3:// or az://")
    from etils import epath

    return epath.Path(f"{url[1]}://{url[2]}")  # type: ignore[return-value]


def local_path(path: str | os.PathLike[str], reason: str) -> Path:
    if url := _URL.fullmatch(os.fspath(path)):
        raise ValueError(f"{url[1]}://{url[2]} is a URL, but {reason}. Give a path on a mounted file system.")
    return Path(path).expanduser()


@contextlib.contextmanager
def on_disk(path: Path, max_bytes: int) -> Iterator[Path]:
    """A local file or folder as it is, and a temporary copy of one in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    files = _files(path)
    require_within(sum(file.stat().length for file in files), max_bytes)
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            copy = Path(folder, file.relative_to(path.parent))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
        yield Path(folder, path.name)


def _files(path: Any) -> list[Any]:
    # A bucket may list a folder as its own child.
    return [file for child in path.iterdir() if child != path for file in _files(child)] if path.is_dir() else [path]


def replace_whole(path: Path, content: bytes) -> None:
    """In one step, so that a reader, a crash or a full disk never leaves half a file. A link is followed."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def require_ours(path: Path, mark: str) -> None:
    """Refuses to replace a file unless it is empty, or holds the mark that we write into such files."""
    if path.exists() and path.stat().st_size and mark.encode() not in path.read_bytes():
        raise ValueError(f"{path} exists, and jaxbounds did not write it. It is left as it is; choose another output.")
