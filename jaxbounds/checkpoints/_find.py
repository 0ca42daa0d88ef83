"""Which files and folders are checkpoints, and of which run and step."""

import collections
import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from jaxbounds._base import listed
from jaxbounds._io import array_names, as_path, file_format, is_data_set, reading
from jaxbounds.checkpoints._foreign import foreign_format
from jaxbounds.checkpoints._orbax import commit_time, has_commit_file, is_orbax, is_unfinished
from jaxbounds.checkpoints._shards import SHARD, joined_shards
from jaxbounds.checkpoints._steps import SUFFIXES, VAGUE_SUFFIXES, in_order, run_and_step

_NONE = "found no Orbax, Flax msgpack, safetensors or npz checkpoint"
# In nanoseconds. A file system's clock runs behind by up to this.
_TICK = 10**7
_TEMPORARY = re.compile(r"^\.|~$|orbax-checkpoint-tmp|[._-]tmp$|\.(tmp|temp|part|partial|crdownload)(\.|$)")


def find(folder_or_pattern: str | os.PathLike[str]) -> list[Path]:
    """Lists checkpoints: runs in natural order, and each run's steps by number.

    Unfinished saves, steps that Orbax has deleted, hidden files, logs, tables and data sets are passed over.
    A damaged checkpoint is listed. One that is saved in shards is listed once, as its index.

    Unfinished saves are `*.tmp`, `*.orbax-checkpoint-tmp*` and those that Orbax has not committed. Deleted steps are
    those in a manager's `todelete_subdir`.

    Args:
      folder_or_pattern: A checkpoint, a folder to search at any depth, or a pattern such as "runs/*/". It may be
        in a bucket.

    Returns:
      The path of each checkpoint: a `pathlib.Path`, or in a bucket an `etils.epath.Path`.

    Raises:
      ValueError: There is none.

    Examples:
      >>> import tempfile, numpy as np
      >>> from jaxbounds import checkpoints
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     for step in (100, 20):
      ...         np.savez(f"{folder}/step_{step}.npz", w=np.eye(2))
      ...     [path.name for path in checkpoints.find(folder)]
      ['step_20.npz', 'step_100.npz']
    """
    given = as_path(folder_or_pattern)
    with reading(given):
        if given.is_dir():
            found = _finished(set(_search(given)))
        elif given.exists():
            # Only where the content allows it: listing the folder for each file of a long sweep would be slow.
            is_part = given.suffix == ".safetensors" or SHARD.search(given.name)
            return list(joined_shards([given])) if is_part else [given]
        else:
            matches = _matches(given, os.fspath(folder_or_pattern))
            # A pattern that spells out a suffix says what the user's checkpoints are called.
            is_named = bool(re.search(r"\.\w+$", given.name))
            paths = {path for match in matches for path in _visit(match, is_named=is_named)}
            found = _finished({path for path in paths if paths.isdisjoint(path.parents)})
    if not found:
        raise ValueError(f"{_NONE} in '{given}'{_why_none(given)}")
    return found


def last_step(path: str | os.PathLike[str]) -> Path:
    """The one checkpoint that a path means."""
    paths = find(path)
    runs, steps = zip(*map(run_and_step, paths), strict=True)
    if len(paths) > 1 and (len(set(runs)) > 1 or None in steps or steps[-1] == steps[-2]):
        raise ValueError(f"{path} holds several checkpoints; name one of {listed([str(p) for p in paths], 3)}")
    return paths[-1]


def weights_in(folder: Path) -> Path:
    """Those of a Hugging Face folder, which may hold other formats and a trainer's checkpoints too."""
    usual = [path for name in ("model.safetensors", "model.safetensors.index.json") if (path := folder / name).exists()]
    return last_step(usual[0] if usual else folder)


def _finished(paths: Collection[Path]) -> list[Path]:
    """In order, with shards joined, and without the saves that Orbax has not committed."""
    found, committing = [], set()
    for path in sorted(joined_shards(paths), key=in_order):
        if path.is_dir():
            run, step = run_and_step(path)
            if has_commit_file(path):
                committing.add(run)
            elif is_unfinished(path, after_commit_files=step is not None and run in committing):
                continue
        found.append(path)
    return _without_deleted(found)


def _without_deleted(paths: Sequence[Path]) -> list[Path]:
    """A manager with a `todelete_subdir` moves the steps that it drops into a folder beside those that it keeps.

    Unlike the folder of another manager, that one was last changed after a later step had been saved beside it.
    """
    steps: dict[Path, dict[int, Path]] = collections.defaultdict(dict)
    for path in paths:
        if (number := re.search(r"\d+$", path.name)) and isinstance(path, Path) and path.is_dir():
            steps[path.parent][int(number[0])] = path

    def is_trash(folder: Path) -> bool:
        own, kept = steps[folder], steps.get(folder.parent, {})
        last, later = own[max(own)], [commit_time(path) or 0 for step, path in kept.items() if step > max(own)]
        saved = commit_time(last) or 0
        # A copy of the run may have lost its times.
        has_times = abs(last.stat().st_mtime_ns - saved) < 60 * 10**9
        return (
            has_times
            and kept.keys().isdisjoint(own)
            and any(saved < t <= folder.stat().st_mtime_ns + _TICK for t in later)
        )

    trash = set(filter(is_trash, list(steps)))
    return [path for path in paths if path.parent not in trash]


def _why_none(given: Path) -> str:
    """What lies there that the user may have taken for a checkpoint."""
    with contextlib.suppress(ValueError), reading(given):
        places = [given] if given.is_dir() else _matches(given, str(given))
        for path in sorted((path for place in places for path in _visit(place, every=True)), key=in_order):
            if path.is_dir():
                return f". Orbax has not committed {path}: the save is still going on, or was cut off"
            if advice := foreign_format(path):
                return f". There is {path}, but {advice}"
    return ""


def _matches(pattern: Path, text: str) -> list[Path]:
    if isinstance(pattern, Path):
        matches = [Path(match) for match in glob.glob(os.path.expanduser(text), recursive=True)]
    else:
        bucket = pattern.parents[-3]
        matches = list(bucket.glob(str(pattern.relative_to(bucket))))
    if not matches:
        raise ValueError(f"no file or folder matches '{text}'")
    return matches


def find_all(arguments: Sequence[str]) -> list[Path]:
    """As `find`, for what a shell made of a pattern: paths in the order of text, with clutter among them."""
    if len(arguments) == 1:
        return find(arguments[0])
    paths = {path for item in arguments for path in (_visit(Path(item)) if os.path.exists(item) else find(item))}
    if not (found := _finished(paths)):
        raise ValueError(f"{_NONE} among {listed(arguments)}{_why_none(as_path(arguments[0]))}")
    return found


def _search(folder: Path, ancestors: tuple[Path, ...] = (), *, every: bool = False) -> Iterator[Path]:
    if is_orbax(folder):
        yield folder
    elif (real := folder.resolve()) not in ancestors:  # a link may lead back up
        for child in folder.iterdir():
            yield from _visit(child, (*ancestors, real), every=every)


def _visit(
    path: Path, ancestors: tuple[Path, ...] = (), *, is_named: bool = False, every: bool = False
) -> Iterator[Path]:
    if _TEMPORARY.search(path.name) or "orbax-checkpoint-tmp" in str(path):
        return
    if path.is_dir():
        yield from _search(path, ancestors, every=every)
    elif path.is_file() if every else _is_checkpoint_file(path, is_named):
        yield path


def _is_checkpoint_file(path: Path, is_named: bool) -> bool:
    by_name = is_named or path.suffix.lower() in SUFFIXES or bool(re.fullmatch(r"(checkpoint|ckpt)_?\d+", path.name))
    # Flax puts the step after any prefix, even one with a dot in it.
    is_vague = path.suffix.lower() in ("", *VAGUE_SUFFIXES) or re.search(r"_\d+$", path.name)
    if not path.is_file() or not (by_name or is_vague):
        return by_name
    try:
        with reading(path):
            kind = file_format(path)
            if kind == "npz":
                names = array_names(path)
                return not is_data_set(names) and (by_name or bool(names))
    except ValueError:
        return by_name
    return by_name or kind in ("msgpack", "safetensors")
