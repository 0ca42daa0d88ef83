"""Records what a release promises: what its user docs show, their programs, and a small file in each format.

Run it with the released commit's checkout on the path, and commit the folder that it fills:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/record.py tests/released/COMMIT

Only the latest release's docs are a promise, so the earlier folders lose their `docs` and keep their stored files.
"""

import dataclasses
import enum
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import typer.main

import jaxbounds as jb

ROOT = Path(jb.__file__).parents[1]
# The pages whose blocks run in order, as one script. The others show fragments.
PROGRAMS = ["README.md", "docs/walkthroughs/*.md", "docs/certificates.md", "docs/extending.md"]

X = np.tile(np.float32([[1, 0], [0, 1], [0, -1], [0.6, 0.8]]), (5, 1))
Y = np.ones(20, int)
PARAMS = {"first": np.float32([[1, 0, 2], [2, -1, 2]]), "second": np.float32([[1, 3], [0, 1], [-2, 0]])}
CHECKPOINTS = {"=plain": PARAMS, "doubled, ü": {name: 2 * w for name, w in PARAMS.items()}, "broken": {"first": X}}
COLUMNS = ["measures.lipschitz", "measures.distance"]


def model(params, x):
    return jax.nn.relu(x @ params["first"]) @ params["second"]


def sweep(output):
    net = jb.trace(model, PARAMS, X)
    return jb.evaluate(net, CHECKPOINTS, train=(X, Y), test=(X, Y), columns=COLUMNS, output=output, progress=False)


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return "required"
    return value.__name__ if callable(value) else "object" if " at 0x" in repr(value) else repr(value)


def _parameters(function):
    """Each as `name kind default`. Those that a class keeps to itself are no promise."""
    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {_default(p)}" for p in found if not p.name.startswith("_") and p.name != "self"]


def _of_class(name, kind):
    if issubclass(kind, enum.Enum):
        return {f"{name}.{member}": [str(value.value)] for member, value in kind.__members__.items()}
    own = [base for base in kind.__mro__ if base.__module__.startswith("jaxbounds")]
    members = {member for base in own for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    found = {}
    for member in sorted(member for member in members if not member.startswith("_")):
        method = getattr(kind, member, None)
        found[f"{name}.{member}"] = _parameters(method) if inspect.isfunction(method) else []
    # Users never build these: `trace`, `observe` and `formula` do.
    built_by_users = kind not in (jb.Net, jb.Sample, jb.extend.Weights) and not issubclass(kind, Exception)
    return {name: _parameters(kind) if built_by_users else [], **found}


def exports(module=jb, prefix="jb"):
    for name in module.__all__:
        thing = getattr(module, name)
        yield f"{prefix}.{name}", thing
        if inspect.ismodule(thing):
            yield from exports(thing, f"{prefix}.{name}")


def names():
    """All that the API reference shows."""
    found = {}
    for name, thing in exports():
        if inspect.isclass(thing):
            found |= _of_class(name, thing)
        elif not inspect.ismodule(thing):
            found[name] = _parameters(thing) if inspect.isfunction(inspect.unwrap(thing)) else []
    return found


def commands():
    from jaxbounds.cli._app import app

    def described(parameter):
        return [f"{flag} {'required' if parameter.required else parameter.default}" for flag in parameter.opts]

    found = typer.main.get_command(app).commands.items()
    return {name: [line for parameter in command.params for line in described(parameter)] for name, command in found}


def columns_and_terms():
    """The columns of a table, and the names of the terms behind each. Only shapes are computed for the terms."""
    net = jb.trace(model, PARAMS, X)
    table = jb.evaluate(net, [PARAMS], train=(X, Y), test=(-X, Y), progress=False)

    def terms(name):
        namespace, _, function = name.partition(".")
        if not function:
            return []
        sample = [jb.observe(net, PARAMS, X, Y)] * (namespace != "measures")
        return list(jax.eval_shape(getattr(getattr(jb, namespace), function), net, PARAMS, *sample).terms)

    return {name: terms(name) for name in table if not name.startswith("layers.")}


def shown_columns_and_terms():
    """A term is promised only if a page, a notebook or a docstring names it."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    text = "".join(page.read_text("utf-8") for page in pages)
    text += "".join(thing.__doc__ or "" for _, thing in exports())
    shown = set(re.findall(r"""(?<=[`"'])\w+(?=[`"'\\])""", text))
    return {column: [term for term in terms if term in shown] for column, terms in columns_and_terms().items()}


def program(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def record_docs(folder):
    folder.mkdir()
    parts = {"names": names(), "commands": commands(), "columns": shown_columns_and_terms()}
    for part, entries in parts.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in entries.items())
        (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    # As text, which no formatter rewrites.
    for page in (page for pattern in PROGRAMS for page in ROOT.glob(pattern)):
        (folder / f"{page.stem}.txt").write_text(program(page), encoding="utf-8")


def record_models(folder):
    net = jb.trace(model, PARAMS, X)
    jb.factorize(net, PARAMS, rank=1).save(folder / "factors.safetensors")
    options = {"layers": "second", "initial": PARAMS, "trust_constants": True, "progress": False}
    head = jb.training.certify(model, X, Y, method="pac_bayes", **options)
    np.savez(folder / "posterior.npz", **head.posterior)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    record_docs(folder / "docs")
    sweep(folder / "table.csv")
    sweep(folder / "table.json")
    (folder / "table.json.resume").unlink()
    (folder / "network.jbz").write_bytes(jb.compression.encode(jb.trace(model, PARAMS, X), PARAMS, step=0.5))
    record_models(folder)
    for earlier in set(folder.parent.glob("*/docs")) - {folder / "docs"}:
        shutil.rmtree(earlier)
