import ast
import dataclasses
import functools
import inspect
import itertools
import pathlib
import re
import subprocess
import sys

import jaxbounds as jb
from tests.released.record import exports


def test_importing_loads_no_heavy_library():
    heavy = {"pandas", "matplotlib", "optax", "orbax", "flax", "tensorstore", "rich", "pooch", "scipy.stats"}
    code = f"import sys, jaxbounds; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


@functools.cache
def statements(path):
    return ast.parse(pathlib.Path(path).read_text("utf-8")).body


def is_documented_value(name):
    """Whether a string follows its assignment, which is where the API reference looks for an alias or a constant."""
    files = pathlib.Path(jb.__file__).parent.rglob("*.py")
    return any(
        isinstance(first, ast.Assign)
        and ast.unparse(first.targets[0]) == name
        and isinstance(second, ast.Expr)
        and isinstance(second.value, ast.Constant)
        for path in files
        for first, second in itertools.pairwise(statements(path))
    )


def own_docstring(thing):
    """What was written for this very thing. Python and `dataclasses` supply a `__doc__` where nothing was."""
    if inspect.isclass(thing):
        nodes = statements(inspect.getfile(thing))
        classes = (node for node in nodes if isinstance(node, ast.ClassDef) and node.name == thing.__name__)
        return ast.get_docstring(next(classes))
    if inspect.isfunction(thing) or inspect.ismodule(thing):
        return thing.__doc__
    return getattr(thing, "__dict__", {}).get("__doc__")


def absent_arguments(function):
    """Those that the section `Args` describes, and the function does not take."""
    section = re.search(r"(?m)^Args:\n(( +).*\n?(?:\2.*\n?)*)", inspect.cleandoc(function.__doc__ or ""))
    if not section:
        return []
    entries = re.findall(rf"(?m)^{section[2]}(\S[^:\n]*)", section[1])
    described = [name.strip(" *") for entry in entries for name in entry.split(",")]
    return [name for name in described if name not in inspect.signature(function).parameters]


@dataclasses.dataclass
class Bare:
    field: int


def test_the_checks_of_docstrings_notice_faults():
    def stale(kept, *rest):
        """A summary.

        Args:
          kept: It goes on
            to: a second line.
          *rest, removed: Two at once.

        Returns:
          result: No argument.
        """

    assert absent_arguments(stale) == ["removed"]
    assert Bare.__doc__ and not own_docstring(Bare)
    assert not own_docstring(functools.partial(stale, 1))
    assert not is_documented_value("__version__")


def test_every_export_has_a_docstring_of_its_own():
    bare = [name for name, thing in exports() if not own_docstring(thing)]
    assert [name for name in bare if not is_documented_value(name.rpartition(".")[2])] == []


def test_every_documented_argument_exists():
    functions = {name: thing for name, thing in exports() if callable(thing)}
    for name, kind in [(name, thing) for name, thing in functions.items() if inspect.isclass(thing)]:
        functions |= {f"{name}.{member}": method for member, method in vars(kind).items() if inspect.isfunction(method)}
    assert len(functions) > 200
    assert {name: absent for name, function in functions.items() if (absent := absent_arguments(function))} == {}
