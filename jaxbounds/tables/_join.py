"""Several saved tables as one, and saving a table that no sweep owns.

Rows of one checkpoint become one row, even if one has a relative path and the other an absolute one. Rows of one name
with other losses are different checkpoints, and each file's name is put before its runs.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from jaxbounds._base import listed
from jaxbounds.tables._files import (
    DELTA_COLUMN,
    LABEL_COLUMNS,
    LOSS_COLUMNS,
    USUAL_DELTA,
    as_frame,
    read_table,
    records,
    table_path,
    write_table,
)
from jaxbounds.tables._output import is_kept
from jaxbounds.tables._settings import held_settings

if TYPE_CHECKING:
    import pandas as pd

# These depend on the weights and the data alone, so they tell whether two rows are of one checkpoint.
_OF_THE_WEIGHTS = ("train_error", "test_error", *LOSS_COLUMNS)
_HOLDOUT = "bounds.holdout"
Record = dict[str, Any]


def join_tables(paths: Sequence[Path]) -> "pd.DataFrame":
    """Rows of one checkpoint become one row. If different ones share a name, each file's is put before its runs'."""
    tables = {path: read_table(path) for path in paths}
    for path, table in tables.items():
        if not {"checkpoint", "run"} <= set(table):
            raise ValueError(f"{path} is not a table that evaluate wrote: it lacks the column 'checkpoint' or 'run'")
    rows = [(path, row) for path, table in tables.items() for row in records(table)]
    merged = merged_rows([row for _, row in rows])
    names = {(rows[index][0], row["checkpoint"]) for index, row in merged.items()}
    if len({name for _, name in names}) < len(names):
        stems = len({path.stem for path in tables}) == len(tables)
        for index, row in merged.items():
            label = rows[index][0].stem if stems else str(rows[index][0])
            row |= {name: f"{label}/{row[name]}" for name in ("checkpoint", "run")}
    settings = [name for table in tables.values() for name in held_settings(table)]
    first = [*LABEL_COLUMNS[:3], *settings] if settings else []
    columns = dict.fromkeys([*first, *(name for table in tables.values() for name in table)])
    return as_frame(list(merged.values()), list(columns))


def _has_bounds(row: Record) -> bool:
    return any(name.startswith("bounds.") and cell is not None for name, cell in row.items())


def merged_rows(rows: Sequence[Record]) -> dict[int, Record]:
    """One row for each checkpoint, however its path is spelled, by the place of its first."""
    deltas = {row.get(DELTA_COLUMN) or USUAL_DELTA for row in rows if _has_bounds(row)}
    if len(deltas) > 1:
        raise ValueError(
            f"the tables hold bounds at different δ ({listed(list(map(str, sorted(deltas))))}), which one column must "
            "not mix; evaluate them with the same delta"
        )
    merged: dict[int, Record] = {}
    by_path: dict[tuple[str, ...], list[int]] = {}
    by_ending: dict[tuple[str, ...], list[int]] = {}
    for index, row in enumerate(rows):
        # A relative path is the ending of the absolute one, whichever folder it was relative to.
        endings = list(_endings(row["checkpoint"]))
        real = (os.path.realpath(str(row["checkpoint"])),)
        alike = [
            *by_path.get(real, ()),
            *by_ending.get(endings[0], ()),
            *(other for ending in endings for other in by_path.get(ending, ())),
        ]
        first = next((other for other in alike if _is_same_checkpoint(merged[other], row)), None)
        if first is not None:
            _merge(merged[first], row)
            continue
        merged[index] = dict(row)
        for path in (endings[0], real):
            by_path.setdefault(path, []).append(index)
        for ending in endings:
            by_ending.setdefault(ending, []).append(index)
    return merged


def _endings(name: Any) -> Iterator[tuple[str, ...]]:
    parts = tuple(part for part in PurePath(os.path.normpath(str(name))).parts if part != "..") or ("",)
    return (parts[start:] for start in range(len(parts)))


def _differing(old: Record, new: Record) -> dict[str, bool]:
    """For each result that both have. The held-out bound changes with the number of rows, and so tells nothing."""
    shared = (name for name in new if name not in (*LABEL_COLUMNS, _HOLDOUT) and None not in (old.get(name), new[name]))
    return {name: not is_kept(old[name], new[name]) for name in shared}


def _is_same_checkpoint(old: Record, new: Record) -> bool:
    differs = _differing(old, new)
    # Errors alone are too coarse to tell two runs apart.
    if any(name in differs for name in LOSS_COLUMNS):
        return not any(differs.get(name) for name in _OF_THE_WEIGHTS)
    are_one_file = os.path.realpath(str(old["checkpoint"])) == os.path.realpath(str(new["checkpoint"]))
    return not any(differs.values()) if differs else are_one_file


def _merge(old: Record, new: Mapping[str, Any]) -> None:
    if clashes := [name for name, differs in _differing(old, dict(new)).items() if differs]:
        raise ValueError(
            f"the checkpoint '{new['checkpoint']}' has two rows, which differ in {listed(clashes)}: it was evaluated "
            "twice, as at two margins or with two references. Use one of those tables at a time."
        )
    old |= {name: cell for name, cell in new.items() if old.get(name) is None}
    if new.get(_HOLDOUT) is not None:
        old[_HOLDOUT] = max(old[_HOLDOUT], new[_HOLDOUT])
    if new.get("status", "ok") != "ok":
        old["status"] = new["status"]


def save_table(path: Path, rows: Sequence[Any], names: Sequence[str], *, replaces: bool = True) -> None:
    """Writes a new file. It replaces only a table with the same columns, and only if `replaces`."""
    path = table_path(path)
    if path.exists():
        try:
            is_ours = replaces and list(read_table(path)) == list(names)
        except ValueError:
            is_ours = False
        if not is_ours:
            raise ValueError(f"{path} exists, and is left as it is; choose another output")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(path, rows, names)
