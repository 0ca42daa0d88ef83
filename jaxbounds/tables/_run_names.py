"""Hyperparameters in the names of runs, and values that are written as text."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# In a file's name, 0p1 is 0.1.
_IN_NAME = rf"(?:-?\d+p\d+(?:[eE][-+]?\d+)?|{_NUMBER})(?=$|[_,;/ -])"
_WORDS = r"[^\W\d_]+(?:_[^\W\d_]+)*"
_PAIR = re.compile(
    rf"(?<![^\W_])(?:(?P<key>[^\W\d_]\w*?)=(?P<value>{_IN_NAME}|{_WORDS}(?=$|[,;/ ])|[^_,;/ ]+)"
    rf"|(?P<word>{_WORDS}?)[_-]?(?P<number>{_IN_NAME}))"
)

Settings = dict[str, dict[str, Any]]


def value_of(text: str) -> Any:
    """1e-3 and 0.001 are one setting, and so are 64 and 64.0."""
    text = re.sub(r"^(-?0),(?=\d+$)", r"\1.", unicodedata.normalize("NFKC", text).strip())
    if re.fullmatch(_NUMBER, text):
        return int(float(text)) if float(text).is_integer() else float(text)
    return {"true": True, "false": False, "": None}.get(text.lower(), text)


def from_names(runs: Collection[str]) -> Settings:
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
        matches = list(_PAIR.finditer(name))
        pairs = [(m["key"] or m["word"], _value_in_name(m["value"] or m["number"])) for m in matches]
        if not pairs or len(dict(pairs)) < len(pairs) or any(map(_has_two_readings, matches, [*matches[1:], None])):
            raise ValueError(
                f"cannot read hyperparameters from the run '{run}'. Name each once, as in lr0.1_width64 or "
                "optimizer=adam_lr=0.1; where words have underscores, with commas, as in act=leaky_relu,width=64. Or "
                "list them in a file."
            )
        rest = re.sub(r"[_,;/ -]+", " ", _PAIR.sub(" ", name)).strip()
        found[run] = dict(pairs) | ({"name": rest} if rest else {})
    _require_one_reading(names.values())
    if len({values.get("name") for values in found.values()}) == 1:
        return {run: {key: value for key, value in values.items() if key != "name"} for run, values in found.items()}
    return found


def _value_in_name(text: str) -> Any:
    return value_of(text.replace("p", ".") if re.fullmatch(_IN_NAME, text) else text)


def _has_two_readings(pair: re.Match[str], following: re.Match[str] | None) -> bool:
    """In act=leaky_relu_width=64 the middle word may belong to either side, and lr0_1 may mean 0.1."""
    value, after = pair["value"] or pair["number"], pair.string[pair.end() :]
    if re.fullmatch(_IN_NAME, value):
        return value.isdigit() and bool(re.match(r"[_,-]\d+(?![^\W_])", after))
    if following is None or following.start() > pair.end() + 1:
        return "=" in value or after.startswith("_")
    return "=" in value or (after.startswith("_") and "_" in (following["key"] or following["word"]))


def _require_one_reading(names: Collection[str]) -> None:
    """Only together do runs show that adam_bs and sgd_bs are no names of settings, or that lr01 is not lr001."""
    pairs = {(m["key"] or m["word"], m["value"] or m["number"]) for name in names for m in _PAIR.finditer(name)}
    everywhere = set.intersection(*({m["key"] or m["word"] for m in _PAIR.finditer(name)} for name in names))
    endings = collections.Counter(key.rpartition("_")[2] for key in {key for key, _ in pairs} - everywhere)
    zeros = collections.Counter((key, int(text)) for key, text in pairs if text.isdecimal() and key.lower() != "seed")
    if unclear := [key for key, count in endings.items() if count > 1] + [k for (k, _), n in zeros.items() if n > 1]:
        raise ValueError(
            f"cannot read hyperparameters from the runs' names, which spell '{unclear[0]}' in ways that have two "
            "readings. Write each as name=value with commas between, or list them in a file."
        )
