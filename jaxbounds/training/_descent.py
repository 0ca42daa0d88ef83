"""The one loop of gradient descent, and one way to call optax's optimizers in it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import optax.contrib

from jaxbounds._base import Params, usual_promotion
from jaxbounds.tracing import compiled_for


def descend(
    step: Callable[..., tuple[Any, jax.Array]],
    state: Any,
    batches: Iterable[tuple[Any, ...]],
    after: Callable[[Any, jax.Array], bool | None],
) -> Any:
    """Runs `state, loss = step(state, *batch)` for each batch, or until `after(state, loss)` is true."""
    settled = False
    # Not lax.scan: on a CPU, convolutions train an order of magnitude more slowly inside it.
    for batch in batches:
        # The first steps may change the state's types, as when float32 updates meet bfloat16 moments.
        if not settled:
            advance, types = compiled_for(step, state, *batch), _types(state)
        state, loss = advance(state, *batch)
        settled = settled or _types(state) == types
        if after(state, loss):
            break
    return state


def _types(tree: Any) -> Any:
    return jax.tree.flatten(jax.tree.map(jax.typeof, tree))


class State(NamedTuple):
    """Where a descent stands.

    Attributes:
      weights: Where the next gradient is taken.
      carried: What the objective hands on from step to step.
      optimizer_state: optax's own.
      slow: Lookahead's slow weights, if there are any.
    """

    weights: Params
    carried: Any
    optimizer_state: optax.OptState
    slow: Params

    def result(self) -> Params:
        """The weights to keep if training ends here. The state may have a leading axis of seeds."""
        if self.slow is not None:
            return self.slow
        sam = _find(self.optimizer_state, optax.contrib.SAMState)
        if sam is None or len({jax.tree.structure(tree) for tree in (sam.cache, self.weights)}) > 1:
            return self.weights

        # Between its true steps SAM moves the weights uphill, and keeps the true ones in its cache.
        def true(now: jax.Array, cached: jax.Array) -> jax.Array:
            uphill = sam.steps_since_sync > 0
            return jnp.where(uphill.reshape(uphill.shape + (1,) * (now.ndim - uphill.ndim)), cached, now)

        return jax.tree.map(true, self.weights, sam.cache)


@dataclasses.dataclass(frozen=True, eq=False)
class Descent:
    """An optimizer at work on `objective(weights, carried, *batch)`, which returns `value, (loss, next carried)`."""

    objective: Callable[..., tuple[jax.Array, tuple[jax.Array, Any]]]
    optimizer: optax.GradientTransformation

    def start(self, weights: Params, carried: Any = None) -> State:
        state = self.optimizer.init(weights)
        return State(weights, carried, state, None if _find(state, optax.LookaheadState) is None else weights)

    def step(self, state: State, *batch: Any) -> tuple[State, jax.Array]:
        """The next state, and the batch's loss before the update."""

        def value_at(weights: Params) -> jax.Array:
            return self.objective(weights, state.carried, *batch)[0]

        differentiated = jax.value_and_grad(self.objective, has_aux=True)
        (value, (loss, carried)), gradient = differentiated(state.weights, state.carried, *batch)
        # Line searches (L-BFGS) and Polyak steps read these. Other optimizers ignore them, but SAM takes only its own.
        extra: dict[str, Any] = {"value": value, "grad": gradient, "value_fn": value_at}
        if _find(state.optimizer_state, optax.contrib.SAMState) is not None:
            extra = {"grad_fn": lambda weights, _: jax.grad(value_at)(weights)}
        params = state.weights if state.slow is None else optax.LookaheadParams(fast=state.weights, slow=state.slow)
        try:
            with usual_promotion():
                update = optax.with_extra_args_support(self.optimizer).update
                updates, optimizer_state = update(gradient, state.optimizer_state, params, **extra)
            params = optax.apply_updates(params, updates)
        except (TypeError, ValueError, AttributeError) as error:
            advice = "" if state.slow is None else " Put lookahead outermost, with the rest inside it."
            raise ValueError(
                f"the optimizer cannot make a step from the batch's mean gradient and {', '.join(extra)}.{advice} "
                f"It raised {type(error).__name__}: {error}"
            ) from error
        weights, slow = (params, None) if state.slow is None else params
        return State(weights, carried, optimizer_state, slow), loss


def _find(state: optax.OptState, kind: type) -> Any:
    """The outermost part of an optimizer's state that has this type, or None."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return next((part for part in parts if isinstance(part, kind)), None)
