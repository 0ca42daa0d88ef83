"""Where to cut a spectrum, and the singular vectors before the cut."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxbounds.linalg._decompose import gram_eigenpairs, svd_of_tall
from jaxbounds.linalg._matrices import over_batch, rescale
from jaxbounds.linalg._products import gram, matmul

# Going through W·Wᵀ multiplies the error at a singular value σ by σ₁/σ. Past this factor, an SVD is used.
MOST_LOSS = 32
_RANGES = {"rank": "an integer of at least 0", "energy": "a share between 0 and 1", "threshold": "at least 0"}


class Cut(NamedTuple):
    """`kind` is "rank", "energy" or "threshold". Only a rank can be a plain number, and it is then static."""

    kind: str
    amount: Any

    @property
    def is_valid(self) -> Any:
        return (self.amount >= 0) & (self.amount <= 1) if self.kind == "energy" else self.amount >= 0

    def rank(self, values: jax.Array) -> jax.Array:
        """How many of these descending singular values stay."""
        amount = jnp.broadcast_to(self.amount, values.shape[:-1])
        if self.kind == "rank":
            return jnp.clip(amount.astype(jnp.int32), 0, values.shape[-1])
        amount = amount.astype(values.dtype)
        if self.kind == "threshold":
            return jnp.sum(values > amount[..., None], -1, jnp.int32)
        relative = values / jnp.where(values[..., :1] > 0, values[..., :1], 1)
        tails = lax.cumsum(jnp.square(relative), values.ndim - 1, reverse=True)
        # The slack lets a share that is met exactly count as met.
        return jnp.sum(tails > (1 - amount[..., None]) * (1 + 4e-6) * tails[..., :1], -1, jnp.int32)


def given_option(rank: Any, energy: Any, threshold: Any) -> tuple[str, Any]:
    given = [(kind, value) for kind, value in zip(_RANGES, (rank, energy, threshold), strict=True) if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of rank, energy and threshold; got {[kind for kind, _ in given]}")
    return given[0]


def checked_cut(kind: str, amount: Any) -> Cut:
    """An amount that is out of range raises here, unless it is traced."""
    traced = isinstance(amount, jax.core.Tracer)
    array = amount if traced else np.asarray(amount)
    is_number = jnp.issubdtype(array.dtype, jnp.integer) or (
        kind != "rank" and jnp.issubdtype(array.dtype, jnp.floating)
    )
    if not is_number or not (traced or np.all(Cut(kind, array).is_valid)):
        raise ValueError(f"{kind} must be {_RANGES[kind]}, not {amount!r}")
    if kind == "rank" and isinstance(amount, numbers.Integral):
        return Cut(kind, min(int(amount), 2**31 - 1))
    return Cut(kind, array)


def leading_basis(w: jax.Array, cut: Cut, *, steep: bool = False) -> tuple[jax.Array, jax.Array]:
    """The left singular vectors of wide matrices before the cut, and their number.

    Unless the rank is static, there are as many columns as rows, and those after the cut are zero. A `steep`
    spectrum goes straight to the SVD.
    """
    entries, scale = rescale(w)
    fixed, scale = lax.stop_gradient((entries, scale))

    def rank_of(values: jax.Array) -> jax.Array:
        if cut.kind == "threshold":
            values = values * scale[..., None]
        return cut.rank(values)

    vectors, values = over_batch(_by_svd if steep else _by_gram)(fixed)
    if not steep:
        rank, size = rank_of(values), values.shape[-1]
        if cut.kind == "rank":
            deepest = jnp.where(rank == size, 0, jnp.maximum(rank - 1, 0))
        else:
            deepest = jnp.minimum(rank, size - 1)
        inexact = jnp.take_along_axis(values, deepest[..., None], -1) * MOST_LOSS < values[..., :1]
        vectors, values = lax.cond(any_in_batch(inexact), lambda: over_batch(_by_svd)(fixed), lambda: (vectors, values))

    rank = rank_of(values)
    kept = (lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1) < rank[..., None]).astype(w.dtype)
    basis = _following(entries, vectors, values, kept)
    basis = basis[..., : cut.amount] if isinstance(cut.amount, int) else basis * kept[..., None, :]
    valid = jnp.broadcast_to(cut.is_valid, scale.shape) & ~jnp.isnan(scale)
    return jnp.where(valid[..., None, None], basis, jnp.nan), jnp.where(valid, rank, -1)


def _by_gram(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    squares, vectors = gram_eigenpairs(gram(w))
    return vectors, jnp.sqrt(squares)


def _by_svd(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, values, vectors = svd_of_tall(w.mT)
    return vectors.mT, values


@custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """`any`, also over axes that `vmap` adds, so that a `cond` on it still runs one branch only."""
    return flags.any()


@any_in_batch.def_vmap
def _(axis_size: int, in_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False


@jax.custom_jvp
def _following(w: jax.Array, vectors: jax.Array, values: jax.Array, kept: jax.Array) -> jax.Array:
    """`vectors`, with a derivative in `w` that turns the kept ones towards the dropped ones only.

    Turning within either group leaves the truncation as it is, and is what divides by zero at repeated values.
    """
    return vectors


@_following.defjvp
def _following_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    w, vectors, values, kept = primals
    half = matmul(matmul(vectors.mT, tangents[0]), matmul(vectors.mT, w).mT)
    ours, theirs = values[..., None, :], values[..., :, None]
    # A tie across the cut has no derivative; the choice made between the tied vectors is held.
    apart = ours - theirs > MOST_LOSS * jnp.finfo(w.dtype).eps * values[..., :1, None]
    crossing = kept[..., None, :] * (1 - kept[..., :, None])
    weights = jnp.where(apart, crossing / jnp.where(apart, (ours - theirs) * (ours + theirs), 1), 0)
    return _following(*primals), matmul(vectors, weights * (half + half.mT))
