"""The adapters of linen and NNX. These models can be trained, too.

In training a model has weights, which the optimizer moves, and statistics, which the forward pass moves.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxbounds._base import Params, named_leaves, usual_promotion
from jaxbounds.tracing._adapter import Adapter
from jaxbounds.tracing._models import Model, spread_arguments


def _arguments(adapter: Adapter, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The members of a tuple or a dict of inputs are arguments of their own, if the model's signature takes them."""
    args, named = spread_arguments(x) if isinstance(x, tuple | Mapping) else ((x,), {})
    try:
        inspect.signature(adapter.model).bind(*args, **named, **adapter.options)
    except TypeError:
        return (x,), dict(adapter.options)
    return args, {**named, **adapter.options}


@dataclasses.dataclass(frozen=True, eq=False)
class Linen(Adapter):
    """Training starts from the `initial` variables, or else from new ones."""

    initial: Params | None = None
    classes = (("flax.linen", "Module"),)

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        """The tree is all the variables, or the `params` collection alone; the module knows which it can use."""
        from flax import errors

        missing = (errors.ScopeCollectionNotFound, errors.ScopeParamNotFoundError, errors.ScopeVariableNotFoundError)

        def apply(variables: Params) -> Any:
            return self.model.apply(variables, *x, **named, **self.options)

        if not isinstance(params, Mapping) or "params" in params:
            return apply(params if isinstance(params, Mapping) else {"params": params})
        try:
            return apply({"params": params})
        except missing as first:
            try:
                return apply(params)
            except missing:
                raise first from None

    def flat(self, params: Params) -> Model:
        """Of linen's collections, only `params` trains."""
        has_collections = isinstance(params, Mapping) and "params" in params
        others = {name: tree for name, tree in params.items() if name != "params"} if has_collections else {}
        return dataclasses.replace(super().flat(params), untrained=frozenset(named_leaves(others)))

    def trees(self, x: Any) -> list[Params]:
        """As `trace` does, it gives several inputs as one argument, or else as one each."""
        init = functools.partial(self.model.init, jax.random.key(0), **self.options)
        with usual_promotion():
            try:
                return [jax.eval_shape(init, x)]
            except Exception:
                if not isinstance(x, dict | tuple):
                    raise
            args, named = spread_arguments(x)
            return [jax.eval_shape(init, *args, **named)]

    def variables(self, key: jax.Array, x: Any) -> Params:
        args, named = _arguments(self, x)
        return self.model.init(key, *args, **named) if self.initial is None else self.initial

    def init(self, key: jax.Array, x: Any) -> tuple[Params, Params]:
        """The weights and statistics to start from."""
        variables = dict(self.variables(key, x))
        return {"params": variables.pop("params")}, variables

    def apply(self, weights: Params, statistics: Params, key: jax.Array, x: Any) -> tuple[jax.Array, Params]:
        """The logits, and the new statistics."""
        args, named = _arguments(self, x)
        # Linen falls back on the "params" stream for one that is missing, so this key serves dropout under any name.
        logits, updated = self.model.apply(
            self.merge(weights, statistics), *args, rngs={"params": key}, mutable=list(statistics), **named
        )
        return logits, dict(updated)

    def merge(self, weights: Params, statistics: Params) -> Params:
        """The one tree that the library, and `trace`, take."""
        return weights | statistics


def _nnx() -> Any:
    from flax import nnx

    return nnx


def _statistics_of(module: Any) -> Params:
    nnx = _nnx()
    return nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState, nnx.Intermediate)))


@dataclasses.dataclass(frozen=True, eq=False)
class Nnx(Adapter):
    """Training starts from what `factory` makes of an `nnx.Rngs`, or else from the module's own weights."""

    factory: Callable[[Any], Any] | None = None
    classes = (("flax.nnx", "Module"),)

    @classmethod
    def is_state(cls, node: Any) -> bool:
        nnx = sys.modules.get("flax.nnx")
        return nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)

    def in_mode(self, *, training: bool) -> Self:
        module = _nnx().clone(self.model)
        (module.train if training else module.eval)()
        return dataclasses.replace(super().in_mode(training=training), model=module)

    def trees(self, x: Any) -> list[Params]:
        nnx = _nnx()
        return [nnx.state(self.model, part) for part in (nnx.Not(nnx.RngState), nnx.Any(nnx.Param, nnx.BatchStat))]

    @functools.cached_property
    def _parts(self) -> tuple[Any, Params]:
        return _nnx().split(self.model)

    def call(self, params: Params, /, *x: Any, **named: Any) -> Any:
        return _nnx().merge(self._parts[0], params)(*x, **named, **self.options)

    def flat(self, params: Params) -> Model:
        return self.flat_module(self._parts[1], params)

    def init(self, key: jax.Array, x: Any) -> tuple[Params, Params]:
        nnx = _nnx()
        module = self.model if self.factory is None else self.factory(nnx.Rngs(key))
        return nnx.state(module, nnx.Param), _statistics_of(module)

    def apply(self, weights: Params, statistics: Params, key: jax.Array, x: Any) -> tuple[jax.Array, Params]:
        # Mapping makes new variables: NNX refuses to update those made outside the current transform.
        states = jax.tree.map(lambda leaf: leaf, (weights, statistics))
        module = _nnx().merge(self._parts[0], *states, self._reseeded(key))
        args, named = _arguments(self, x)
        logits = module(*args, **named)
        return logits, _statistics_of(module)

    def merge(self, weights: Params, statistics: Params) -> Params:
        return _nnx().merge_state(weights, statistics)

    def _reseeded(self, key: jax.Array) -> Params:
        """Draws the random streams from the step's key, which keeps them out of the checkpoints."""
        nnx = _nnx()
        leaves, structure = jax.tree.flatten(nnx.state(self.model, nnx.RngState))
        drawn = [
            jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else jnp.zeros(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(structure, drawn)


class NnxDefinition(Adapter):
    classes = (("flax.nnx", "GraphDef"),)

    def flat(self, params: Params) -> Model:
        try:
            module = _nnx().merge(self.model, params)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"a GraphDef needs the module's whole state as params ({error}). To let only a part of it vary, "
                "pass the module: nnx.merge(graphdef, params, rest)."
            ) from error
        return Nnx(module, self.options).flat(params)
