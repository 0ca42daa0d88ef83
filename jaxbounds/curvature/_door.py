"""What every function of this package does first and last: checks, one compiled program, and the status."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbounds._base import Claim, Estimate, Params, filtered_jit
from jaxbounds.curvature._objective import Objective, chunk_size
from jaxbounds.linalg import scramble
from jaxbounds.margins import Loss, Sample, Targets, checked_examples, checked_targets, observe
from jaxbounds.network import Examples, Leaves, Net, leaves_of


@dataclasses.dataclass(frozen=True)
class Observed:
    """Labels whose sample is at hand, so that the columns of a table need not each observe it again."""

    y: Any
    sample: Sample


def estimate(
    body: Callable, net: Net, params: Params, x: Any, y: Any, loss: Loss | None, batch_size: Any, **options: Any
) -> Any:
    """Runs `body(objective, **options)`. The result is flagged wherever `observe` flags the sample."""
    if "key" in options:
        options["key"] = _checked_key(options["key"])
    if y is None:
        raise ValueError("curvature is that of the loss, so it needs the labels y")
    x, leaves = checked_examples(net, x), leaves_of(net, params)
    chunk_size(net, batch_size)
    if not isinstance(y, Observed):
        y = Observed(y, observe(net, leaves, x, y, batch_size=batch_size, loss=loss))
    targets = checked_targets(net, y.y, len(x), loss, classes=y.sample.margins is not None)
    return _run(body, net, leaves, x, targets, y.sample.status, batch_size, options)


@filtered_jit
def _run(
    body: Any, net: Net, leaves: Leaves, x: Examples, targets: Targets, status: jax.Array, batch_size: Any, options: Any
) -> Any:
    result = body(Objective(net, lax.stop_gradient(leaves), x, targets, batch_size), **options)
    # A fault in the sample is the cause of any failure to converge.
    return dataclasses.replace(result, status=jnp.where(status == 0, result.status, 0))._flagged(status)


def make_estimate(claim: Claim, value: jax.Array, status: ArrayLike = 0, **terms: Any) -> Estimate:
    """An `Estimate` whose value is NaN exactly when its status is not 0."""
    return Estimate(value, jnp.int32(0), terms, claim)._flagged(status)


def claim(name: str, source: str) -> Claim:
    return Claim(f"curvature.{name}", source, "restated")


def _checked_key(key: Any) -> jax.Array:
    if key is None:
        return jax.random.key(0)
    is_typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if jnp.shape(key) != (() if is_typed else (2,)):
        raise ValueError("key must be None or one random key, such as jax.random.key(0)")
    return key if is_typed else jax.random.wrap_key_data(key)


def random_signs(key: jax.Array, like: jax.Array) -> jax.Array:
    """±1 for each entry. A hash of its place is several times faster than `jax.random`."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = scramble(scramble(lax.iota(jnp.uint32, like.size) + first) ^ second)
    return jnp.where(bits >> 31 == 0, 1, -1).astype(like.dtype)
