"""Norms and singular values of a convolution, from the blocks that a plan describes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base import any_in_jax, even_size, xp
from jaxbounds.linalg._conv._plan import AxisPlan, distinct_frequencies
from jaxbounds.linalg._conv._squaring import norm_ceilings
from jaxbounds.linalg._host import host_norm
from jaxbounds.linalg._lanczos import top_eigenpair
from jaxbounds.linalg._loops import scan
from jaxbounds.linalg._powers import top_by_squaring
from jaxbounds.linalg._products import einsum, gram
from jaxbounds.linalg._singular_values import singular_values
from jaxbounds.linalg._spectral_norm import matrix_seed, spectral_norm
from jaxbounds.linalg._spectral_norm_upper import checked_norm, spectral_norm_upper

# Relative errors of the squared norm: a first look at every block, then a close one at those that may be the largest.
_TOLERANCES = (0.3, 1e-3)
_ENTRIES_IN_CACHE = 2**18
_ENTRIES_IN_MEMORY = 2**22
_ENTRIES_ON_ACCELERATORS = 2**25


class Blocks:
    """A kernel's matrices, one for each group and distinct frequency. They are numbered, and built on demand.

    They are NumPy's arrays if the kernel is.
    """

    def __init__(self, kernel: Any, plan: Sequence[AxisPlan], groups: int) -> None:
        self.plan = plan
        self.groups = groups
        self.frequencies, self.stand_ins = distinct_frequencies(plan)
        self.count = len(self.frequencies) * groups
        inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
        self.weights = xp.moveaxis(kernel.reshape(-1, inputs, groups, outputs), 2, 0)
        self.rows = inputs * math.prod(axis.shape[0] for axis in plan)
        self.columns = outputs * math.prod(axis.shape[1] for axis in plan)
        self.parts = 1 if all(axis.is_real for axis in plan) else 2
        self.entries = self.parts * self.rows * self.columns
        self.is_on_host = not any_in_jax([kernel])
        self.factor = math.prod(axis.factor for axis in plan)

    def patterns(self, frequencies: Any) -> Any:
        """What each tap's weights are multiplied by at these frequencies: (count, parts, taps, *positions)."""
        numpy, real = np if self.is_on_host else jnp, self.weights.dtype
        dtype = real if self.parts == 1 else np.result_type(real, np.complex64)
        pattern = numpy.ones((len(frequencies), 1, 1, 1), dtype)
        for axis, steps in zip(self.plan, self.frequencies.T.astype(np.int32), strict=True):
            phases = _rows(axis.phases.astype(dtype), _rows(steps, frequencies))
            carried = numpy.arange(axis.shape[0], dtype=np.int32)[None, :, None] == axis.rows[:, None].astype(np.int32)
            own = numpy.where(carried[None], phases[:, :, None], 0)
            # A Kronecker product for each frequency.
            shape = len(pattern), *np.multiply(pattern.shape[1:], own.shape[1:])
            pattern = (pattern[:, :, None, :, None, :, None] * own[:, None, :, None, :, None, :]).reshape(shape)
        return numpy.stack([pattern.real, pattern.imag][: self.parts], axis=1)

    def build(self, indices: Any) -> Any:
        """Each block's real part, and its imaginary part if any block has one: (count, parts, rows, columns)."""
        if self.groups == 1:
            blocks = einsum("bztrc,tio->bzrico", self.patterns(indices), self.weights[0])
        else:
            frequencies, groups = divmod(indices, self.groups)
            blocks = einsum("bztrc,btio->bzrico", self.patterns(frequencies), _rows(self.weights, groups))
        return blocks.reshape(-1, self.parts, self.rows, self.columns)

    def build_real(self, indices: Any) -> Any:
        """Real matrices with the blocks' singular values, each `parts` times."""
        blocks = self.build(indices)
        real, imaginary = blocks[:, 0], blocks[:, -1]
        return real if self.parts == 1 else xp.block([[real, -imaginary], [imaginary, real]])

    def one(self, index: Any = 0) -> Any:
        return self.build_real(xp.asarray(index, np.int32)[None])[0]

    def norm_at(self, index: Any) -> jax.Array:
        """The differentiable norm that one block implies."""
        return self.factor * spectral_norm(self.one(index))


def estimate_largest(blocks: Blocks) -> tuple[jax.Array, jax.Array]:
    """The largest of the blocks' norms, from below, and that block's number."""
    if min(blocks.rows, blocks.columns) == 1:
        norms = _vector_norms(blocks)
    elif blocks.is_on_host:
        norms = np.array([host_norm(blocks.one(index)) for index in range(blocks.count)])
    elif blocks.count == 1:
        norms = blocks.norm_at(0)[None]
    else:
        norms = _by_platform(functools.partial(_screened_norms, blocks), _squared_norms, blocks)
    return norms.max(), norms.argmax().astype(np.int32)


def bound_largest(blocks: Blocks, proved: bool) -> tuple[jax.Array, jax.Array]:
    """An upper bound on the convolution's norm, and the number of the block that sets it."""
    eps = float(jnp.finfo(blocks.weights.dtype).eps)
    if min(blocks.rows, blocks.columns) == 1:
        norms = _vector_norms(blocks) * (1 + (blocks.entries + 2) * eps)
    elif blocks.count == 1 and blocks.is_on_host:
        norms = np.array([host_norm(blocks.one(), upper=True, proved=proved)])
    elif blocks.count == 1:
        norms = spectral_norm_upper(blocks.one(), proved=proved)[None]
    else:
        by_squaring = functools.partial(checked_norm, proved=proved, always_squared=True)
        checked = functools.partial(_of_every_block, functools.partial(spectral_norm_upper, proved=True))
        norms = _by_platform(functools.partial(checked if proved else _ceilings, blocks), by_squaring, blocks)

    # A block's entry is a rounded sum over taps, which may cancel; so its error is relative to the taps' own sizes.
    tap_sizes = xp.sqrt(xp.sum(blocks.weights**2, axis=(-2, -1)))
    if proved:
        tap_sizes *= 1 + math.prod(blocks.weights.shape[-2:]) * eps
    roundings = tap_sizes.shape[-1] + 4 * len(blocks.plan)
    stretch = math.prod(axis.tap_gain for axis in blocks.plan)
    allowance = roundings * eps * stretch * tap_sizes.sum(-1).max()
    return blocks.factor * (1 + 4 * eps) * (norms.max() + allowance), norms.argmax().astype(np.int32)


def all_singular_values(blocks: Blocks) -> jax.Array:
    """The singular values of the blocks at every frequency, in no order."""
    values = _of_every_block(singular_values, blocks)[:, :: blocks.parts]
    return values.reshape(len(blocks.frequencies), -1)[blocks.stand_ins].ravel()


def _of_every_block(
    function: Callable[[jax.Array], jax.Array], blocks: Blocks, entries: int = _ENTRIES_IN_MEMORY
) -> jax.Array:
    """A function of real matrices, on as many blocks at a time as have these entries."""
    chunks = _chunks(blocks.count, entries // (blocks.parts * blocks.entries))
    values = lax.map(lambda indices: function(blocks.build_real(indices)), chunks)
    return values.reshape(chunks.size, *values.shape[2:])[: blocks.count]


def _rows(table: Any, indices: Any) -> Any:
    return xp.take(table, indices, axis=0, mode="clip")


def _chunks(count: int, most: int) -> np.ndarray:
    """The numbers below `count`, in equal rows of at most `most`. The last is repeated to fill them."""
    size = even_size(count, most)
    return np.minimum(np.arange(count + -count % size, dtype=np.int32), count - 1).reshape(-1, size)


def _in_cache(blocks: Blocks) -> np.ndarray:
    return _chunks(blocks.count, _ENTRIES_IN_CACHE // blocks.entries)


def _by_platform(searching: Callable[[], Any], of_matrices: Callable[[jax.Array], Any], blocks: Blocks) -> jax.Array:
    """A CPU drops the blocks that cannot be the largest. An accelerator squares them all, and so never waits."""
    if blocks.is_on_host:
        return searching()
    return lax.platform_dependent(
        cpu=searching, default=lambda: _of_every_block(of_matrices, blocks, _ENTRIES_ON_ACCELERATORS)
    )


def _squared_norms(matrices: jax.Array) -> jax.Array:
    return jnp.sqrt(top_by_squaring(gram(matrices), _TOLERANCES[-1])[0])


def _ceilings(blocks: Blocks) -> jax.Array:
    """Upper bounds on the blocks' norms, tight for the largest."""

    def visit(largest: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        ceilings = norm_ceilings(blocks.build(indices), largest)
        return xp.maximum(largest, ceilings.max()), ceilings

    return scan(visit, xp.zeros_like(blocks.weights, shape=()), _in_cache(blocks)).ravel()[: blocks.count]


def _vector_norms(blocks: Blocks) -> Any:
    def lengths(weights: jax.Array, frequencies: jax.Array) -> tuple[jax.Array, jax.Array]:
        entries = einsum("bztrc,gtio->bzrciog", blocks.patterns(frequencies), weights)
        return weights, xp.sqrt(xp.sum(entries**2, axis=(1, 2, 3, 4, 5)))

    chunks = _chunks(len(blocks.frequencies), _ENTRIES_IN_MEMORY // (blocks.entries * max(blocks.weights.shape[:2])))
    return scan(lengths, blocks.weights, chunks).ravel()[: blocks.count]


def _screened_norms(blocks: Blocks) -> jax.Array:
    """Estimates of the blocks' norms, accurate for the largest and rough for those that cannot be."""
    width = _in_cache(blocks).shape[1]
    dtype = blocks.weights.dtype
    seed = matrix_seed(blocks.weights.reshape(-1, blocks.weights.shape[-1]))
    State = tuple[jax.Array, jax.Array]

    def refine(state: State, tolerance: jax.Array) -> tuple[State, None]:
        squares, ceilings = state
        in_doubt = ceilings >= jnp.max(squares)
        queue = jnp.argsort(~in_doubt).astype(jnp.int32)

        def visit(turn: jax.Array, squares: jax.Array) -> jax.Array:
            indices = lax.dynamic_slice_in_dim(queue, turn * width, width)
            seeds = seed + indices.astype(jnp.uint32)
            return squares.at[indices].max(_top_squares(blocks.build(indices), seeds, tolerance))

        squares = lax.fori_loop(0, (jnp.sum(in_doubt) + width - 1) // width, visit, squares)
        return (squares, squares * (1 + tolerance)), None

    start = jnp.zeros(blocks.count, dtype), jnp.full(blocks.count, jnp.inf, dtype)
    (squares, _), _ = lax.scan(refine, start, jnp.array(_TOLERANCES, dtype))
    return jnp.sqrt(squares)


def _top_squares(blocks: jax.Array, seeds: jax.Array, tolerance: jax.Array) -> jax.Array:
    """The squared norms of (count, parts, rows, columns), in real arithmetic."""
    # Lanczos runs on the shorter side.
    blocks = blocks if blocks.shape[-2] >= blocks.shape[-1] else blocks.mT
    count, parts, rows, columns = blocks.shape
    stacked = blocks.reshape(count, parts * rows, columns)

    def times_i(vectors: jax.Array) -> jax.Array:
        return jnp.stack([-vectors[:, 1], vectors[:, 0]], axis=1)

    def matvec(x: jax.Array) -> jax.Array:
        x = x.reshape(count, parts, columns)
        y = einsum("bzc,bkc->bzk", x, stacked)
        if parts == 2:
            y = y[..., :rows] + times_i(y[..., rows:])
            y = jnp.concatenate([y, -times_i(y)], axis=-1)
        return einsum("bzk,bkc->bzc", y, stacked).reshape(count, -1)

    # A traced tolerance lets one compiled search serve every round.
    return top_eigenpair(matvec, parts * columns, blocks.dtype, tolerance=cast(float, tolerance), seed=seeds)[0]
