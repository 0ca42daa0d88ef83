"""What the stability analysis takes, and what it claims: a net with one logit, labels of ±1, and plain numbers."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import Claim, Estimate, Params, Status, as_float, check_shape, flag
from jaxbounds.curvature import Trainable
from jaxbounds.margins import checked_examples
from jaxbounds.network import Leaves, Net, as_rows, check_net, leaves_of

Number = ArrayLike | Estimate

SOURCE = "Taheri, Thrampoulidis, Mazumdar 2025, arXiv 2410.10024"


def claim(name: str, mark: Literal["printed", "restated", "derived"], *assumptions: str) -> Claim:
    return Claim(f"stability.{name}", SOURCE, mark, assumptions)


def checked(net: Net, params: Params, x: ArrayLike) -> tuple[Leaves, jax.Array]:
    check_net(net)
    if net.output_shape not in ((), (1,)):
        raise ValueError(
            f"the stability analysis is for one logit, but this net's output has shape {net.output_shape}. "
            "For two classes, trace a function that returns the difference of their logits."
        )
    return leaves_of(net, params), jax.tree.map(jnp.asarray, checked_examples(net, x))


def signs(y: ArrayLike, x: jax.Array) -> jax.Array:
    """Labels as ±1: 1 is positive, 0 or −1 negative, and anything else NaN."""
    y = jnp.asarray(y)
    check_shape(y, [len(x)], f"y has shape {{shape}}, but must hold one label for each of the {len(x)} examples")
    y = y.astype(jnp.float32)
    return jnp.where(y == 1, y, jnp.where((y == 0) | (y == -1), -1, jnp.nan))


def status_of(model: Trainable, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
    status = flag(~jnp.isfinite(model.weights).all(), Status.NONFINITE_WEIGHTS)
    status |= flag(~jnp.isfinite(as_rows(x)).all(), Status.NONFINITE_OUTPUTS)
    return status if y is None else status | flag(jnp.isnan(y).any(), Status.BAD_LABEL)


def quantity(name: str, given: Any, *, positive: bool = False) -> jax.Array:
    """A number or `Estimate` as floats. A Python number out of range raises; in an array it becomes NaN."""
    given = given.value if isinstance(given, Estimate) else given
    wanted = "a positive number" if positive else "a number from 0"
    if given is None or isinstance(given, str):
        raise ValueError(f"{name} must be {wanted}, not {given!r}")
    if isinstance(given, int | float):
        if not (0 <= given < math.inf and (given or not positive)):
            raise ValueError(f"{name} must be {wanted}, not {given!r}")
        given = np.float32(given)
    array = as_float(given)
    return jnp.where(jnp.isfinite(array) & (array > 0 if positive else array >= 0), array, jnp.nan)
