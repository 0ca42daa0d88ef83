"""A user's loss: checked, and known by what it computes, so that a changed one is never served from a cache."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import usual_promotion
from jaxbounds.network import Shape
from jaxbounds.tracing import function_digest

_TRIED = 3
_BROADCASTS = "With {}, each output is compared with every target: reshape the targets to the outputs' shape."


@dataclasses.dataclass(frozen=True)
class CheckedLoss:
    function: Callable[..., jax.Array] = dataclasses.field(compare=False)
    identity: Hashable

    @property
    def is_traced(self) -> bool:
        """Whether it closes over a traced value, and so has no digest."""
        return self.identity is self.function

    def __call__(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        with usual_promotion():
            return self.function(outputs, targets)


def checked_loss(shape: Shape, loss: Callable[..., jax.Array], values: Any) -> CheckedLoss:
    outputs, targets = _kinds(shape, values)
    given = f"outputs of shape {outputs.shape} and targets of shape {targets.shape}"
    checked = loss if isinstance(loss, CheckedLoss) else CheckedLoss(loss, loss)
    try:
        found = getattr(jax.eval_shape(lambda *arrays: checked(*arrays), outputs, targets), "shape", None)
    except Exception as error:
        raise ValueError(f"loss failed on {given}: {type(error).__name__}: {error}") from error
    if found not in ((_TRIED,), (_TRIED, 1)):
        raise ValueError(f"loss must give one number for each example, but for {given} it gives shape {found}")
    # One that closes over a traced value cannot be tried here.
    digest = None
    with contextlib.suppress(ValueError):
        digest = function_digest(checked, [outputs, targets])
    if digest is None:
        return checked
    if _mixes(checked := CheckedLoss(checked.function, digest), outputs, targets):
        raise ValueError(
            "an example's loss must not depend on the others in its batch; take out the mean or the sum over them"
            + (f". {_BROADCASTS.format(given)}" if _may_broadcast(outputs, targets) else "")
        )
    return checked


def require_no_broadcast(shape: Shape, loss: Callable[..., jax.Array], values: Any) -> None:
    """For training, where a loss may give the batch's mean, and may compare its examples on purpose."""
    outputs, targets = _kinds(shape, values)
    if not _may_broadcast(outputs, targets):
        return

    def mean(outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean(loss(outputs, targets))

    if _ignores_pairing(CheckedLoss(mean, function_digest(mean, [outputs, targets])), outputs, targets):
        given = f"outputs of shape {outputs.shape} and targets of shape {targets.shape}"
        raise ValueError(f"the loss does not depend on which target belongs to an output. {_BROADCASTS.format(given)}")


def _kinds(shape: Shape, values: Any) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    outputs = jax.ShapeDtypeStruct((_TRIED, *shape), jnp.result_type(float))
    return outputs, jax.ShapeDtypeStruct((_TRIED, *values.shape[1:]), jax.dtypes.canonicalize_dtype(values.dtype))


def _may_broadcast(outputs: jax.ShapeDtypeStruct, targets: jax.ShapeDtypeStruct) -> bool:
    return outputs.size == targets.size and outputs.ndim != targets.ndim


def _made_up(kinds: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    arrays = [
        (rng.random(k.shape) * (1 if jnp.issubdtype(k.dtype, jnp.floating) else 2)).astype(k.dtype) for k in kinds
    ]
    # The targets must differ between the examples, or to mix them up would change nothing.
    arrays[1][0], arrays[1][1] = 0, 1
    return arrays


@functools.lru_cache(maxsize=32)
def _mixes(loss: CheckedLoss, *kinds: jax.ShapeDtypeStruct) -> bool:
    def both(*arrays: jax.Array) -> Any:
        return loss(*arrays).ravel(), jax.vmap(lambda *one: loss(*(a[None] for a in one)))(*arrays).ravel()

    with jax.ensure_compile_time_eval():
        together, alone = (np.asarray(found, np.float64) for found in jax.jit(both)(*_made_up(kinds)))
    return not np.allclose(together, alone, rtol=2e-2, atol=1e-6, equal_nan=True)


@functools.lru_cache(maxsize=32)
def _ignores_pairing(loss: CheckedLoss, *kinds: jax.ShapeDtypeStruct) -> bool:
    """Whether a batch's loss reads the targets, but is the same in any order of them."""
    outputs: Any
    outputs, targets = _made_up(kinds)
    tried = np.stack([*(np.roll(targets, shift, 0) for shift in range(_TRIED)), np.ones_like(targets)])
    *turned, other = np.asarray(jax.jit(jax.vmap(lambda targets: loss(outputs, targets)))(tried), np.float64)
    return np.allclose(turned, turned[0], rtol=1e-5, atol=0) and not np.isclose(other, turned[0], rtol=1e-3)
