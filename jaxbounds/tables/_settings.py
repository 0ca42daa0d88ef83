"""The hyperparameters of each run: from a mapping, from a CSV or JSON file, or from the runs' names."""

import collections
import csv
import io
import json
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from jaxbounds._base import listed
from jaxbounds._io import as_path, reading
from jaxbounds.tables._files import LABEL_COLUMNS, is_result
from jaxbounds.tables._run_names import Settings, from_names, value_of

_NAMES = "names"
# Runs that differ only in this are repeats of one setting.
_SEED = "seed"
_TRUTHS = dict.fromkeys(("yes", "y", "on"), True) | dict.fromkeys(("no", "n", "off"), False)


def _is_file(given: Any) -> bool:
    return isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith((".csv", ".json")))


def is_settings_source(given: Any) -> bool:
    """Whether this says where to read hyperparameters, rather than which columns hold them."""
    return _is_file(given) or (isinstance(given, str) and given == _NAMES)


def settings_by_run(runs: Collection[str], given: Any, *, with_remarks: bool = False) -> Settings:
    """An entry may be under the run, or under the name of its folder.

    From a file or names the seed is dropped, and from a file the columns that only label the runs: any column
    beside a full grid with one run at each point, and otherwise text that never repeats. Capitals make no other
    setting, and a column of `yes` and `no` holds booleans.
    """
    if isinstance(given, Mapping):
        known = given
    elif _is_file(given):
        known = _with_numbers(_read(as_path(given)), given)
    elif is_settings_source(given):
        known = from_names(runs)
    else:
        raise ValueError(
            f"hyperparameters must be a mapping by run, a .csv or .json file, or '{_NAMES}', not {given!r}"
        )
    by_run = {_composed(run): values for run, values in known.items()}
    if not all(isinstance(values, Mapping) for values in by_run.values()):
        raise ValueError("hyperparameters must list column names, or map each run to a mapping {name: value}")
    found = {run: by_run.get(_composed(run), by_run.get(_composed(PurePath(run).name))) for run in runs}
    if absent := [run for run, values in found.items() if values is None]:
        raise ValueError(f"hyperparameters has no entry for the run {listed(absent)}")
    settings = {run: dict(values or {}) for run, values in found.items()}
    if isinstance(given, Mapping):
        return settings
    settings = _spelled_alike(settings)
    remarks = _remarks(settings) if _is_file(given) and not with_remarks else []
    return {
        run: {key: value for key, value in values.items() if key.lower() != _SEED and key not in remarks}
        for run, values in settings.items()
    }


def _composed(run: Any) -> str:
    """macOS spells an accent in a folder's name as a character of its own."""
    return unicodedata.normalize("NFC", str(run).strip())


def _with_numbers(known: Mapping[str, Any], path: Any) -> Mapping[str, Any]:
    """Reads the numbers that a file holds as text. Among numbers, 1,024 is refused, since it has two readings."""
    if not all(isinstance(values, Mapping) for values in known.values()):
        return known
    known = {run: {k: value_of(v) if isinstance(v, str) else v for k, v in row.items()} for run, row in known.items()}
    cells = [(run, key, value) for run, row in known.items() for key, value in row.items()]
    numeric = {key for _, key, value in cells if isinstance(value, int | float)}
    for run, key, value in cells:
        if key in numeric and isinstance(value, str) and re.fullmatch(r"-?\d+([, ]\d+)+([eE][-+]?\d+)?", value):
            raise ValueError(
                f"in {path}, the run '{run}' has the {key} '{value}'. Write a number with a decimal point and no "
                "separators, as 1024 or 1.5, and a list of numbers as 64x64."
            )
    return known


def _spelled_alike(found: Settings) -> Settings:
    """`SGD` and `sgd` are one setting, and so are `no` and `false` in a column of such words."""
    for key in {key for values in found.values() for key in values}:
        texts = [values[key] for values in found.values() if isinstance(values.get(key), str)]
        # The commonest spelling, and of those that tie, the one in lower case.
        counts = collections.Counter(texts)
        usual: dict[str, Any] = {text.casefold(): text for text in sorted(counts, key=lambda t: (counts[t], t))}
        usual = _TRUTHS if usual.keys() <= _TRUTHS.keys() else usual
        for values in (values for values in found.values() if isinstance(values.get(key), str)):
            values[key] = usual[values[key].casefold()]
    return found


def _remarks(found: Settings) -> list[str]:
    """The columns that only label the runs, such as an id or notes. No two runs would be alike with them."""
    keys = dict.fromkeys(key for values in found.values() for key in values)
    columns = {key: [values.get(key) for values in found.values()] for key in keys}
    levels = {key: len(set(map(repr, cells))) for key, cells in columns.items()}
    varied = sorted((key for key in keys if levels[key] > 1), key=levels.__getitem__)
    settings = {key for key in varied if key.lower() != _SEED}
    grid: list[str] = []
    for key in varied:
        cells = collections.Counter(map(repr, zip(*(columns[each] for each in (*grid, key)), strict=True)))
        is_full = len(cells) == math.prod(levels[each] for each in (*grid, key)) and len(set(cells.values())) == 1
        grid += [key] if is_full and levels[key] < len(found) else []
    # A full grid with one run at each point leaves nothing for another column to vary.
    if settings & set(grid) and math.prod(levels[key] for key in grid) == len(found):
        return [key for key in varied if key not in grid]

    def is_remark(key: str) -> bool:
        filled = [cell for cell in columns[key] if cell is not None]
        texts = [cell for cell in filled if isinstance(cell, str)]
        is_label = len(filled) == len(found) or any(" " in text for text in texts)
        return bool(texts) and is_label and len(set(map(repr, filled))) == len(filled)

    remarks = list(filter(is_remark, varied))
    return remarks if settings - set(remarks) else []


def _read(path: Any) -> Mapping[str, Any]:
    """A mapping by run, or rows with a column `run`."""
    with reading(path):
        text = path.read_bytes().decode("utf-8-sig")
        if "\0" in text:
            raise ValueError("it is not text in UTF-8; save it as UTF-8")
        content = json.loads(text) if path.suffix.lower() == ".json" else _csv_rows(text)
        if isinstance(content, Mapping):
            return content
        if not all(isinstance(row, Mapping) and "run" in row for row in content):
            raise ValueError("it must map each run to its hyperparameters, or list records that each have a 'run'")
        by_run = {str(row["run"]).strip(): {key: row[key] for key in row if key != "run"} for row in content}
        if len(by_run) < len(content):
            runs = [str(row["run"]).strip() for row in content]
            raise ValueError(f"it lists the run '{next(run for run in runs if runs.count(run) > 1)}' twice")
        return by_run


def _csv_rows(text: str) -> list[dict[str, Any]]:
    header = re.search(r"(?im)^(?:.*[,;\t])?[ \"]*run[ \"]*(?:[,;\t].*)?\r?$", text)
    if header is None or not re.search("[,;\t]", header[0]):
        raise ValueError("it has no line of column names with 'run' and at least one hyperparameter")
    delimiter = csv.Sniffer().sniff(header[0], ",;\t").delimiter
    reader = csv.reader(io.StringIO(text[header.start() :], newline=""), delimiter=delimiter, skipinitialspace=True)
    names, *lines = ([cell.strip() for cell in line] for line in reader if any(map(str.strip, line)))
    names = ["run" if name.lower() == "run" else name for name in names]
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise ValueError(f"two of its columns are called {listed(twice)}")
    for number, line in enumerate(lines, 1):
        if any(line[len(names) :]) or len(line) < len(list(filter(None, names))):
            raise ValueError(f"row {number} has {len(line)} cells, but there are {len(names)} columns")
    return [{name: cell for name, cell in zip(names, line, strict=False) if name} for line in lines]


def as_columns(settings: Settings, taken: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each hyperparameter's cell for each run. One that is called as another column is gets a prefix."""

    def cell(value: Any) -> Any:
        return (
            value if value is None or (isinstance(value, numbers.Real) and not isinstance(value, bool)) else str(value)
        )

    keys = dict.fromkeys(key for values in settings.values() for key in values)
    is_taken = {key: key in (*taken, "format_version") or is_result(key) for key in keys}
    return {
        "hyperparameters." * is_taken[key] + str(key): {run: cell(values.get(key)) for run, values in settings.items()}
        for key in keys
    }


def held_settings(columns: Collection[Any]) -> list[str]:
    """The columns in which `evaluate` put hyperparameters. Their place tells them, also in a saved table."""
    names = list(columns)
    is_in_order = names[:3] == list(LABEL_COLUMNS[:3]) and "status" in names
    return [name for name in names[3 : names.index("status")] if not is_result(name)] if is_in_order else []
