"""The door through which all labelled data comes in. It refuses the slips that would make an error look small."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_numpy, filtered_jit, is_concrete, take_rows, xp
from jaxbounds.margins._example import loss_of
from jaxbounds.margins._labels import IGNORED, INVALID, Loss, Targets, checked_targets, logits_shape
from jaxbounds.margins._padding import find_padding
from jaxbounds.network import Examples, Net, check_net

_TRIED = 16
_VOUCH = "say so with trust_labels=True, where you call trace, train or certify"
_UNSHIFTED = (
    "every label that counts equals its own input, so a model need only copy to be right. Labels are not shifted for "
    "you: for next-token prediction, pass tokens[:, :-1] with labels[:, 1:]. If the model is meant to reproduce its "
    f"input, {_VOUCH}."
)
_LABELLED_PADDING = (
    "positions that the model masks have labels, so padding would count in the error. Give the label -100 wherever a "
    f"position, or the token that it predicts, is padding. If those positions are meant to count, {_VOUCH}."
)
_PADDING_IN_LOSS = (
    "the loss reads outputs at positions that the model masks, so padding would count in it. Mark those positions in "
    f"the targets, and leave them out in the loss. If they are meant to count, {_VOUCH}."
)


def checked_examples(net: Net, x: Any) -> Examples:
    check_net(net)
    return net._graph.inputs.match(x)


def checked_data(
    net: Net, x: Any, y: Any, loss: Loss | None = None, *, classes: bool = False, norms: bool = False
) -> tuple[Examples, Targets]:
    """Checks inputs and labels against the net and each other. A traced slip is flagged, since it cannot raise.

    Args:
      net: The result of `trace`.
      x: The inputs.
      y: Their labels, the targets of `loss`, or None.
      loss: As for `observe`.
      classes: Likewise.
      norms: Whether norms of the inputs will be taken, for which the padding must be known.
    """
    x, graph = checked_examples(net, x), net._graph
    targets = checked_targets(net, y, len(x), loss, classes=classes)
    if y is not None and not graph.trusts_labels:
        targets = _refused(targets, repeats_inputs(x, jax.tree.leaves(targets)[0]), _UNSHIFTED)
    labelled = None if targets.counted is None else targets.indices != IGNORED
    if not (norms or (y is not None and graph.masks and graph.masks.shut)):
        return x, targets
    padding = find_padding(net, x, labelled)
    if padding.outputs is not None and labelled is not None:
        targets = _refused(targets, (labelled.reshape(len(x), -1) & padding.outputs).any(), _LABELLED_PADDING)
    elif padding.outputs is not None and loss is not None:
        with jax.ensure_compile_time_eval() if is_concrete((padding, targets)) else contextlib.nullcontext():
            rows = xp.argsort(-padding.outputs.sum(1))[:_TRIED]
            is_read = _loss_reads(net, padding.outputs[rows], jax.tree.map(lambda a: take_rows(a, rows), targets))
        targets = _refused(targets, is_read, _PADDING_IN_LOSS)
    return x, dataclasses.replace(targets, padding=padding.rows if norms else None)


@filtered_jit
def _loss_reads(net: Net, masked: jax.Array, targets: Targets) -> jax.Array:
    """Whether the loss of some example changes with its outputs at the masked positions."""
    outputs = jnp.sin(jnp.arange(math.prod(net.output_shape), dtype=jnp.float32)).reshape(logits_shape(net))

    def changes(masked: jax.Array, targets: Targets) -> jax.Array:
        both = jnp.stack([outputs, jnp.where(masked[:, None], -outputs, outputs)]).reshape(2, *net.output_shape)
        before, after = jax.vmap(lambda each: loss_of(net, each, targets))(both)
        return abs(after - before) > 0

    return jax.vmap(changes)(masked, targets).any()


def require_shifted(x: Any, labels: Any) -> None:
    """For a model that has not been traced."""
    _refused(Targets(), repeats_inputs(x, labels), _UNSHIFTED)


def repeats_inputs(x: Any, labels: Any) -> Any:
    """Whether an array of tokens, one-hot or not, holds every label that counts. Labels all alike are no sign of it."""
    known, found = is_concrete((x, labels)), np.False_
    for array in jax.tree.leaves(x) if labels.dtype.kind in "iu" else ():
        if labels.ndim > 1 and array.shape[:-1] == labels.shape and array.size > labels.size:
            rows = xp.asarray(as_numpy(array[:_TRIED]) if known else array[:_TRIED], np.float32)
            tokens = xp.where((rows.max(-1) == 1) & (abs(rows).sum(-1) == 1), rows.argmax(-1), INVALID)
            found = found | repeats_inputs(tokens, labels[:_TRIED])
        elif array.size == labels.size and (labels.ndim > 1 or array.dtype.kind in "iu"):
            ours, theirs = (xp.asarray(as_numpy(a) if known else a, np.float32).ravel() for a in (labels, array))
            ignored = ours == IGNORED
            differ = xp.where(ignored, np.inf, ours).min() < xp.where(ignored, -np.inf, ours).max()
            found = found | (differ & ((ours == theirs) | ignored).all())
    return found


def _refused(targets: Targets, is_slip: Any, message: str) -> Targets:
    if is_concrete(is_slip):
        if is_slip:
            raise ValueError(message)
        return targets
    earlier = jnp.zeros(len(jax.tree.leaves(targets)[0]), bool) if targets.refused is None else targets.refused
    return dataclasses.replace(targets, refused=earlier | is_slip)
