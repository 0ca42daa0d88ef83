"""Orbax checkpoints, as NumPy arrays, whatever devices they were saved from."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbounds._io import require_within

# What Orbax calls a step's item when the user gives it no name.
_UNNAMED_ITEMS = ("default", "pytree")


def is_tree(folder: Path) -> bool:
    if any((folder / name).exists() for name in ("_METADATA", "_sharding", "manifest.ocdbt")):
        return True
    # Early releases wrote a file of this name, and a folder for each large array.
    return (folder / "checkpoint").exists() and any((child / ".zarray").exists() for child in folder.iterdir())


def _items(folder: Path) -> list[Path]:
    return [item for item in sorted(folder.iterdir()) if is_tree(item) or (item / "checkpoint").is_file()]


def is_orbax(folder: Path) -> bool:
    """Whether a folder is one checkpoint, whole or damaged: a tree, or a manager's step with trees inside."""
    if (folder / "_CHECKPOINT_METADATA").exists() or is_tree(folder):
        return True
    if folder.name.isdigit() and (folder / "default").is_dir():
        return True
    # An early release's step has no file of its own. Unlike a run, it holds no numbered checkpoints.
    items = _items(folder) if folder.name[-1:].isdigit() else []
    is_early = all((item / "checkpoint").exists() and not any(map(str.isdigit, item.name)) for item in items)
    return is_early and any(is_tree(item) and not (item / "_CHECKPOINT_METADATA").exists() for item in items)


def has_commit_file(folder: Path) -> bool:
    return (folder / "commit_success.txt").exists()


def commit_time(folder: Path) -> int | None:
    """None if it is yet to come, and 0 if the checkpoint does not say."""
    try:
        return json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())["commit_timestamp_nsecs"]
    except (OSError, ValueError, TypeError, LookupError):
        return 0


def is_unfinished(folder: Path, *, after_commit_files: bool) -> bool:
    """Whether a save that was made in place, as in a bucket, is yet to be committed.

    On a disk, earlier releases renamed the folder and wrote no commit file, so its absence alone says nothing.
    After steps that have one, such a release is known by the time of the commit, which it records.
    """
    if has_commit_file(folder):
        return False
    if commit_time(folder) is None or (after_commit_files and not (isinstance(folder, Path) and commit_time(folder))):
        return True
    # Items are committed before their step.
    return not is_tree(folder) and any(has_commit_file(item) for item in folder.iterdir() if item.is_dir())


def read_orbax(folder: Path, max_bytes: int) -> Any:
    if is_tree(folder):
        return _restore(folder, max_bytes)
    items = {item.name: _restore(item, max_bytes) for item in _items(folder)}
    if not items:
        raise ValueError("this folder holds no Orbax arrays")
    only = next(iter(items))
    return items[only] if len(items) == 1 and only in _UNNAMED_ITEMS else items


def _arrays(infos: Sequence[Any], max_bytes: int) -> list[np.ndarray]:
    """Orbax's own call for the arrays' sizes keeps kilobytes for each leaf, which adds up over a long sweep."""
    import tensorstore as ts
    from orbax.checkpoint.type_handlers import get_json_tspec_read as spec

    specs = [spec(info, info.is_ocdbt_checkpoint, None, info.raise_array_data_missing_error) for info in infos]
    opening = [ts.open(spec, read=True, context=info.ts_context) for spec, info in zip(specs, infos, strict=True)]
    stores = [future.result() for future in opening]
    require_within(sum(math.prod(store.shape) * store.dtype.numpy_dtype.itemsize for store in stores), max_bytes)
    return [future.result() for future in [store.read() for store in stores]]


def _restore(folder: Path, max_bytes: int) -> Any:
    import orbax.checkpoint as ocp
    import tensorstore as ts
    from etils import epath

    types, directory = ocp.type_handlers, epath.Path(folder.resolve())

    # What `ArraySave` wrote. Its own handler takes no registry.
    if (folder / "checkpoint").is_dir():
        info = types.ParamInfo(
            name="checkpoint", parent_dir=directory, is_ocdbt_checkpoint=False, ts_context=ts.Context()
        )
        return _arrays([info], max_bytes)[0]

    class OnTheHost(types.ArrayHandler):  # type: ignore[name-defined]
        """A registry of Orbax's type handlers, and itself the one for all arrays."""

        def get(self, kind: Any) -> Any:
            usual = types.get_type_handler(kind)
            return self if isinstance(usual, types.ArrayHandler | types.NumpyHandler) else usual

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            return _arrays(infos, max_bytes)

    # A Checkpointer waits for every host. Its handler, told of this process alone, does not.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=OnTheHost())
    try:
        return handler.restore(directory)
    finally:
        handler.close()
