"""The user's own Python code, as a command line names it."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def users_code(doing: str, advice: str = "") -> Iterator[None]:
    """An exception in the user's own code is their mistake, to be told in a line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = f"{Path(__file__).parents[1]}{os.sep}", "<"
        own = [frame for frame in frames if not frame.filename.startswith(ours) and "-packages" not in frame.filename]
        where = f" ({own[0].filename}, line {own[0].lineno})" if own and "importlib" not in own[0].filename else ""
        raise ValueError(f"{doing} failed{where}: {type(error).__name__}: {error}{advice}") from error


def import_source(source: str) -> ModuleType:
    is_file, path = source.endswith(".py") or Path(source).is_file(), Path(source).expanduser()
    if is_file and (path.suffix != ".py" or not path.is_file()):
        raise ValueError(
            f"there is no Python file {source}. MODEL comes first; name it, or a column, as file.py:object"
        )
    # As when Python runs a script, it may import the files around it.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())] if is_file else [str(Path.cwd())]
    with users_code(f"importing {source}"):
        if not is_file:
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def load_function(name: str) -> Callable[..., Any]:
    """From `file.py:function` or `module:function`."""
    source, _, attribute = name.rpartition(":")
    function = getattr(import_source(source), attribute, None)
    if not callable(function):
        raise ValueError(f"{source} has no function '{attribute}'")
    return function
