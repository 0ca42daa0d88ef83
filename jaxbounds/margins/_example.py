"""One example's way through the net: its margins, its loss, what each layer reads, and the gains."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbounds._base import UnsupportedError, as_float, log_norm, safe_log
from jaxbounds.margins._agreement import witness_of
from jaxbounds.margins._labels import IGNORED, INVALID, Targets, logits_shape, require_signed_logit
from jaxbounds.margins._operators import counted_mean, cross_entropy, margins_at, margins_to_runner_up
from jaxbounds.margins._padding import by_layer, rows_of
from jaxbounds.network import Examples, GraphLayer, Kernels, Net, as_rows, walk

UNDECIDED = -1


class Reads(NamedTuple):
    """For each layer a scale, and in its units the squared norms of all that it reads and of its largest patch."""

    scales: jax.Array
    wholes: jax.Array
    patches: jax.Array

    def log_norms(self, squares: jax.Array) -> jax.Array:
        return safe_log(self.scales) + safe_log(squares) / 2


class Slopes(NamedTuple):
    """Logarithms of what a backward pass measures. It differentiates the margin, or else the loss.

    Attributes:
      reads: The norm of each layer's input.
      layers: The norm of the gradient at each layer's output.
      input: That of the gradient at the input, or None for tokens.
    """

    reads: jax.Array
    layers: jax.Array
    input: jax.Array | None


class Scores(NamedTuple):
    """What a pass keeps of each example.

    Attributes:
      margins: One for each position, with NaN at those that do not count.
      sound: Whether its outputs and its loss are numbers.
      witness: A few of its outputs, to be compared with the model's own.
      classes: What it predicts.
    """

    margins: jax.Array | None
    losses: jax.Array | None
    sound: jax.Array
    witness: jax.Array
    slopes: Slopes | None
    classes: jax.Array | None


@jax.custom_vjp
def _tap(output: jax.Array, slot: jax.Array) -> jax.Array:
    """The identity. The "gradient" of `slot` is the norm of the output's, so that no gradient has to be kept."""
    return output


_tap.defvjp(
    lambda output, slot: (output, slot),
    lambda slot, gradient: (gradient, jnp.exp(log_norm(gradient)).astype(slot.dtype)),
)


def _forward(weights: Kernels, x: Examples, padding: Any, slots: jax.Array | None = None) -> tuple[jax.Array, Reads]:
    def through_layer(layer: GraphLayer, kernel: jax.Array, bias: Any, extra: Any, read: jax.Array) -> Any:
        output, read, (slot, padded) = layer.apply(kernel, bias, read), as_float(read), extra
        read = read if padded is None else layer.operator.without_rows(read, rows_of(layer, padded))
        reads = Reads(*(part.astype(output.dtype) for part in layer.operator.read_squares(read)))
        return output if slot is None else _tap(output, slot), reads

    options: dict[str, Any] = {"extras": (slots, by_layer(weights.net, padding)), "differentiated": slots is not None}
    logits, reads = walk(weights.net._graph, weights.values, x[None], through_layer, loops=True, **options)
    return as_float(logits).reshape(weights.net.output_shape), reads


def loss_of(net: Net, logits: jax.Array, targets: Targets) -> jax.Array:
    """One example's loss: the user's, or else the mean cross-entropy of its counted positions."""
    if targets.loss is None:
        counted = targets.indices != IGNORED
        each = cross_entropy(logits.reshape(logits_shape(net)), targets.indices)
        return jnp.where(counted, each, 0).sum() / jnp.maximum(counted.sum(), 1).astype(each.dtype)
    return as_float(targets.loss(net._graph.original.finish(logits)[None], targets.values[None])).reshape(())


def error_of(net: Net, logits: jax.Array, indices: jax.Array) -> jax.Array:
    """The share of one example's counted positions that are wrong. Ties and NaN are."""
    wrong = ~(margins_at(logits.reshape(logits_shape(net)), indices) > 0)
    return counted_mean(wrong.astype(logits.dtype), indices != IGNORED)


def classes_of(net: Net, logits: jax.Array) -> jax.Array:
    """The class at each position of a batch, or `UNDECIDED` for a tie or NaN."""
    require_signed_logit(net)
    logits = as_float(logits).reshape(len(logits), *logits_shape(net))
    best = (logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)).astype(jnp.int32)
    return jnp.where(margins_at(logits, best) > 0, best, UNDECIDED)


def _with_slopes(weights: Kernels, x: Examples, targets: Targets) -> tuple[jax.Array, Reads, Slopes]:
    graph, arrays = weights.net._graph, jax.tree.leaves(x)

    def objective(slots: jax.Array, moving: dict[int, jax.Array]) -> tuple[jax.Array, Any]:
        moved = graph.inputs.bundle([moving.get(*array) for array in enumerate(arrays)])
        logits, reads = _forward(weights, moved, targets.padding, slots)
        if targets.indices is None:
            return loss_of(weights.net, logits, targets), (logits, reads)
        counted = targets.indices != IGNORED
        margins = margins_to_runner_up(logits.reshape(logits_shape(weights.net)), targets.indices)
        share = 1 / jnp.maximum(counted.sum(), 1).astype(margins.dtype)
        return jnp.where(counted, margins * share, 0).sum(), (logits, reads)

    moving = {place: as_float(arrays[place]) for place in graph.continuous_inputs}
    try:
        gradient = jax.grad(objective, (0, 1), has_aux=True)
        (layers, inputs), (logits, reads) = gradient(jnp.zeros(len(graph.layers), weights.dtype), moving)
    except (ValueError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"gains cannot be measured, since JAX cannot differentiate the model: {reason}"
        ) from error
    whole = log_norm(jnp.concatenate([part.ravel() for part in inputs.values()])) if moving else None
    return logits, reads, Slopes(reads.log_norms(reads.wholes), safe_log(layers), whole)


def score_example(
    weights: Kernels, x: Examples, targets: Targets, *, gains: bool, classes: bool
) -> tuple[Scores, Reads]:
    """An example's scores, and what its layers read."""
    logits, reads, slopes = (
        _with_slopes(weights, x, targets) if gains else (*_forward(weights, x, targets.padding), None)
    )
    margins = losses = None
    sound = ~jnp.isnan(logits).any()
    if (indices := targets.indices) is not None:
        margins = margins_at(logits.reshape(logits_shape(weights.net)), indices)
        sound = ~(jnp.isnan(margins) & (indices >= 0)).any()
    if indices is not None or targets.loss is not None:
        losses = loss_of(weights.net, logits, targets)
    if targets.loss is not None and losses is not None:
        sound &= jnp.isfinite(losses) | (indices is not None and (indices == IGNORED).all())
    if indices is not None and losses is not None:
        losses = jnp.where((indices == INVALID).any() | (indices == IGNORED).all(), jnp.nan, losses)
    witness = witness_of(weights.net._graph.original.finish(logits))
    sound &= jnp.isfinite(as_rows(x[None])[0]).all()
    predicted = classes_of(weights.net, logits[None])[0] if classes else None
    return Scores(margins, losses, sound, witness, slopes, predicted), reads
