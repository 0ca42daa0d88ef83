"""Result tables on disk, as CSV or JSON."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbounds._io import as_path, local_path, replace_whole

if TYPE_CHECKING:
    import pandas as pd

LABEL_COLUMNS = ("checkpoint", "run", "step", "status")
LOSS_COLUMNS = ("train_loss", "test_loss")
FIXED_COLUMNS = (*LABEL_COLUMNS, "train_error", "test_error", "margin")
DELTA_COLUMN, USUAL_DELTA = "delta", 0.05
"""A table has this column only if its bounds have another δ than the usual one."""
SIZE_COLUMN = "train_size"
"""The n of a row's formulas."""
LAYERS = "layers."
"""Begins the name of a default column of one layer, which goes on with the figure's name and the layer's."""
TABLE_VERSION = 1
_VERSION_COLUMN = "format_version"
_TEXT_COLUMNS = ("checkpoint", "run", "status")
# A spreadsheet runs a cell that starts with one of these. The quote is among them so that escaping can be undone.
_ACTIVE_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")

Row = Mapping[str, Any]


def is_result(name: Any) -> bool:
    """Whether `evaluate` puts only numbers in a column of this name."""
    is_fixed = name in (*FIXED_COLUMNS, *LOSS_COLUMNS) and name not in LABEL_COLUMNS
    return is_fixed or str(name).startswith(("measures.", "rates.", "bounds.", "curvature.", "jiang.", LAYERS))


def is_ok(status: Any) -> bool:
    """However a spreadsheet has respelled it."""
    return str(status).strip().lower() == "ok"


def as_frame(rows: Sequence[Row], names: Sequence[str]) -> "pd.DataFrame":
    import pandas as pd

    def column(name: str) -> Any:
        cells = [row.get(name) for row in rows]
        if name == "status":
            return ["ok" if is_ok(cell) else cell for cell in cells]
        if name in _TEXT_COLUMNS:
            return cells
        if name == "step":
            return pd.array(numbers(name, cells, whole=True), dtype="Int64")
        try:
            return np.array(numbers(name, cells), np.float64)
        except ValueError:
            if is_result(name):
                raise
            return cells  # Text that the user added, such as an optimiser's name.

    return pd.DataFrame({name: column(name) for name in names})


def records(table: "pd.DataFrame") -> list[Any]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def numbers(name: str, cells: Sequence[Any], *, whole: bool = False) -> list[Any]:
    """A column's numbers, with None for an empty cell."""

    def number(row: int, cell: Any) -> Any:
        if cell is None or not str(cell).strip():
            return None
        try:
            # pandas writes 7 as 7.0 in a column that has gaps.
            return int(str(cell).removesuffix(".0")) if whole else float(cell)
        except ValueError:
            advice = "; save it with decimal points and no separators of thousands" if "," in str(cell) else ""
            raise ValueError(f"row {row} has {cell!r} in column '{name}', which is no number for it{advice}") from None

    return [number(row, cell) for row, cell in enumerate(cells, 1)]


def _escaped(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip(" ").startswith(_ACTIVE_STARTS) else cell
    return "" if cell is None or math.isnan(cell) else cell


def _json_cell(cell: Any) -> Any:
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    return cell


def table_path(path: Path) -> Path:
    """Where a table may be written."""
    path = local_path(path, "a table is locked, appended to and renamed, which a bucket does not allow")
    if path.suffix.lower() not in (".csv", ".json"):
        raise ValueError(f"output must end in .csv or .json, not '{path.name}'")
    if path.is_dir():
        raise ValueError(f"output must be a file, but {path} is a folder")
    return path


def write_table(path: Path, rows: Sequence[Row], names: Sequence[str]) -> None:
    """Replaces the file in one step, so that a reader or a crash never meets half a table."""
    header = [*names, _VERSION_COLUMN]
    cells: list[list[Any]] = [[*map(row.get, names), TABLE_VERSION] for row in rows]
    text = io.StringIO()
    if path.suffix.lower() == ".csv":
        csv.writer(text).writerows([list(map(_escaped, line)) for line in (header, *cells)])
    else:
        records = (json.dumps(dict(zip(header, map(_json_cell, line), strict=True))) for line in cells)
        text.write("[\n" + ",\n".join(records) + "\n]\n")
    replace_whole(path, text.getvalue().encode("utf-8", "surrogateescape"))


def _read_rows(path: Path) -> tuple[list[str], list[Row]]:
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
    if path.suffix.lower() == ".json":
        records = json.loads(text)
        return list(records[0]), records
    # Other columns' names may hold any delimiter, so only the surroundings of this one are shown to the sniffer.
    header = re.search(rf"(?m)^.*?(\W{{0,3}}{_VERSION_COLUMN}[^\w\r\n]{{0,3}})", text)
    if not header:
        return [], []
    delimiter = csv.Sniffer().sniff(header[1], ",;\t").delimiter
    # Spaces belong to a cell's text unless the header is padded with them too.
    padded = " " in header[1]
    reader = csv.reader(io.StringIO(text[header.start() :], newline=""), delimiter=delimiter, skipinitialspace=padded)
    lines = [[cell.strip() if padded else cell for cell in line] for line in reader if any(map(str.strip, line))]
    names = [name.strip().removeprefix("'") for name in lines[0]] if lines else []
    for number, line in enumerate(lines[1:] if _VERSION_COLUMN in names else (), 1):
        if len(line) != len(names):
            raise ValueError(f"row {number} has {len(line)} cells, but the first line names {len(names)} columns")
    rows: list[Row] = [{n: cell.removeprefix("'") for n, cell in zip(names, line, strict=False)} for line in lines[1:]]
    return [name for name in names if name or any(row.get(name) for row in rows)], rows


def read_table(path: str | os.PathLike[str]) -> "pd.DataFrame":
    """Reads a CSV or JSON table that `evaluate` wrote, with its names, types and numbers exactly as they were.

    It also reads one that was saved again with semicolons, tabs or padded cells, and names the row and column of a cell
    that is no number.

    Raises:
      ValueError: The file is no such table, or a later release wrote it in a format that this one does not know.
    """
    path = as_path(path)
    try:
        names, rows = _read_rows(path)
        if _VERSION_COLUMN not in names:
            raise ValueError(f"its first line has no column '{_VERSION_COLUMN}'")
        versions = numbers(_VERSION_COLUMN, [row[_VERSION_COLUMN] for row in rows], whole=True)
        if None in versions:
            raise ValueError(f"row {versions.index(None) + 1} has no {_VERSION_COLUMN}; remove rows added by hand")
        version = max(versions, default=TABLE_VERSION)
        if version <= TABLE_VERSION:
            return as_frame(rows, [name for name in names if name != _VERSION_COLUMN])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, csv.Error) as error:
        raise ValueError(f"{path} is not a table that evaluate wrote: {error}") from error
    raise ValueError(f"{path} has table format {version}, and this release reads up to {TABLE_VERSION}; upgrade")
