"""The model that a command line names, and the tree that it is traced with.

Without `:object`, the file must have one model, or one called `model`. A function `(params, x)` is traced with the
first checkpoint that it accepts. An NNX module is switched to inference. An argument called `train`, `training` or
`is_training` is set to false, and `deterministic` or `use_running_average` to true.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Params, listed, named_leaves
from jaxbounds.checkpoints import model_leaves, nested, read_leaves, shaped_like, subtree_leaves
from jaxbounds.cli._code import import_source, users_code
from jaxbounds.network import Net
from jaxbounds.tracing import adapt, is_module, parameters_of, trace

_USUAL_NAMES = ("model", "make_model", "create_model", "build_model", "get_model", "apply", "forward", "predict")


def _is_built(model: Any) -> bool:
    return is_module(model) and not isinstance(model, type)


def _pick(module: ModuleType, source: str, name: str) -> Any:
    own = {
        key: value
        for key, value in vars(module).items()
        if not key.startswith("_") and callable(value)
        if getattr(value, "__module__", None) == module.__name__ or _is_built(value)
    }
    if name:
        try:
            return functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            raise ValueError(f"{source} has no '{name}'; it defines {listed(own, 10) or 'no model'}") from None
    usual = [key for key in _USUAL_NAMES if key in own][:1]
    instances = [key for key, value in own.items() if _is_built(value)]
    names = usual or instances or [key for key, value in own.items() if is_module(value)] or list(own)
    if len(names) != 1:
        raise ValueError(f"say which object is the model, as {source}:NAME; it defines {listed(names, 10) or 'none'}")
    return own[names[0]]


def _building_parameters(model: Any) -> dict[str, inspect.Parameter]:
    found = parameters_of(model.__init__ if isinstance(model, type) else model)  # type: ignore[misc]
    return dict(list(found.items())[isinstance(model, type) :])


def _is_factory(model: Any) -> bool:
    if isinstance(model, type):
        return True
    parameters = parameters_of(model).values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD and p.name != "rngs"]
    return callable(model) and not is_module(model) and sum(p.kind is not p.KEYWORD_ONLY for p in required) < 2


def named_object(name: str) -> Any:
    """From `module[:object]` or `file.py[:object]`."""
    source, colon, attribute = name.rpartition(":")
    if not colon or name.endswith(".py"):
        source, attribute = name, ""
    return _pick(import_source(source), source, attribute)


def accepted_options(model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's hyperparameters that the model's class or factory names."""
    parameters = {} if _is_built(model) else _building_parameters(model)
    required = {name for name, p in parameters.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD}
    by_spelling = {_plain(name): name for name in parameters if name != "name"}
    headings = [(key if key in by_spelling.values() else by_spelling.get(_plain(key)), key) for key in settings]
    given = {name: key for name, key in headings if name is not None}
    if twice := [key for name, key in headings if name is not None and given[name] != key]:
        raise ValueError(f"the hyperparameters have {listed(twice)} twice, in different spellings; keep one")
    if not (_is_factory(model) or required <= {*given, "rngs"}):
        return {}
    return {name: _as_argument(parameters[name], settings[key]) for name, key in given.items()}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _as_argument(parameter: inspect.Parameter, value: Any) -> Any:
    """Any text is true to Python, so a word that stands for false or for None would build another model."""
    default = parameter.default
    is_flag, is_text = (
        isinstance(default, kind) or parameter.annotation in (kind, kind.__name__) for kind in (bool, str)
    )
    if (is_flag and value not in (True, False)) or (is_text and isinstance(value, bool)):
        raise ValueError(
            f"the model's argument '{parameter.name}' is {'true or false' if is_flag else 'text'}, but a run's "
            f"hyperparameters give it {'nothing' if value is None else repr(value)}"
        )
    return None if default is None and str(value).lower() in ("none", "null") else value


def load_model(name: str, model_kwargs: Mapping[str, Any], model: Any = None) -> Any:
    """A module of Flax or Equinox, or a function `(params, x)`. `model` is the named object, if it is at hand."""
    model = named_object(name) if model is None else model
    if not callable(model):
        raise ValueError(f"{name} is a {type(model).__name__}, not a module, a class, a factory or a function")
    if not (model_kwargs or _is_factory(model)):
        return model
    if _is_built(model):
        raise ValueError(f"{name} is already built, so it cannot take --model-kwargs; name its class")
    # Linen hashes a module's fields.
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in model_kwargs.items()}
    if "rngs" in _building_parameters(model):
        from flax import nnx

        options["rngs"] = nnx.Rngs(0)
    with users_code(f"building {name}", "\nGive any arguments that it needs as --model-kwargs."):
        return model(**options)


def _with_lists(tree: Any) -> Any:
    """Files turn a list into a mapping from "0", "1", …"""
    if not isinstance(tree, dict):
        return tree
    indices = [str(index) for index in range(len(tree))]
    if set(tree) == set(indices):
        return [_with_lists(tree[index]) for index in indices]
    return {key: _with_lists(child) for key, child in tree.items()}


def _function_trees(leaves: Mapping[str, np.ndarray]) -> list[Params]:
    """What a function's first argument may be, going by a checkpoint."""
    tree = nested(model_leaves(leaves))
    is_wrapped = isinstance(tree, dict) and set(tree) == {"params"}
    trees = [tree["params"], tree] if is_wrapped else [tree, {"params": tree}]
    # jax.pmap leaves an axis of copies in front.
    if all(np.ndim(leaf) and len(leaf) for leaf in jax.tree.leaves(tree)):
        trees += jax.tree.map(lambda leaf: leaf[0, ...], trees)
    return [*map(_with_lists, trees), *trees]


def trace_model(
    model: Any,
    paths: Sequence[Path],
    x: Any,
    call_kwargs: Mapping[str, Any],
    subtree: str | None = None,
    **options: Any,
) -> tuple[Net, Params]:
    """The net, and the tree of the first checkpoint that fits the model. The `options` are those of `trace`."""
    adapter = adapt(model, call_kwargs).in_mode(training=False)
    advice = "\nDoes the data fit the model? Give any arguments that it needs as --call-kwargs."
    with users_code(f"running the model on inputs of shape {jax.tree.map(np.shape, x)}", advice):
        module_trees = adapter.trees(x)
    unreadable, unfit, tried = [], [], set()
    # Only a trial tells whether a function also needs the statistics that lie beside a subtree.
    needs: list[Any] = [named_leaves(module_trees[0])] if module_trees else [(), ("params/w", "batch_stats/w")]
    for path, wanted in itertools.product(paths, needs[: 2 if subtree else 1]):
        try:
            leaves = subtree_leaves(read_leaves(path), subtree, wanted=wanted)
        except ValueError as error:
            unreadable.append(str(error))
            continue
        structure = frozenset((name, leaf.shape) for name, leaf in leaves.items())
        for tree in () if structure in tried else module_trees or _function_trees(leaves):
            try:
                params = shaped_like(leaves, tree)
                return trace(adapter.model, params, x, call_kwargs=adapter.options, **options), params
            except ValueError as error:
                unfit.append(f"{path}: {error}")
        tried.add(structure)
    raise ValueError(f"no checkpoint can be used with this model. {[*unfit, *unreadable][0]}")
