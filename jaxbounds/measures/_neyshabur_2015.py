"""The group norms and path norms of Neyshabur, Tomioka and Srebro (2015).

The sum over paths is one forward pass in logs with a scale for each unit, so that neither depth nor unbalanced units
overflow it.
"""

from typing import NamedTuple

from jaxbounds.extend import (
    Measure,
    Weights,
    checked_number,
    host_formula,
    log_sum,
    measure,
    whole_number,
)

SOURCE = "Neyshabur, Tomioka, Srebro 2015, arXiv 1503.00036"


@host_formula("measures.group_norm_product")
def group_norm_product(weights: Weights, *, p: float = 2, q: float = 2) -> Measure:
    """Measures the size of the weights in a way that rescaling whole layers does not change.

    Γ_{p,q} = Π_i ‖A_i‖_{p,q}, the product of the layers' group norms.

    Each filter matrix is taken as it is. Biases, and fixed factors that no layer absorbs, are left out.
    Mark: printed.

    Args:
      p: The norm taken of each unit's incoming weights, from 1 to `math.inf`.
      q: The norm taken of those over a layer's units, from 1 to `math.inf`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.array([[3.0, 1.0], [4.0, 0.0]])}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.measures.group_norm_product(net, params, p=2, q=1).value:.3f}")
      6.000

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015.
    """
    logs = weights.log_group_norms(p, q)
    return measure(log_value=logs.sum(), terms={"log_group_norm": logs}, source=SOURCE, mark="printed")


@host_formula("measures.group_norm")
def group_norm(weights: Weights, *, p: float = 2, q: float = 2) -> Measure:
    """Measures the size of all the weights together, unit by unit.

    μ_{p,q} = (Σ_i ‖A_i‖_{p,q}^q)^{1/q}, the group norm of all layers together; weight decay's at p = q = 2.

    It is at least L^{1/q}·Γ_{p,q}^{1/L}, and equal to that after `rebalance(..., method="layer")`. Mark: printed.

    Args:
      p: The norm taken of each unit's incoming weights, from 1 to `math.inf`.
      q: The norm taken of those over all units, from 1 to `math.inf`.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015.
    """
    logs = weights.log_group_norms(p, q)
    return measure(log_value=log_sum(logs, power=q), terms={"log_group_norm": logs}, source=SOURCE, mark="printed")


@host_formula("measures.path_norm")
def path_norm(weights: Weights, *, p: float = 2) -> Measure:
    """Measures the size of the weights in a way that rescaling single units does not change.

    φ_p = (Σ_paths Π|w|^p)^{1/p}, over the paths from an input or a bias to any output.

    Batch norm is folded in. A fixed factor is an edge and a fixed shift a bias; max-pooling has edges of weight 1,
    and an average of K entries edges of weight 1/K. Rescaling ReLU units does not change it.
    Mark: printed; biases and several outputs are derived.

    Args:
      p: The exponent, finite and at least 1.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.array([[3.0, -1.0], [4.0, 0.0]])}
      >>> net = jb.trace(lambda p, x: x + x @ p["w"], params, jnp.ones((1, 2)))
      >>> print(f"{jb.measures.path_norm(net, params, p=1).value:.3f}")
      10.000

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015.
    """
    by_output, by_layer = weights.log_path_norms(p)
    terms = {"log_largest_output": by_output.max(), "log_path_norm_so_far": by_layer}
    return measure(log_value=log_sum(by_output, power=p), terms=terms, source=SOURCE, mark="printed")


class Regime(NamedTuple):
    """What a limit on Γ_{p,q} does to ReLU nets of unbounded width.

    Attributes:
      width_free: Their capacity is bounded.
      convex: The paper's sufficient condition for them to form a convex class holds.
    """

    width_free: bool
    convex: bool


def group_norm_regime(p: float, q: float, depth: int) -> Regime:
    """Tells what Neyshabur 2015 proves of the group norm at these exponents.

    Whether Γ_{p,q} bounds capacity at any width (1/p + 1/q ≥ 1), and gives a convex class ((L − 1)/q ≤ 1 − 1/p).

    Mark: printed.

    Args:
      p: The norm taken of each unit's incoming weights.
      q: The norm taken of those over a layer's units.
      depth: L, the number of weight layers.

    Returns:
      A named pair of booleans, `width_free` and `convex`.

    Examples:
      >>> import jaxbounds as jb
      >>> jb.group_norm_regime(2, 2, depth=3)
      Regime(width_free=True, convex=False)

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015.
    """
    p, q = checked_number("p", p, "[1, inf]"), checked_number("q", q, "[1, inf]")
    depth = whole_number("depth", depth, 1)
    # The boundaries belong to both regimes, and a pair such as (1.2, 6) misses them by rounding.
    slack = 1e-12
    return Regime(1 / p + 1 / q >= 1 - slack, (depth - 1) / q <= 1 - 1 / p + slack)
