"""Several saved tables as one, and saving a table that no sweep owns."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxbounds.tables._files import LABEL_COLUMNS, as_frame, read_table, records, table_path, write_table
from jaxbounds.tables._output import is_kept

if TYPE_CHECKING:
    import pandas as pd


def join_tables(paths: Sequence[Path]) -> "pd.DataFrame":
    """Rows of one checkpoint become one row. If two of them disagree, each file's name is put before its runs'."""
    tables = {path: read_table(path) for path in paths}
    for path, table in tables.items():
        if not {"checkpoint", "run"} <= set(table):
            raise ValueError(f"{path} is not a table that evaluate wrote: it lacks the column 'checkpoint' or 'run'")
    rows = {path: records(table) for path, table in tables.items()}
    merged = _merged(list(rows.values()))
    if merged is None:
        stems = len({path.stem for path in tables}) == len(tables)
        labels = {path: path.stem if stems else str(path) for path in tables}
        merged = [
            row | {name: f"{labels[path]}/{row[name]}" for name in ("checkpoint", "run")}
            for path, own in rows.items()
            for row in own
        ]
    return as_frame(merged, list(dict.fromkeys(name for table in tables.values() for name in table)))


def _merged(tables: Sequence[Sequence[dict[str, Any]]]) -> list[dict[str, Any]] | None:
    merged: list[dict[str, Any]] = []
    for rows in tables:
        earlier = {row["checkpoint"]: row for row in merged}
        for row in rows:
            if (old := earlier.get(row["checkpoint"])) is None:
                merged.append(dict(row))
                continue
            # The held-out bound changes with the number of rows, so the larger one is kept.
            shared = [n for n in row if n not in (*LABEL_COLUMNS, "bounds.holdout") and row[n] is not None]
            if not all(is_kept(old.get(name), row[name]) for name in shared):
                return None
            old |= {name: cell for name, cell in row.items() if old.get(name) is None}
            if row.get("bounds.holdout") is not None:
                old["bounds.holdout"] = max(old["bounds.holdout"], row["bounds.holdout"])
            if row.get("status", "ok") != "ok":
                old["status"] = row["status"]
    return merged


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
