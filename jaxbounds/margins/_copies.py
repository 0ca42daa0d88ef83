"""Examples that stand twice: in one set, or in two sets that should have been drawn apart."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import rel_entr

from jaxbounds._base import Folded, as_numpy, even_size, fold, is_concrete, xp
from jaxbounds.network import Examples, entries_of, hashes_by_example, known_call

_CHUNK_ENTRIES, _TRACED_ENTRIES = 2**22, 2**16
_REMEMBERED = 4096
# Honest data is refused less often than this.
_CHANCE = 1e-3
_MOST_COPIES = 0.1
# Examples with as many copies are tested together, up to this number, so that the others cannot hide them.
_MOST_COPIES_APART = 32
# Two honest sets do not have the same counts of so many different examples.
_TELLING = 8


def marks_of(x: Examples, like: Examples | None = None) -> jax.Array:
    """A hash of each example, rounded to any half precision that other inputs, `like`, have.

    Two that are equal by chance only look like discrete data, which is allowed for.
    """
    if not is_concrete(x):
        return fold(lambda chunk, _: Folded(hashes_by_example(chunk)), x, _TRACED_ENTRIES // entries_of(x)).rows

    def rounded(array: Any, other: Any) -> Any:
        return array.astype(other.dtype) if other.dtype in (jnp.float16, jnp.bfloat16) else array

    def visit(chunk: Examples, _: Any) -> Folded:
        chunk = chunk if like is None else jax.tree.map(rounded, chunk, like)
        return Folded(known_call(hashes_by_example, (tuple(jax.tree.leaves(chunk)),)))

    with jax.ensure_compile_time_eval():
        return fold(visit, x, even_size(len(x), _CHUNK_ENTRIES // entries_of(x)), traced=False).rows


def some_marks(marks: jax.Array | None) -> jax.Array | None:
    """A fixed number of them, evenly spaced, or all and then zeros."""
    if marks is None or len(marks) <= _REMEMBERED:
        return None if marks is None else xp.pad(marks, (0, _REMEMBERED - len(marks)))
    return marks[(np.arange(_REMEMBERED) * len(marks) // _REMEMBERED).astype(np.int32)]


def shared_examples(seen: Any, fresh: Any) -> int:
    """How many of the `fresh` marks are among those `seen`, if that is more than chance explains; otherwise 0.

    If both sets were drawn alike, the copies of an example fall into either at random. So the copies within the sets
    tell how many examples both should hold, and Chernoff's bound how many they can.
    """
    seen, fresh = (marks[marks != 0] for marks in map(as_numpy, (seen, fresh)))
    _, which, copies = np.unique(np.concatenate([seen, fresh]), return_inverse=True, return_counts=True)
    in_seen, share = np.bincount(which[: len(seen)], minlength=len(copies)), len(seen) / len(which)
    in_both = (in_seen > 0) & (in_seen < copies)
    if not in_both.any() or len(copies) == 1:
        return 0
    # A slip puts too many repeated examples into both sets, and leaves too few single ones to the fresh set.
    happened = np.where(copies == 1, in_seen == 1, in_both)
    chances = np.where(copies == 1, share, 1 - share**copies - (1 - share) ** copies)
    groups = [copies > 1, *(copies == count for count in range(1, _MOST_COPIES_APART + 1))]
    surprises = [_surprise(happened[group], chances[group]) for group in groups if group.any()]
    are_one_set = (2 * in_seen == copies).all() and (len(copies) >= _TELLING or np.array_equal(seen, fresh))
    is_slip = are_one_set or max(surprises) > math.log(len(surprises) / _CHANCE)
    return int((copies - in_seen)[in_both].sum()) if is_slip else 0


def _surprise(happened: np.ndarray, chances: np.ndarray) -> float:
    """At most −ln of the probability that as many of these events happen."""
    found, expected = happened.mean(), chances.mean()
    return len(happened) * (rel_entr(found, expected) + rel_entr(1 - found, 1 - expected)) if found > expected else 0


def warn_of_copies(marks: Any) -> None:
    """Copied rows cannot be told from discrete data, which repeats by itself."""
    distinct = len(np.unique(as_numpy(marks)))
    if distinct < (1 - _MOST_COPIES) * len(marks):
        warnings.warn(
            f"the {len(marks):,} examples hold only {distinct:,} different inputs. If rows were copied or resampled, "
            "the bound does not hold: pass each original once. Independent draws that happen to repeat are fine.",
            stacklevel=3,
        )
