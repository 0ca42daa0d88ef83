"""A program that follows the latest release's docs keeps working, unless an upgrade step names the break."""

import ast
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.nets import lenient
from tests.released import record

ROOT = Path(__file__).parents[2]
(RELEASED_DOCS,) = Path(__file__).parent.glob("*/docs")


def promised(part):
    return json.loads((RELEASED_DOCS / f"{part}.json").read_text(encoding="utf-8"))


def upgrade_steps(changelog):
    """For each item under the upgrade steps since the latest release, the words that it has in backticks."""
    unreleased = changelog.partition("\n## Unreleased\n")[2].partition("\n## ")[0]
    steps = unreleased.partition("\n### Upgrade steps\n")[2].partition("\n### ")[0]
    items = re.split(r"(?m)^(?:[-*]|\d+\.) ", steps)
    return [set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", item)))) for item in items]


def unexplained(found, changelog):
    """The breaks that no step names. A break is `(name, part, what happened)`, where the part may be an argument."""
    steps = upgrade_steps(changelog)

    def is_named(name, part):
        words = {*name.split(".")[-2:], part} - {"jb", ""}
        return any(words <= step for step in steps)

    return [" ".join(filter(None, fault)) for fault in found if not is_named(*fault[:2])]


def assert_explained(found):
    assert unexplained(found, (ROOT / "CHANGELOG.md").read_text("utf-8")) == [], "CHANGELOG.md has no upgrade step"


def breaks(old, new):
    """The ways in which a call that suits the parameters `old` fails, or means something else, under `new`."""
    faults = []
    ours = {line.split()[0]: (place, *line.split(maxsplit=2)[1:]) for place, line in enumerate(new)}
    for place, line in enumerate(old):
        name, kind, default = line.split(maxsplit=2)
        if name not in ours:
            faults.append((name, "is gone"))
            continue
        new_place, new_kind, new_default = ours.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind.startswith("POSITIONAL") and new_place != place):
            faults.append((name, "has moved"))
        if default not in ("required", new_default):
            faults.append((name, "has another default"))
    added = (name for name, (_, kind, default) in ours.items() if default == "required" and "VAR_" not in kind)
    return faults + [(name, "is new and required") for name in added]


def gone(old, new):
    """A step that names a class speaks for its members."""
    absent = old.keys() - new.keys()
    return [(name, "", "is gone") for name in sorted(absent) if name.rpartition(".")[0] not in absent]


def test_breaks_are_noticed():
    old = ["a POSITIONAL_OR_KEYWORD required", "b POSITIONAL_OR_KEYWORD 1", "c KEYWORD_ONLY 2"]
    assert breaks(old, [*old, "d KEYWORD_ONLY None"]) == []
    assert breaks(old, old[:2]) == [("c", "is gone")]
    assert breaks(old, [old[1], old[0], old[2]]) == [("a", "has moved"), ("b", "has moved")]
    assert breaks(old, [*old[:2], "c KEYWORD_ONLY 3"]) == [("c", "has another default")]
    assert breaks(old, [*old, "d KEYWORD_ONLY required"]) == [("d", "is new and required")]
    assert gone(dict.fromkeys(["jb.A", "jb.A.x", "jb.b"]), {"jb.b": []}) == [("jb.A", "", "is gone")]


def test_only_an_upgrade_step_that_names_a_break_explains_it():
    changelog = """# Changelog
## Unreleased
### What you gain
- `jb.gained` is faster.
### Upgrade steps
- `extend.first` and `second` are gone. In prose, so is third.
- In `jb.evaluate`, write `delta=`
  for `risk=`.
## An earlier release
### Upgrade steps
- `jb.earlier` is gone.
"""
    named = [("jb.extend.first", "", "is gone"), ("jb.extend.second", "", "is gone"), ("jb.evaluate", "risk", "moved")]
    assert unexplained(named, changelog) == []
    names = ["jb.gained", "jb.earlier", "jb.extend.third", "jb.linalg.first", "jb.extend.fir"]
    others = [*((name, "", "is gone") for name in names), ("jb.evaluate", "first", "is gone")]
    assert len(unexplained(others, changelog)) == len(others)


def test_names_and_arguments():
    old, new = promised("names"), record.names()
    found = gone(old, new)
    for name in sorted(old.keys() & new.keys()):
        if ".Status." not in name:
            found += [(name, *fault) for fault in breaks(old[name], new[name])]
        elif old[name] != new[name]:
            found.append((name, "", "has another value"))
    assert_explained(found)


def test_commands_and_flags():
    old, new = promised("commands"), record.commands()
    found = gone(old, new)
    for command in sorted(old.keys() & new.keys()):
        before, now = old[command], new[command]
        changed = [line for line in before if line not in now]
        changed += [line for line in now if line not in before and line.endswith(" required")]
        found += [(command, line.split()[0], "has changed") for line in changed]
        positional = [line for line in before if line in now and not line.startswith("-")]
        found += [
            (command, line.split()[0], "has moved") for line in positional if before.index(line) != now.index(line)
        ]
    assert_explained(found)


def test_columns_and_terms():
    old, new = promised("columns"), record.columns_and_terms()
    terms = [(name, term, "is gone") for name in old if name in new for term in old[name] if term not in new[name]]
    assert_explained(gone(old, new) + terms)


def statements(source):
    return [ast.dump(statement) for statement in ast.parse(source).body]


@pytest.mark.parametrize("frozen", sorted(RELEASED_DOCS.glob("*.txt")), ids=lambda path: path.stem)
def test_the_released_programs_run(frozen, tmp_path, monkeypatch):
    source = frozen.read_text("utf-8")
    released = statements(source)
    pages = (page for pattern in record.PROGRAMS for page in ROOT.glob(pattern))
    if any(statements(record.program(page))[: len(released)] == released for page in pages):
        return  # The test of that page runs this very code.
    monkeypatch.chdir(tmp_path)
    with lenient():
        exec(compile(source, frozen.name, "exec"), {"__name__": "__main__"})
    plt.close("all")
