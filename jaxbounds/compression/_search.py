"""The search for the steps and ranks that give the least bound."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbounds._base import Bound, Params, progress_bar, whole_number
from jaxbounds._codec import (
    LARGEST_RANK,
    STEP_INDICES,
    Quantized,
    as_tree,
    decode,
    estimated_length,
    steps_length,
    write,
)
from jaxbounds.bounds import checked_choices, compression, occam_limit
from jaxbounds.compression._encode import Target, targets
from jaxbounds.compression._race import Race
from jaxbounds.extend import require_unseen
from jaxbounds.margins import Loss, checked_data, checked_loss_range
from jaxbounds.network import Net

_FINE = -16
_START_LEVELS = (8, 6, 4, 2, -2, -6)
_START_RANKS = (6, 12, None)
_DEAD_ZONES = (0.5, 0.65, 0.8)


class Compressed(NamedTuple):
    """What `compress` found.

    Attributes:
      data: The bytes.
      params: What they decode to. These are the parameters that the bound is about.
      bound: The result of `bounds.compression` for the bytes.
    """

    data: bytes
    params: Params
    bound: Bound

    def __repr__(self) -> str:
        return f"Compressed(data=<{len(self.data):,} bytes>, params=<tree>, bound=<below>)\n{self.bound!r}"


def compress(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    delta: float = 0.05,
    reference: Params | None = None,
    candidates: int = 1,
    trust_constants: bool = False,
    trust_reference: bool = False,
    trials: int = 200,
    batch_size: int | None = None,
    progress: bool = True,
    loss: Loss | None = None,
    loss_range: tuple[float, float] | None = None,
) -> Compressed:
    """Searches for each leaf's step, rank and rounding so that `bounds.compression` is least.

    It tries a grid of settings for all leaves together, and then improves one leaf at a time. Weights that already lie
    on a grid are first tried as they are. The search is free: the bound holds for all byte strings at once.

    Args:
      params: The trained parameters.
      x: The training inputs.
      y: Their labels.
      delta: As for `bounds.compression`.
      reference: Likewise. With the initial parameters, only what training changed is sent.
      candidates: Likewise.
      trust_constants: Likewise.
      trust_reference: Likewise, for a reference that equals `params`.
      trials: The most settings that the search may try on the data. A hopeless one sees only a part of it.
      batch_size: As for `observe`.
      progress: Show the trials made, on standard error.
      loss: For regression, as for `bounds.compression`.
      loss_range: Likewise.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.array([[1.1, 0.02], [-0.03, 0.9]])}, jnp.tile(jnp.eye(2), (500, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> data, decoded, bound = jb.compression.compress(net, params, x, x.argmax(1))
      >>> int(bound.terms["errors"]), bool(bound.value < 0.03)
      (0, True)
    """
    choice_bits = checked_choices(net, delta, candidates, trust_constants)
    leaves, trials = targets(net, params, reference), whole_number("trials", trials, 1)
    options: dict[str, Any] = {"batch_size": batch_size, "loss": loss, "loss_range": loss_range}
    checked_loss_range(y, loss, loss_range)
    x, labels = checked_data(net, x, y, loss)
    n = len(x) if labels.counted is None else max(1, int(labels.counted.sum()))
    race, whole = Race(net, x, labels, batch_size=batch_size, loss_range=loss_range), labels.counted is loss is None

    def errors_of(quantized: Sequence[Quantized], wins: Callable[[float], bool]) -> float | None:
        advance(1)
        arrays = [rounded.values(leaf.base) for leaf, rounded in zip(leaves, quantized, strict=True)]
        return race.errors(as_tree(net, arrays), wins)

    def limit(errors: float, bits: float) -> float:
        return occam_limit(min(n, round(errors)) if whole else float(errors), n, bits + choice_bits, delta)

    search = _Search(leaves, errors_of, limit)
    with progress_bar("Trials", trials, shown=progress) as advance:
        data = write(search.run(trials))
    options |= {"candidates": candidates, "trust_constants": trust_constants}
    # The search may round an honest change to nothing, so it is `params` that the reference is compared with.
    bound = compression(net, data, x, y, delta=delta, reference=reference, trust_reference=True, **options)
    if not trust_reference:
        require_unseen(net, params, reference, bound, x, y, loss=loss, loss_range=loss_range)
    return Compressed(data, decode(net, data, reference=reference), bound)


class _Setting(NamedTuple):
    """One leaf's. At `level` 0 its integers have a root mean square of about 1, and 4 levels more halve them."""

    level: int
    rank: int | None = None
    dead_zone: float = 0.5


_Plan = tuple[_Setting, ...]


class _Search:
    def __init__(
        self,
        leaves: list[Target],
        count_errors: Callable[[list[Quantized], Callable[[float], bool]], float | None],
        limit: Callable[[float, float], float],
    ) -> None:
        self._leaves, self._count_errors, self._limit = leaves, count_errors, limit
        self._lengths: dict[tuple[int, _Setting], float] = {}
        self._tried: set[_Plan] = set()
        self._trials_left = 0
        self._best: _Plan = ()
        # Bits break ties, which leads the search down from where every bound is 1.
        self._score = (math.inf, math.inf)

    def run(self, trials: int) -> list[Quantized]:
        self._trials_left = trials
        for plan in self._starts():
            self._try(plan)
        largest_first = sorted(range(len(self._leaves)), key=lambda index: -self._leaves[index].array.size)
        before = None
        while before != self._best:
            before = self._best
            for index in largest_first:
                for setting in _neighbours(self._leaves[index], self._best[index]):
                    self._try((*self._best[:index], setting, *self._best[index + 1 :]))
        return [self._quantize(index, setting) for index, setting in enumerate(self._best)]

    def _starts(self) -> Iterator[_Plan]:
        grids = [leaf.grid_index() for leaf in self._leaves]
        if any(grid is not None and leaf.array.any() for leaf, grid in zip(self._leaves, grids, strict=True)):
            pairs = zip(self._leaves, grids, strict=True)
            yield tuple(_Setting(_FINE if grid is None else grid - leaf.unit_index) for leaf, grid in pairs)
        # Vectors are tried finely too, since coarse batch statistics ruin a net whatever its kernels are.
        for fine_vectors, level, rank in itertools.product((False, True), _START_LEVELS, _START_RANKS):
            yield tuple(
                _Setting(_FINE)
                if fine_vectors and leaf.array.ndim < 2
                else _Setting(level, rank if rank and rank <= _paying_rank(leaf) else None)
                for leaf in self._leaves
            )

    def _quantize(self, index: int, setting: _Setting) -> Quantized:
        leaf = self._leaves[index]
        # Both factors take the root of the step.
        wanted = leaf.unit_index + setting.level if setting.rank is None else leaf.factor_index + 2 * setting.level
        for step_index in range(min(max(wanted, STEP_INDICES[0]), STEP_INDICES[-1]), STEP_INDICES.stop):
            if (rounded := leaf.quantize(step_index, setting.rank, setting.dead_zone)) is not None:
                return rounded
        raise ValueError(f"the weights of '{leaf.path}' are too large to be coded")

    def _try(self, plan: _Plan) -> None:
        if plan in self._tried or not self._trials_left:
            return
        self._tried.add(plan)
        quantized = list(itertools.starmap(self._quantize, enumerate(plan)))
        # A sign costs a bit, which rules out the longest plans before they are coded.
        signs = sum(int(np.count_nonzero(factor)) for leaf in quantized for factor in leaf.factors)
        if (self._limit(0, signs), signs) >= self._score:
            return
        for key, leaf in zip(enumerate(plan), quantized, strict=True):
            if key not in self._lengths:
                self._lengths[key] = estimated_length(leaf)
        bits = steps_length(quantized) + sum(self._lengths[key] for key in enumerate(plan))
        if (self._limit(0, bits), bits) >= self._score:
            return
        self._trials_left -= 1
        errors = self._count_errors(quantized, lambda errors: (self._limit(errors, bits), bits) < self._score)
        if errors is not None:
            self._best, self._score = plan, (self._limit(errors, bits), bits)


def _paying_rank(leaf: Target) -> int:
    """The largest rank at which the factors have fewer entries than the leaf."""
    if leaf.array.ndim < 2 or not leaf.array.size:
        return 0
    columns = leaf.array.shape[-1]
    return min(LARGEST_RANK, (leaf.array.size - 1) // (leaf.array.size // columns + columns))


def _neighbours(leaf: Target, setting: _Setting) -> Iterator[_Setting]:
    level, rank, _ = setting
    yield from (setting._replace(level=level + change) for change in (1, -1, 2, -2, 4, -4, 12))
    if leaf.array.ndim < 2:
        return
    yield from (setting._replace(dead_zone=zone, level=level + change) for zone in _DEAD_ZONES for change in (0, -1))
    most = _paying_rank(leaf)
    ranks = {most // 4, most // 2, most} if rank is None else {rank // 2, rank - 1, rank + 1, 3 * rank // 2}
    yield from (setting._replace(rank=other) for other in sorted(ranks) if 1 <= other <= most)
    yield setting._replace(rank=None)
