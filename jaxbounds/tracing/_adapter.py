"""What tracing, training and the command line need of a model. Each library has a subclass."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax

from jaxbounds._base import Params, align_paths, listed, named_leaves, replace_leaves
from jaxbounds.tracing._models import Model

# The arguments by which a model is usually switched between modes, with their values in training.
_TRAINING_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A plain function `(params, x) -> logits`, and the keyword `options` that it is called with.

    Attributes:
      classes: The library and the name of each class that a subclass is for.
    """

    model: Any
    options: Mapping[str, Any]
    classes: ClassVar[tuple[tuple[str, str], ...]] = ()

    @classmethod
    def serves(cls, kind: type) -> bool:
        # A model of a library that was never imported cannot exist, so none is imported here.
        loaded = [getattr(sys.modules[library], name) for library, name in cls.classes if library in sys.modules]
        return issubclass(kind, tuple(loaded))

    @classmethod
    def is_state(cls, node: Any) -> bool:
        """Whether this part of a tree is one in which the library keeps what it does not train."""
        return False

    def in_mode(self, *, training: bool) -> Self:
        """For training or for inference, unless the options say otherwise. The user's model keeps its own mode."""
        accepted = parameters_of(self.model)
        flags = {name: value == training for name, value in _TRAINING_FLAGS.items() if name in accepted}
        return dataclasses.replace(self, options={**flags, **self.options})

    def trees(self, x: Any) -> list[Params]:
        """The trees that the model's checkpoints may hold, the fullest first, if the model tells. Shapes suffice."""
        return []

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        """The model's output for a batch, whose arrays are `x` and `named`."""
        return self.model(params, *x, **named, **self.options)

    def flat(self, params: Params) -> Model:
        """The model as a function of the arrays in `params`."""
        leaves = _weights_in(params)
        if not self.classes and not callable(self.model):
            raise ValueError(
                "model must be a linen, NNX, Equinox, Haiku or Keras model or a function (params, x) -> logits, "
                f"not a {type(self.model).__name__}"
            )
        return Model(self._on_arrays(params), leaves, untrained=_state_in(params))

    def flat_module(self, tree: Params, params: Params) -> Model:
        """Like `flat`, for a module that holds its own `tree` of arrays, of which `params` replaces some."""
        leaves, held = _weights_in(params), named_leaves(tree)
        paths = align_paths(leaves, held)
        if unknown := [name for name in leaves if paths[name] not in held]:
            raise ValueError(
                f"params has leaves that the model lacks: {listed(unknown)}. The model has {listed(held)}."
            )
        # A module's Python floats are options, such as a dropout rate, and must stay readable while it runs.
        leaves = {paths[name]: leaf for name, leaf in leaves.items() if not isinstance(held[paths[name]], float)}
        state = {name: leaf for name, leaf in held.items() if name not in leaves and not isinstance(leaf, float)}
        return Model(self._on_arrays(tree), leaves, state, untrained=_state_in(tree))

    def _on_arrays(self, tree: Params) -> Callable[..., Any]:
        return lambda arrays, /, *x, **named: self.call(replace_leaves(tree, arrays), *x, **named)


def _state_in(tree: Params) -> frozenset[str]:
    """The paths that any library marks as state. A plain function may be given the tree of one, too."""

    def is_state(node: Any) -> bool:
        return any(kind.is_state(node) for kind in Adapter.__subclasses__())

    return frozenset(named_leaves(jax.tree.map(lambda node: node if is_state(node) else None, tree, is_leaf=is_state)))


def _weights_in(params: Params) -> dict[str, Any]:
    if leaves := named_leaves(params):
        return leaves
    raise ValueError("params holds no arrays, so the network has no layers; pass the model's parameter tree")


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
