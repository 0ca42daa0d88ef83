"""The adapters of Equinox, Haiku and Keras, and the choice of a model's adapter."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Params, listed, named_leaves
from jaxbounds.tracing._adapter import Adapter, parameters_of
from jaxbounds.tracing._flax import Linen, Nnx, NnxDefinition
from jaxbounds.tracing._models import Model


def adapt(model: Any, options: Mapping[str, Any] | None = None) -> Adapter:
    kinds = _Keras, NnxDefinition, Nnx, _Equinox, Linen, _HaikuWithState, _Haiku
    return next((kind for kind in kinds if kind.serves(type(model))), Adapter)(model, options or {})


def is_module(model: Any) -> bool:
    """Whether it is a module of Flax or Equinox, or a class of them."""
    return any(kind.serves(model if isinstance(model, type) else type(model)) for kind in (Linen, Nnx, _Equinox))


class _Equinox(Adapter):
    classes = (("equinox", "Module"),)

    @classmethod
    def is_state(cls, node: Any) -> bool:
        equinox = sys.modules.get("equinox")
        return equinox is not None and isinstance(node, equinox.nn.State | equinox.nn.StateIndex)

    def trees(self, x: Any) -> list[Params]:
        return [self.model]

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        return jax.vmap(lambda x, named: params(*x, **named, **self.options))(x, named)

    def flat(self, params: Params) -> Model:
        return self.flat_module(self.model, params)


class _Haiku(Adapter):
    classes = (("haiku", "Transformed"),)

    @property
    def _no_key(self) -> tuple[None, ...]:
        return (None,) * ("rng" in parameters_of(self.model.apply))

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        return self.model.apply(params, *self._no_key, *x, **named, **self.options)


class _HaikuWithState(_Haiku):
    classes = (("haiku", "TransformedWithState"),)

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        return self.model.apply(*params, *self._no_key, *x, **named, **self.options)[0]

    def flat(self, params: Params) -> Model:
        found = super().flat(params)
        if not isinstance(params, tuple | list) or len(params) != 2:
            raise ValueError("a Haiku function with state needs params=(params, state), as its init returns them")
        # Haiku's own names, without the place in the pair.
        labels = {path: path.partition("/")[2] for path in found.leaves}
        return dataclasses.replace(found, labels=labels, untrained=frozenset(named_leaves((None, params[1]))))


class _Keras(Adapter):
    classes = (("keras", "Layer"),)

    def flat(self, params: Params) -> Model:
        if (backend := sys.modules["keras"].backend.backend()) != "jax":
            raise ValueError(f"Keras runs on {backend}; set KERAS_BACKEND=jax before it is imported")
        model, leaves = self.model, named_leaves(params)
        groups, variables = (model.trainable_variables, model.non_trainable_variables), _keras_variables(model, leaves)
        given = {id(variable): path for path, variable in variables.items()}
        state = {str(id(v)): v.value for group in groups for v in group if id(v) not in given}

        def apply(by_name: Mapping[str, Any], /, *x: Any, **named: Any) -> Any:
            arrays = [[by_name[given.get(id(v), str(id(v)))] for v in group] for group in groups]
            mapping = [pair for group, own in zip(groups, arrays, strict=True) for pair in zip(group, own, strict=True)]
            with _refreshed(model, mapping):
                return model.stateless_call(*arrays, *x, **named, **self.options)[0]

        labels = {path: variable.path.removeprefix(f"{model.name}/") for path, variable in variables.items()}
        trained = set(map(id, model.trainable_variables))
        return Model(apply, leaves, state, labels, frozenset(p for p, v in variables.items() if id(v) not in trained))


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
        return _matched_by_path(by_path, everything)
    shapes = [np.shape(leaf) for leaf in leaves.values()]
    lists = (model.trainable_variables, everything, model.weights, model.variables)
    fitting = {tuple(map(id, found)): found for found in lists if shapes == [tuple(v.shape) for v in found]}
    if len(fitting) != 1 or not all(part.isdigit() for path in leaves for part in path.split("/")):
        raise ValueError(
            "cannot tell which of the Keras model's variables the leaves of params stand for. "
            "Pass {v.path: v.value for v in model.weights}, of a model that has been built."
        )
    return dict(zip(leaves, *fitting.values(), strict=True))


def _matched_by_path(by_path: Mapping[str, list[Any]], everything: Sequence[Any]) -> dict[str, Any]:
    advice = "Pass the list model.get_weights(), which goes by position."
    if strays := [path for path, found in by_path.items() if not found]:
        raise ValueError(
            f"the Keras model has no variable {listed(strays)}; it has {listed([v.path for v in everything])}. Keras "
            f"numbers the layers anew for each model that it builds, so the other paths may be off too. {advice}"
        )
    variables = {path: max(found, key=lambda v: len(v.path)) for path, found in by_path.items()}
    own, given = (collections.Counter(v.path for v in each) for each in (everything, variables.values()))
    if twice := [path for path in given if own[path] > 1 or given[path] > 1]:
        raise ValueError(f"the path {listed(twice)} stands for more than one of the Keras model's variables. {advice}")
    return variables
