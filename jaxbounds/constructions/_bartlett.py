"""Linear functions inside a ReLU net: the lower bound of Bartlett, Foster and Telgarsky (2017).

`linear_network(a, depth=L)` has first rows a and −a, then identities, then the row (1, −1). It computes ⟨a, x⟩, and
Πsᵢ = 2‖a‖. Nets with Πsᵢ ≤ r thus include every linear function of norm r/2, and the Khintchine–Kahane inequality gives

    Rad ≥ (r/2n)·E‖Σ ±xᵢ‖ ≥ r‖X‖/(2√2·n)

which is `spectral_lower_bound(x, r)`. No upper bound for this class can do without the product of the spectral norms.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxbounds._base import as_float, log_norm, whole_number
from jaxbounds.constructions._network import Construction, checked_array, construct


def linear_network(direction: ArrayLike, *, depth: int = 2) -> Construction:
    """A ReLU net of width 2 that computes ⟨a, x⟩, and whose spectral norms have the product 2‖a‖.

    Mark: derived.

    Args:
      direction: The vector a.
      depth: The number of weight layers, at least 2.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> model, params = jb.constructions.linear_network([3.0, 4.0], depth=3)
      >>> model(params, jnp.array([[1.0, -1.0]])).tolist()
      [[-1.0]]

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Theorem 3.4.
    """
    a = checked_array("direction", direction, 1)
    depth = whole_number("depth", depth, 2)
    identities = [jnp.eye(2, dtype=a.dtype)] * (depth - 2)
    return construct([jnp.stack([a, -a], 1), *identities, jnp.array([[1], [-1]], a.dtype)])


def spectral_lower_bound(x: ArrayLike, norm_product: ArrayLike) -> jax.Array:
    """Shows that a bound by the product of spectral norms cannot be much improved.

    r·‖X‖/(2√2·n), at most the Rademacher complexity on x of ReLU nets whose spectral norms have a product ≤ r.

    It holds for one output, at least two layers and a width of at least 2. Mark: restated, the constant derived.

    Args:
      x: The inputs, [n, ...].
      norm_product: The limit r.

    References:
      Bartlett, Foster, Telgarsky, Spectrally-normalized margin bounds for neural networks, 2017, Theorem 3.4.
    """
    x = as_float(x)
    if x.ndim < 2 or not x.size:
        raise ValueError(f"x must hold at least one example along its first axis, but it has shape {x.shape}")
    limit = checked_array("norm_product", norm_product, 0, "not be negative", lambda r: r >= 0)
    return limit * jnp.exp(log_norm(x) - math.log(2 * math.sqrt(2) * len(x)))
