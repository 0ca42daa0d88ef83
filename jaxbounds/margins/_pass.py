"""The pass over the data: one fold, whose body is one compiled program."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxbounds._base import (
    WHOLE,
    Folded,
    Status,
    even_size,
    filtered_jit,
    filtered_shapes,
    flag,
    fold,
    is_traced,
    log_sum,
    to_host,
    whole_number,
    xp,
)
from jaxbounds.margins._accumulators import ACTIVATIONS, PATCHES, REFERENCE_HIDDEN, Accumulator, input_figures, merged
from jaxbounds.margins._agreement import is_misread, pairs_for
from jaxbounds.margins._example import UNDECIDED, Reads, Scores, score_example
from jaxbounds.margins._labels import IGNORED, INVALID, Targets
from jaxbounds.network import Examples, Kernels, Net, entries_of
from jaxbounds.tracing import with_plain_convolutions

_CHUNK_ENTRIES = (2**22, 2**24)
# A backward pass keeps about a third of what the nodes give.
_KEPT_ENTRIES = 2**28
_LARGEST_CHUNK = 1024
# Each call takes its scratch memory from the system anew, which for a large model adds a quarter to one chunk's time.
_LARGE_MODEL, _MOST_TURNS = 2**24, 16
# NumPy takes the norms of so many entries sooner than a program for them is compiled.
_MOST_ENTRIES_FOR_THE_HOST = 2**20


class Plan(NamedTuple):
    """How a pass is made. It is static.

    Attributes:
      chunk: The examples that go through a device at once.
      pairs: How many pairs of examples are compared with the model itself.
      gains: Whether to make a backward pass too.
      classes: Whether to keep the predicted classes.
      accumulators: What is gathered.
      mesh: The devices that share the examples.
      turns: How many chunks one call of the program takes, one after another.
    """

    chunk: int
    pairs: int
    gains: bool = False
    classes: bool = False
    accumulators: tuple[Accumulator, ...] = ()
    mesh: Mesh | None = None
    turns: int = 1


def largest_chunk(net: Net, batch_size: int | None, *, gains: bool = False) -> int:
    if batch_size is not None:
        return whole_number("batch_size", batch_size, 1)
    kept = sum(math.prod(node.shape) for node in net._graph.nodes) if gains else 1
    # Each chunk reads all the weights, so a large model needs large chunks.
    entries = np.clip(sum(layer.parameter_count for layer in net._graph.layers) // 4, *_CHUNK_ENTRIES)
    return max(1, min(int(entries) // net._graph.widest, _KEPT_ENTRIES // kept, _LARGEST_CHUNK))


def plan_for(net: Net, examples: int, batch_size: int | None, *, gains: bool = False, mesh: Mesh | None = None) -> Plan:
    share = math.ceil(examples / (mesh.size if mesh else 1))
    is_large = mesh is None and sum(layer.parameter_count for layer in net._graph.layers) > _LARGE_MODEL
    largest = largest_chunk(net, batch_size, gains=gains)
    of_call = even_size(share, largest * (_MOST_TURNS if is_large else 1))
    chunk = even_size(of_call, largest)
    return Plan(chunk, pairs_for(examples), gains, mesh=mesh, turns=math.ceil(of_call / chunk))


@filtered_jit
def _score_chunk(
    weights: Kernels, x: Examples, targets: Targets, gains: bool, classes: bool, norms: bool, turns: int = 1
) -> Any:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score(weights: Kernels, x: Examples, targets: Targets) -> tuple[Scores, Reads]:
        each = jax.vmap(functools.partial(score_example, weights, gains=gains, classes=classes))
        return (with_plain_convolutions(each) if gains else each)(x, targets)

    def visit(chunk: tuple[Examples, Targets], _: Any) -> Folded:
        scores, reads = score(weights, *chunk)
        return Folded((scores, reads if norms else None))

    return fold(visit, (x, targets), len(x) // turns, traced=True).rows


def _layer_figures(reads: Reads, counted: jax.Array) -> dict[str, jax.Array]:
    """Outside the program if they are known, since its logarithms would take a third of its compilation."""
    reads, counted = (reads, counted) if is_traced(reads) else to_host((reads, counted))
    wholes, patches = (xp.where(counted[:, None], reads.log_norms(part), -np.inf) for part in reads[1:])
    return {ACTIVATIONS.name: log_sum(wholes, 0, power=2), PATCHES.name: patches.max(0)}


_compiled_input_figures = filtered_jit(input_figures)


def _undefined(*arguments: Any) -> Any:
    """What `_score_chunk` gives for weights that are not finite, with nothing compiled or run."""
    fills = {"f": np.nan, "i": UNDECIDED, "b": False}
    return jax.tree.map(
        lambda k: np.full(k.shape, fills[k.dtype.kind], k.dtype), filtered_shapes(_score_chunk, *arguments)
    )


def score_rows(
    weights: Kernels, x: Examples, targets: Targets, plan: Plan, reference: Kernels | None = None
) -> tuple[Scores, dict[str, jax.Array]]:
    """Each example's scores, and the plan's figures by name. Unless the call is traced, they are NumPy's."""
    of_inputs = tuple(each for each in plan.accumulators if each.of_inputs)
    summed = {each.name for each in plan.accumulators if each.power is None}
    is_small = len(x) * entries_of(x) <= _MOST_ENTRIES_FOR_THE_HOST and plan.mesh is None
    score, turns = _scorer(weights, plan.mesh), 1 if weights.is_traced else plan.turns
    at_reference = reference and REFERENCE_HIDDEN in plan.accumulators and _scorer(reference, plan.mesh)

    def visit(chunk: tuple[Examples, Targets], counted: jax.Array) -> Folded:
        x, targets = chunk
        x = x if is_small else jax.device_put(x)
        counted = counted if targets.counted is None else counted & targets.counted
        scores, reads = score(x, targets, plan.gains, plan.classes, ACTIVATIONS in plan.accumulators, turns)
        figures = input_figures if is_small else _compiled_input_figures
        found = figures(of_inputs, x, counted, targets.padding) if of_inputs else {}
        found |= _layer_figures(reads, counted) if reads else {}
        if at_reference:
            reads = at_reference(x, targets, False, False, True, turns)[1]
            found[REFERENCE_HIDDEN.name] = _layer_figures(reads, counted)[ACTIVATIONS.name]
        return Folded(scores, {name: found.pop(name) for name in summed}, found)

    scores, sums, parts = fold(visit, (x, targets), plan.chunk * turns, traced=weights.is_traced, mesh=plan.mesh)
    return scores, sums | merged([each for each in plan.accumulators if each.name in parts], parts)


def _scorer(weights: Kernels, mesh: Mesh | None) -> Callable[..., Any]:
    """`_score_chunk` with these weights, which go to the devices once for all chunks."""
    arrays = dataclasses.replace(weights, leaves=None)
    if weights.is_traced:
        return functools.partial(_score_chunk, arrays)
    if weights.status:
        return functools.partial(_undefined, arrays)
    return functools.partial(_score_chunk, jax.device_put(arrays, mesh and NamedSharding(mesh, WHOLE)))


def pass_status(weights: Kernels, x: Examples, targets: Targets, scores: Scores, plan: Plan) -> jax.Array:
    """What is wrong with the weights, the outputs or the labels, or with the net's reading of the model."""
    status = xp.where(weights.status != 0, weights.status, flag(~scores.sound.all(), Status.NONFINITE_OUTPUTS))
    if weights.is_traced or not status:
        misread = is_misread(weights.net, weights.leaves, x, scores.witness, plan.pairs)  # type: ignore[arg-type]
        status = status | flag(misread & (status == 0), Status.MISREAD)
    status = status if targets.refused is None else status | flag(targets.refused.any(), Status.BAD_LABEL)
    if targets.indices is None:
        return status
    return status | flag((targets.indices == INVALID).any() | (targets.indices == IGNORED).all(), Status.BAD_LABEL)
