"""A user's loss: checked, and known by what it computes, so that a changed one is never served from a cache."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import usual_promotion
from jaxbounds.network import Net
from jaxbounds.tracing import function_digest

_TRIED = 3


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


def checked_loss(net: Net, loss: Callable[..., jax.Array], values: Any) -> CheckedLoss:
    outputs = jax.ShapeDtypeStruct((_TRIED, *net.output_shape), jnp.result_type(float))
    targets = jax.ShapeDtypeStruct((_TRIED, *values.shape[1:]), jax.dtypes.canonicalize_dtype(values.dtype))
    given = f"outputs of shape {outputs.shape} and targets of shape {targets.shape}"
    checked = loss if isinstance(loss, CheckedLoss) else CheckedLoss(loss, loss)
    try:
        shape = getattr(jax.eval_shape(lambda *arrays: checked(*arrays), outputs, targets), "shape", None)
    except Exception as error:
        raise ValueError(f"loss failed on {given}: {type(error).__name__}: {error}") from error
    if shape not in ((_TRIED,), (_TRIED, 1)):
        raise ValueError(f"loss must give one number for each example, but for {given} it gives shape {shape}")
    # One that closes over a traced value cannot be tried here.
    digest = None
    with contextlib.suppress(ValueError):
        digest = function_digest(checked, [outputs, targets])
    if digest is None:
        return checked
    if _mixes(checked := CheckedLoss(checked.function, digest), outputs, targets):
        raise ValueError(
            "an example's loss must not depend on the others in its batch; take out the mean or the sum over them"
        )
    return checked


@functools.lru_cache(maxsize=32)
def _mixes(loss: CheckedLoss, *kinds: jax.ShapeDtypeStruct) -> bool:
    rng = np.random.default_rng(0)
    arrays = [
        (rng.random(k.shape) * (1 if jnp.issubdtype(k.dtype, jnp.floating) else 2)).astype(k.dtype) for k in kinds
    ]

    def both(*arrays: jax.Array) -> Any:
        return loss(*arrays).ravel(), jax.vmap(lambda *one: loss(*(a[None] for a in one)))(*arrays).ravel()

    with jax.ensure_compile_time_eval():
        together, alone = (np.asarray(found, np.float64) for found in jax.jit(both)(*arrays))
    return not np.allclose(together, alone, rtol=2e-2, atol=1e-6, equal_nan=True)
