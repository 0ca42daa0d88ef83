"""The rows and columns of a table that can be ranked, however it was saved and read back."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbounds._base import checked_choice, listed
from jaxbounds.tables import (
    DELTA_COLUMN,
    FIXED_COLUMNS,
    LAYERS,
    LOSS_COLUMNS,
    SIZE_COLUMN,
    held_settings,
    is_ok,
    is_result,
    is_settings_source,
    merged_rows,
    numbers,
    records,
    settings_by_run,
)

if TYPE_CHECKING:
    import pandas as pd


def floats(column: "pd.Series") -> np.ndarray:
    return column.to_numpy(np.float64, na_value=np.nan)


def _stripped(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def tidy(table: "pd.DataFrame") -> "pd.DataFrame":
    """pandas keeps the spaces round a file's cells, and then reads a column of numbers with a gap as text."""
    rows = table.reset_index(drop=True).rename(columns=_stripped)
    if rows.columns.has_duplicates:
        raise ValueError(
            f"the table has two columns called {listed(list(map(str, rows.columns[rows.columns.duplicated()])))}"
        )
    for name in [name for name in rows if rows[name].dtype.kind == "O"]:
        cells = [_stripped(cell) for cell in rows[name].astype(object).where(rows[name].notna(), None)]
        rows[name] = np.array(numbers(name, cells), np.float64) if is_result(name) else rows[name].map(_stripped)
    return _each_checkpoint_once(rows) if "checkpoint" in rows and rows["checkpoint"].notna().all() else rows


def _each_checkpoint_once(rows: "pd.DataFrame") -> "pd.DataFrame":
    """Concatenated tables may hold one checkpoint twice, which would count as two runs."""
    results = [name for name in rows if name in ("checkpoint", DELTA_COLUMN) or is_result(name)]
    merged = merged_rows(records(rows[results]))
    if len(merged) == len(rows):
        return rows
    cells = {name: np.array([row[name] for row in merged.values()], np.float64) for name in results if is_result(name)}
    return rows.iloc[list(merged)].reset_index(drop=True).assign(**cells)


def from_test_data(table: "pd.DataFrame") -> list[str]:
    """The columns that are made from the test set, and so order the gap without predicting it."""
    return list(dict.fromkeys([*table.attrs.get("from_test_data", ()), "test_error", "test_loss", "bounds.holdout"]))


def gap_kind(rows: "pd.DataFrame", asked: str | None) -> str:
    """Which gap is ranked. By default the error, unless the table has losses alone, as for regression."""
    held = [kind for kind in ("error", "loss") if f"test_{kind}" in rows and rows[f"test_{kind}"].notna().any()]
    kind = [*held, "error"][0] if asked is None else asked
    checked_choice("gap", kind, ("error", "loss"))
    return kind


def gaps(rows: "pd.DataFrame", kind: str) -> np.ndarray:
    difference = floats(rows[f"test_{kind}"]) - floats(rows[f"train_{kind}"])
    # Rounded, so that 0.3 − 0.1 ties with 0.4 − 0.2.
    return np.round(difference, 12) if kind == "error" else difference


def usable_rows(rows: "pd.DataFrame", kind: str) -> "pd.DataFrame":
    """Those with a gap and no flag, sorted by run. A row of no run is a run of its own."""
    if f"train_{kind}" not in rows or f"test_{kind}" not in rows:
        raise ValueError(
            f"table needs the columns train_{kind} and test_{kind}; pass the result of evaluate(..., test=)"
        )
    own = rows.index.to_series().map("row {}".format)
    runs = rows["run"].astype(object) if "run" in rows else own
    rows = rows.assign(run=runs.where(runs.notna() & (runs != ""), own).astype(str))
    usable = np.isfinite(gaps(rows, kind))
    status = rows["status"] if "status" in rows else ["ok"] * len(rows)
    sound = np.array(list(map(is_ok, status)), bool)
    # A flagged row with no errors, such as a damaged checkpoint's, has nothing to lose.
    faults = [
        f"lack train_{kind} or test_{kind} (was evaluate given test data?)" if ok else f"have the status {cell!r}"
        for cell, ok, has_gap in zip(status, sound, usable, strict=True)
        if ok != has_gap
    ]
    left_out = listed([f"{count} {fault}" for fault, count in collections.Counter(faults).items()], 3)
    usable &= sound
    if usable.sum() < 2:
        raise ValueError(
            f"a ranking needs two rows with status 'ok' and a test {kind}, and the table has {usable.sum()}"
            + (f"; of the others, {left_out}" if faults else "")
        )
    if faults:
        warnings.warn(f"{len(faults)} of {len(rows)} rows are left out of the ranking: {left_out}", stacklevel=3)
    return rows[usable].sort_values("run", kind="stable")


def settings_of(rows: "pd.DataFrame", hyperparameters: Any) -> dict[str, "pd.Series"]:
    import pandas as pd

    if isinstance(hyperparameters, Mapping) or (is_settings_source(hyperparameters) and hyperparameters not in rows):
        by_run = settings_by_run(dict.fromkeys(rows["run"]), hyperparameters)
        frame = pd.DataFrame([by_run[run] for run in rows["run"]], dtype=object)
    else:
        frame = rows[_existing(rows, hyperparameters)]
    # Lists, such as hidden sizes, cannot be hashed. A missing value is a setting like any other.
    return {name: frame[name].map(_setting) for name in frame}


def sizes_of(rows: "pd.DataFrame", settings: Mapping[str, "pd.Series"], name: str | None) -> np.ndarray:
    """Each row's n, or NaN."""
    if name is None and SIZE_COLUMN not in rows:
        return np.full(len(rows), np.nan)
    name = name or SIZE_COLUMN
    cells = settings[name] if name in settings else rows[_existing(rows, name)[0]]
    return np.array(numbers(name, cells.astype(object).where(cells.notna(), None).tolist()), np.float64)


def _setting(cell: Any) -> Any:
    return repr(cell) if isinstance(cell, list | dict) else cell.casefold() if isinstance(cell, str) else cell


def _existing(rows: "pd.DataFrame", names: Any) -> list[str]:
    names = list(dict.fromkeys([names] if isinstance(names, str) else () if names is None else names))
    if absent := [str(name) for name in names if name not in rows]:
        raise ValueError(f"the table has no column {listed(absent)}; add it, as in table['width'] = ...")
    return names


def measure_names(rows: "pd.DataFrame", columns: Sequence[str] | None, hyperparameters: Sequence[str]) -> list[str]:
    numeric = rows.select_dtypes("number").columns
    if columns is None:
        losses = LOSS_COLUMNS if "test_loss" in rows else ()
        others = *FIXED_COLUMNS, *losses, DELTA_COLUMN, "format_version", *hyperparameters, *from_test_data(rows)
        others += (SIZE_COLUMN, *held_settings(rows))
        names = [name for name in numeric if name not in others and not str(name).startswith(LAYERS)]
    else:
        names = _existing(rows, columns)
    if text := [name for name in names if name not in numeric]:
        raise ValueError(f"the column {listed(text)} does not hold numbers")
    if not names:
        raise ValueError("the table has no columns to rank")
    return names
