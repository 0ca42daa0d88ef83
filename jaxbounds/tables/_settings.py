"""The hyperparameters of each run: from a mapping, from a CSV or JSON file, or from the runs' names."""

import csv
import io
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from jaxbounds._base import listed
from jaxbounds._io import as_path, reading

_NAMES = "names"
# Runs that differ only in this are repeats of one setting.
_SEED = "seed"
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_IN_NAME = re.compile(
    rf"(?P<key>[^\W\d_]\w*?)=(?P<value>{_NUMBER}(?=$|[_,;/ -])|[^_,;/ ]+)"
    rf"|(?P<word>[^\W\d_]+(?:_[^\W\d_]+)*?)[_-]?(?P<number>{_NUMBER})(?=$|[_,;/ -])"
)

Settings = dict[str, dict[str, Any]]


def _is_file(given: Any) -> bool:
    return isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith((".csv", ".json")))


def is_settings_source(given: Any) -> bool:
    """Whether this says where to read hyperparameters, rather than which columns hold them."""
    return _is_file(given) or (isinstance(given, str) and given == _NAMES)


def settings_by_run(runs: Collection[str], given: Any) -> Settings:
    """An entry may be under the run, or under the name of its folder. From a file or names, the seed is dropped."""
    if isinstance(given, Mapping):
        known = given
    elif _is_file(given):
        known = _with_numbers(_read(as_path(given)), given)
    elif is_settings_source(given):
        known = _from_names(runs)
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
    with_seed = isinstance(given, Mapping)
    return {
        run: {key: value for key, value in (values or {}).items() if with_seed or key.lower() != _SEED}
        for run, values in found.items()
    }


def _composed(run: Any) -> str:
    """macOS spells an accent in a folder's name as a character of its own."""
    return unicodedata.normalize("NFC", str(run).strip())


def _with_numbers(known: Mapping[str, Any], path: Any) -> Mapping[str, Any]:
    """Reads the numbers that a file holds as text. Among numbers, 1,024 is refused, since it has two readings."""
    if not all(isinstance(values, Mapping) for values in known.values()):
        return known
    known = {run: {k: _value(v) if isinstance(v, str) else v for k, v in row.items()} for run, row in known.items()}
    cells = [(run, key, value) for run, row in known.items() for key, value in row.items()]
    numeric = {key for _, key, value in cells if isinstance(value, int | float)}
    for run, key, value in cells:
        if key in numeric and isinstance(value, str) and re.fullmatch(r"-?\d+([, ]\d+)+([eE][-+]?\d+)?", value):
            raise ValueError(
                f"in {path}, the run '{run}' has the {key} '{value}'. Write a number with a decimal point and no "
                "separators, as 1024 or 1.5, and a list of numbers as 64x64."
            )
    return known


def _value(text: str) -> Any:
    """1e-3 and 0.001 are one setting, and so are 64 and 64.0."""
    text = re.sub(r"^(-?0),(?=\d+$)", r"\1.", unicodedata.normalize("NFKC", text).strip())
    if re.fullmatch(_NUMBER, text):
        return int(float(text)) if float(text).is_integer() else float(text)
    return {"true": True, "false": False, "": None}.get(text.lower(), text)


def _from_names(runs: Collection[str]) -> Settings:
    """From the last part of each path, and from the folders above it that differ between runs."""
    paths = {run: PurePath(run).parts for run in runs}
    folders = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    names = {run: "/".join(parts[shared:]) for run, parts in paths.items()}
    # In mlp_lr0.1 beside cnn_lr0.1, the first word is no part of the hyperparameter's name.
    firsts = [re.match(r"([^\W\d_]+)_([^\W\d_]+)", name) for name in names.values()]
    if all(firsts) and len({first[2] for first in firsts if first}) == 1 < len({first[1] for first in firsts if first}):
        names = {run: name.replace("_", "/", 1) for run, name in names.items()}
    found: Settings = {}
    for run, name in names.items():
        pairs = [(m["key"] or m["word"], _value(m["value"] or m["number"])) for m in _IN_NAME.finditer(name)]
        if not pairs or len(dict(pairs)) < len(pairs):
            raise ValueError(
                f"cannot read hyperparameters from the run '{run}'. Name each once, as in lr0.1_width64 or "
                "optimizer=adam_lr=0.1, or list them in a file."
            )
        rest = re.sub(r"[_,;/ -]+", " ", _IN_NAME.sub(" ", name)).strip()
        found[run] = dict(pairs) | ({"name": rest} if rest else {})
    if len({values.get("name") for values in found.values()}) == 1:
        return {run: {key: value for key, value in values.items() if key != "name"} for run, values in found.items()}
    return found


def _read(path: Any) -> Mapping[str, Any]:
    """A mapping by run, or rows with a column `run`."""
    with reading(path):
        text = path.read_bytes().decode("utf-8-sig")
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
