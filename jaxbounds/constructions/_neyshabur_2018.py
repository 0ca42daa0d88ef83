"""The unit-wise lower bound of Neyshabur, Li, Bhojanapalli, LeCun and Srebro (2018).

Let k = 1 and U⁰ = 0, let the input size equal h and be a power of 2, and let the sample hold each basis vector n/h
times. `hadamard_network(β, α, signs)` takes V = α and U = diag(β)·(Hadamard/√h)·D, whose rows have norms of at most βⱼ.
Dⱼⱼ is 0 if the signs on eⱼ have a sum Sⱼ ≤ 0. Otherwise it is the better of ±1; the two choices give values of f(eⱼ)
that add up to Σαβ/√h, so the better gives at least half of that. Khintchine's inequality gives E max(Sⱼ,
0) ≥ √(n/h)/(2√2), so

    Rad ≥ Σⱼ αⱼβⱼ·‖X‖/(4√2·n)

which is `unit_wise_lower_bound(β, α, n)`, as ‖X‖ = √n. It matches step 2 of the proof in bounds/_neyshabur_2018.py up
to a constant.
"""

import math

import jax
import jax.numpy as jnp
import scipy.linalg
from jax.typing import ArrayLike

from jaxbounds._base import whole_number
from jaxbounds.constructions._network import Construction, checked_array, construct


def _limits(capacities: ArrayLike, impacts: ArrayLike) -> tuple[jax.Array, jax.Array]:
    beta = checked_array("capacities", capacities, 1, "not be negative", lambda limits: limits >= 0)
    alpha = checked_array("impacts", impacts, 1, "not be negative", lambda limits: limits >= 0)
    if len(beta) != len(alpha) or len(beta).bit_count() != 1:
        raise ValueError(f"capacities and impacts need one length, a power of 2, but have {len(beta)} and {len(alpha)}")
    return beta, alpha


def hadamard_network(capacities: ArrayLike, impacts: ArrayLike, signs: ArrayLike) -> Construction:
    """A net α·relu(Ux) with ‖u_j‖ ≤ β_j that correlates with given signs on a sample of basis vectors.

    U = diag(β)·(Hadamard/√h)·D. D_jj is 0 if the signs on e_j sum to at most 0, and otherwise whichever of ±1 makes
    f(e_j) larger; f(e_j) is then at least Σαβ/(2√h). Mark: derived.

    Args:
      capacities: The limit β_j of each hidden unit. Their number h, a power of 2, is also the input's size.
      impacts: The output weights α_j.
      signs: One for each example of the sample `jnp.tile(jnp.eye(h), (n // h, 1))`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> model, params = jb.constructions.hadamard_network(jnp.ones(4), jnp.ones(4), [1, 1, -1, 1])
      >>> model(params, jnp.eye(4)).ravel().tolist()
      [2.0, 1.0, 0.0, 1.0]

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018,
      Theorem 3.
    """
    beta, alpha = _limits(capacities, impacts)
    units, signs = len(beta), checked_array("signs", signs, 1)
    if len(signs) % units:
        raise ValueError(f"the number of signs must be a multiple of the {units} units, but it is {len(signs)}")
    kernel = jnp.asarray(scipy.linalg.hadamard(units) / math.sqrt(units), beta.dtype) * beta[None]
    better = jnp.where((kernel * alpha[None]).sum(1) >= 0, 1, -1)
    diagonal = jnp.where(signs.reshape(-1, units).sum(0) > 0, better, 0).astype(kernel.dtype)
    return construct([diagonal[:, None] * kernel, alpha[:, None]])


def unit_wise_lower_bound(capacities: ArrayLike, impacts: ArrayLike, examples: int) -> jax.Array:
    """Shows that the unit-wise bound cannot be much improved.

    Σ_j α_j·β_j/(4·√(2n)), at most the Rademacher complexity of nets v·relu(Ux) with |v_j| ≤ α_j and ‖u_j‖ ≤ β_j.

    The sample holds each of the h basis vectors n/h times. Mark: restated, the constant derived.

    Args:
      capacities: The β_j. Their number h is a power of 2.
      impacts: The α_j.
      examples: n, a multiple of h.

    References:
      Neyshabur, Li, Bhojanapalli, LeCun, Srebro, Towards understanding the role of over-parametrization, 2018,
      Theorem 3.
    """
    beta, alpha = _limits(capacities, impacts)
    examples = whole_number("examples", examples, 1)
    if examples % len(beta):
        raise ValueError(f"examples must be a multiple of the {len(beta)} units, but it is {examples}")
    return (alpha * beta).sum() / (4 * math.sqrt(2 * examples))
