"""The networks on the cube {±1}^d of Neyshabur, Tomioka and Srebro (2015).

Shattering. On the cube {±1}^d, relu(⟨u, x⟩ − (d − 1)) is 1 at u and 0 at every other vertex, so output weights y_u fit
any labels with margin 1. For more depth, the targets become y_u + 1, which a ReLU passes on; each further layer holds
H = `width` copies of that unit and the next averages them. Each such layer multiplies Γ by H^{1/q − 1/p*}. So if
1/p + 1/q < 1, no limit on Γ bounds the capacity of wide nets.

Halfspaces. For x and wᵢ in {±1}^d, ⟨wᵢ, x⟩ is an integer, so relu(⟨wᵢ, x⟩) − relu(⟨wᵢ, x⟩ − 1) is 1 if it is positive
and 0 otherwise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base import whole_number
from jaxbounds.constructions._network import Construction, checked_array, construct


def _vertices(name: str, rows: ArrayLike) -> jax.Array:
    return checked_array(name, rows, 2, "have entries of ±1", lambda entries: np.abs(entries) == 1)


def shattering_network(points: ArrayLike, labels: ArrayLike, *, depth: int = 2, width: int = 1) -> Construction:
    """A ReLU net whose output at each of these vertices of the cube is its label, so that every margin is 1.

    The first layer has a unit relu(⟨u, x⟩ − (d − 1)) for each point u. Each layer beyond two holds `width` copies of
    one unit, and multiplies Γ_{p,q} by width^{1/p + 1/q − 1}. If 1/p + 1/q < 1, a wide net thus fits any labels with
    as small a Γ_{p,q} as one likes. Mark: derived.

    Args:
      points: Distinct rows with entries of ±1, [n, d].
      labels: ±1, or 0 and 1, for each point.
      depth: The number of weight layers, at least 2.
      width: The units of each hidden layer after the first.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> x = jnp.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])
      >>> model, params = jb.constructions.shattering_network(x, [1, -1, -1, 1], depth=3, width=4)
      >>> model(params, x).ravel().tolist()
      [1.0, -1.0, -1.0, 1.0]

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorem 3.
    """
    u = _vertices("points", points)
    checked_array("points", points, 2, "be distinct", lambda rows: len(np.unique(rows, axis=0)) == len(rows))
    y = checked_array("labels", labels, 1, "be ±1, or 0 and 1", lambda y: np.isin(y, (-1, 0, 1)))
    if len(y) != len(u):
        raise ValueError(f"there are {len(u)} points but {len(y)} labels")
    depth, width = whole_number("depth", depth, 2), whole_number("width", width, 1)
    y = jnp.where(y > 0, 1, -1).astype(u.dtype)[:, None]
    thresholds = jnp.full(len(u), 1 - u.shape[1], u.dtype)
    if depth == 2:
        return construct([u.T, y], {0: thresholds})
    # Targets of 0 and 2 pass through the further ReLUs unchanged; the last bias takes the 1 off again.
    average = jnp.full((width, width), 1 / width, u.dtype)
    kernels = [u.T, jnp.tile(y + 1, (1, width)), *[average] * (depth - 3), average[:, :1]]
    return construct(kernels, {0: thresholds, depth - 1: -jnp.ones(1, u.dtype)})


def halfspace_network(normals: ArrayLike) -> Construction:
    """Builds a ReLU net that counts how many halfspaces hold its input.

    Σ_i relu(⟨w_i, x⟩) − relu(⟨w_i, x⟩ − 1), which for x in {±1}^d counts the halfspaces ⟨w_i, x⟩ > 0 that hold x.

    Two layers of small norm thus express an intersection of halfspaces, which is thought hard to learn. Mark: derived.

    Args:
      normals: The w_i, as rows with entries of ±1.

    References:
      Neyshabur, Tomioka, Srebro, Norm-based capacity control in neural networks, 2015, Theorem 22.
    """
    w = _vertices("normals", normals)
    ones = jnp.ones(len(w), w.dtype)
    kernels = [jnp.concatenate([w, w]).T, jnp.concatenate([ones, -ones])[:, None]]
    return construct(kernels, {0: jnp.concatenate([0 * ones, -ones])})
