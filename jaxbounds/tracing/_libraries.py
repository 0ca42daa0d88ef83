"""The models of Flax, Equinox, Haiku and Keras, and plain functions, each as a `Model`."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Params, align_paths, listed, named_leaves, replace_leaves
from jaxbounds.tracing._models import Model


def _is_instance(model: Any, library: str, *classes: str) -> bool:
    # A model of a library that was never imported cannot exist, so none is imported here.
    return library in sys.modules and isinstance(model, tuple(getattr(sys.modules[library], name) for name in classes))


def adapt(model: Any, params: Params, options: Mapping[str, Any]) -> Model:
    leaves = named_leaves(params)
    if _is_instance(model, "keras", "Layer"):
        return _keras(model, leaves, options)
    if not leaves:
        raise ValueError("params holds no arrays, so the network has no layers; pass the model's parameter tree")
    if _is_instance(model, "flax.nnx", "GraphDef"):
        model = _merged(model, params)
    if _is_instance(model, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        definition, state = nnx.split(model)
        found = _module(state, leaves, lambda state, *x, **named: nnx.merge(definition, state)(*x, **named, **options))
        return dataclasses.replace(found, module=weakref.ref(model))
    if _is_instance(model, "equinox", "Module"):
        return _module(model, leaves, lambda module, *x, **named: _each(module, options)(x, named))
    labels: dict[str, str] = {}
    if _is_instance(model, "flax.linen", "Module"):
        model = functools.partial(_apply_linen, model)
    elif _is_instance(model, "haiku", "Transformed", "TransformedWithState"):
        # Haiku's own names, without the place in the pair (params, state).
        labels = {path: path.partition("/")[2] for path in leaves} if isinstance(params, tuple | list) else {}
        model = _haiku(model, params)
    elif not callable(model):
        raise ValueError(
            "model must be a linen, NNX, Equinox, Haiku or Keras model or a function (params, x) -> logits, "
            f"not a {type(model).__name__}"
        )
    return Model(
        lambda given, _, /, *x, **named: model(replace_leaves(params, given), *x, **named, **options),
        leaves,
        labels=labels,
    )


def _each(module: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    return jax.vmap(lambda x, named: module(*x, **named, **options))


def _apply_linen(model: Any, tree: Params, /, *args: Any, **kwargs: Any) -> Any:
    """The tree is all the variables, or the `params` collection alone; the module knows which it can use."""
    errors = sys.modules["flax.errors"]
    missing = (errors.ScopeCollectionNotFound, errors.ScopeParamNotFoundError, errors.ScopeVariableNotFoundError)
    if not isinstance(tree, Mapping) or "params" in tree:
        return model.apply(tree if isinstance(tree, Mapping) else {"params": tree}, *args, **kwargs)
    try:
        return model.apply({"params": tree}, *args, **kwargs)
    except missing as first:
        try:
            return model.apply(tree, *args, **kwargs)
        except missing:
            raise first from None


def _merged(definition: Any, params: Params) -> Any:
    try:
        return sys.modules["flax.nnx"].merge(definition, params)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"a GraphDef needs the module's whole state as params ({error}). To let only a part of it vary, "
            "pass the module: nnx.merge(graphdef, params, rest)."
        ) from error


def _module(tree: Any, leaves: Mapping[str, Any], apply: Callable[..., Any]) -> Model:
    """A module that holds its own arrays, of which `leaves` replace some."""
    held = named_leaves(tree)
    paths = align_paths(leaves, held)
    unknown = [name for name in leaves if paths[name] not in held]
    if unknown:
        raise ValueError(f"params has leaves that the model lacks: {listed(unknown)}. The model has {listed(held)}.")
    # A module's Python floats are options, such as a dropout rate, and must stay readable while it runs.
    leaves = {paths[name]: leaf for name, leaf in leaves.items() if not isinstance(held[paths[name]], float)}
    state = {name: leaf for name, leaf in held.items() if name not in leaves and not isinstance(leaf, float)}
    return Model(
        lambda given, rest, /, *x, **kw: apply(replace_leaves(tree, {**rest, **given}), *x, **kw), leaves, state
    )


def _haiku(model: Any, params: Params) -> Callable[..., Any]:
    no_key = (None,) * ("rng" in inspect.signature(model.apply).parameters)
    if not _is_instance(model, "haiku", "TransformedWithState"):
        return lambda tree, /, *x, **named: model.apply(tree, *no_key, *x, **named)
    if not isinstance(params, tuple | list) or len(params) != 2:
        raise ValueError("a Haiku function with state needs params=(params, state), as its init returns them")
    return lambda tree, /, *x, **named: model.apply(*tree, *no_key, *x, **named)[0]


def _keras(model: Any, leaves: Mapping[str, Any], options: Mapping[str, Any]) -> Model:
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise ValueError(f"Keras runs on {backend}; set KERAS_BACKEND=jax before it is imported")
    groups = model.trainable_variables, model.non_trainable_variables
    variables = _keras_variables(model, leaves)
    given = {id(variable): path for path, variable in variables.items()}
    state = {str(id(v)): v.value for group in groups for v in group if id(v) not in given}

    def apply(leaves: Mapping[str, Any], rest: Mapping[str, Any], /, *x: Any, **named: Any) -> Any:
        arrays = [[leaves[given[id(v)]] if id(v) in given else rest[str(id(v))] for v in group] for group in groups]
        mapping = [pair for group, own in zip(groups, arrays, strict=True) for pair in zip(group, own, strict=True)]
        with _refreshed(model, mapping):
            return model.stateless_call(*arrays, *x, **named, **options)[0]

    labels = {path: variable.path.removeprefix(f"{model.name}/") for path, variable in variables.items()}
    return Model(apply, leaves, state, labels)


@contextlib.contextmanager
def _refreshed(model: Any, mapping: list[tuple[Any, Any]]) -> Iterator[None]:
    """Keras's `Normalization` computes from copies of its variables, which would be the same for all checkpoints."""
    keras = sys.modules["keras"]
    saved = [
        (layer, dict(vars(layer))) for layer in model._flatten_layers() if isinstance(layer, keras.layers.Normalization)
    ]
    try:
        with keras.StatelessScope(mapping):
            for layer, _ in saved:
                layer.finalize_state()
        yield
    finally:
        for layer, attributes in saved:
            vars(layer).update(attributes)


def _keras_variables(model: Any, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The variable that each leaf stands for: by Keras's path, or else by its place in one of Keras's lists."""
    everything = [*model.trainable_variables, *model.non_trainable_variables]
    by_path = {path: [v for v in everything if f"/{path}".endswith(f"/{v.path}")] for path in leaves}
    if any(by_path.values()):
        return {path: max(found, key=lambda v: len(v.path)) for path, found in by_path.items() if found}
    shapes = [np.shape(leaf) for leaf in leaves.values()]
    lists = (model.trainable_variables, everything, model.weights, model.variables)
    fitting = {tuple(map(id, found)): found for found in lists if shapes == [tuple(v.shape) for v in found]}
    if len(fitting) != 1 or not all(part.isdigit() for path in leaves for part in path.split("/")):
        raise ValueError(
            "cannot tell which of the Keras model's variables the leaves of params stand for. "
            "Pass {v.path: v.value for v in model.weights}, of a model that has been built."
        )
    return dict(zip(leaves, *fitting.values(), strict=True))
