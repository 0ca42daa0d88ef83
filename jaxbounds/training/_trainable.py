"""Checks the model that is to be trained, and puts it into the mode that its training needs."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from jaxbounds._base import usual_promotion
from jaxbounds.tracing import Linen, Nnx, adapt

Tree = Any
Model = nn.Module | nnx.Module | Callable[[nnx.Rngs], nnx.Module]
Trainable = Linen | Nnx


def as_trainable(model: Model, initial: Tree | None, call_kwargs: Mapping[str, Any] | None) -> Trainable:
    options = call_kwargs or {}
    if isinstance(model, nn.Module):
        if initial is not None and not (isinstance(initial, Mapping) and "params" in initial):
            raise ValueError("initial must be all the variables, as model.init returns them: {'params': ...}.")
        return Linen(model, options, initial).in_mode(training=True)
    if initial is not None:
        raise ValueError("initial is for linen models. An NNX module starts from its own weights: use nnx.update.")
    if isinstance(model, nnx.Module):
        return Nnx(model, options).in_mode(training=True)
    try:
        example = nnx.eval_shape(lambda: model(nnx.Rngs(0)))
    except TypeError as error:
        raise ValueError(
            f"model must be a linen module, an NNX module or a function from nnx.Rngs to an NNX module ({error})."
        ) from error
    if not isinstance(example, nnx.Module):
        raise ValueError(f"model(rngs) returned a {type(example).__name__}, but must return an NNX module.")
    return Nnx(example, options, model).in_mode(training=True)


def for_inference(
    model: Any, initial: Tree | None, x: Any, seed: int, call_kwargs: Mapping[str, Any] | None
) -> tuple[Any, Tree, Mapping[str, Any]]:
    """The model, its initial parameters and its options, as `trace` takes them."""
    adapter = adapt(model, call_kwargs).in_mode(training=False)
    if initial is None and isinstance(adapter, Nnx):
        initial = adapter.merge(*adapter.init(jax.random.key(seed), x))
    elif initial is None and isinstance(adapter, Linen):
        with usual_promotion():
            initial = jax.jit(lambda key: adapter.variables(key, x))(jax.random.key(seed))
    elif initial is None:
        raise ValueError("a model that is no Flax module needs its parameters as initial=")
    return adapter.model, initial, adapter.options
