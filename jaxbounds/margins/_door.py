"""The door through which all labelled data comes in. It refuses the slips that would make an error look small."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxbounds._base import as_numpy, is_concrete, xp
from jaxbounds.margins._labels import IGNORED, INVALID, Loss, Targets, checked_targets
from jaxbounds.margins._padding import find_padding
from jaxbounds.network import Examples, Net, check_net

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


def checked_examples(net: Net, x: Any) -> Examples:
    check_net(net)
    return net._graph.inputs.match(x)


def checked_data(
    net: Net, x: Any, y: Any, loss: Loss | None = None, *, classes: bool = False, norms: bool = False
) -> tuple[Examples, Targets]:
    """Checks inputs and labels against the net and each other. A traced slip gives labels that are no class.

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
    is_sequence = targets.counted is not None
    if not (norms or (is_sequence and graph.masks and graph.masks.shut)):
        return x, targets
    labelled = targets.indices != IGNORED if is_sequence else None  # type: ignore[operator]
    if loss is not None and not is_sequence and graph.masks and graph.masks.shut:
        return x, targets  # The loss may read any output, masked or not.
    padding = find_padding(net, x, labelled)
    if labelled is not None and padding.outputs is not None:
        targets = _refused(targets, (labelled.reshape(len(x), -1) & padding.outputs).any(), _LABELLED_PADDING)
    return x, dataclasses.replace(targets, padding=padding.rows if norms else None)


def require_shifted(x: Any, labels: Any) -> None:
    """For a model that has not been traced."""
    _refused(Targets(), repeats_inputs(x, labels), _UNSHIFTED)


def repeats_inputs(x: Any, labels: Any) -> Any:
    """Whether an array of tokens holds every label that counts. Labels that are all alike are no sign of that."""
    known, found = is_concrete((x, labels)), np.False_
    for array in jax.tree.leaves(x):
        if labels.dtype.kind in "iu" and array.size == labels.size and (labels.ndim > 1 or array.dtype.kind in "iu"):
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
    if targets.indices is None:
        return targets
    return dataclasses.replace(targets, indices=xp.where(is_slip, INVALID, targets.indices))
