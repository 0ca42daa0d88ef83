"""Labels as people have them, turned into class indices, and the targets of a loss."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import as_array, as_numpy, as_targets, jit_in_jax, xp
from jaxbounds.margins._loss import checked_loss
from jaxbounds.network import Activation, Net, Shape

INVALID = -1
IGNORED = -100
"""The label of a position that does not count."""

Loss = Callable[[jax.Array, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Targets:
    """What a sample's outputs are judged by. With no field set, they are not judged.

    Attributes:
      indices: A classifier's class for each example, [n], or for each position of a sequence, [n, ...].
      values: What the user's `loss` is given.
      padding: `Padding.rows`, if there is any and norms are taken.
      refused: For traced labels, which cannot raise, a flag for each example that is set if they are a slip.
    """

    indices: Any = None
    values: Any = None
    padding: Any = None
    refused: Any = None
    loss: Loss | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def counted(self) -> Any:
        """For sequences, which of them have a position that counts; otherwise None."""
        if self.indices is None or self.indices.ndim == 1:
            return None
        return (self.indices != IGNORED).reshape(len(self.indices), -1).any(1)


def logits_shape(net: Net) -> Shape:
    """[classes], or [*positions, classes] for a model of sequences."""
    size = math.prod(net.output_shape)
    return (size,) if size == max(net.output_shape, default=1) else net.output_shape


def checked_targets(net: Net, y: Any, examples: int, loss: Loss | None = None, *, classes: bool = False) -> Targets:
    if loss is None:
        return Targets(None if y is None else _label_indices(net, y, examples))
    if y is None or not callable(loss):
        raise ValueError(
            "loss must be a function (outputs, targets) -> a number for each example, and needs the targets y"
        )
    if isinstance(y, Mapping) or (isinstance(y, tuple) and len({np.shape(part) for part in y}) > 1):
        raise ValueError("the targets y must be one array; join several along their last axis, and split them in loss")
    values = as_targets(y)
    if values.shape[:1] != (examples,) or values.dtype.kind in "OSUcmM":
        raise ValueError(
            f"y must hold real numbers for each of the {examples} examples, not {values.dtype}{list(values.shape)}"
        )
    indices = _label_indices(net, values, examples) if classes else None
    return Targets(indices, values, loss=checked_loss(net.output_shape, loss, values))


def _label_indices(net: Net, y: Any, examples: int) -> jax.Array:
    """Checks that the net is a classifier for these labels, and turns them into class indices."""
    require_signed_logit(net)
    y = as_labels(y)
    *positions, logits = logits_shape(net)
    if net.output_shape == (logits, 1) and logits > 1 and np.shape(y)[1:2] == (logits,):
        raise ValueError(
            f"outputs of shape {net.output_shape} may be {logits} classes, or a yes or no at {logits} positions. For "
            "classes, pass their indices. For positions, return two logits each: jnp.concatenate([0 * z, z], -1)."
        )
    return _sample_indices(y, (examples, *positions), logits)


def require_signed_logit(net: Net) -> None:
    last = net._graph.last_step.operation
    if logits_shape(net)[-1] == 1 and isinstance(last, Activation) and last.keeps_one_sign:
        raise ValueError(
            f"the model ends in a {last.name}, whose sign says nothing; trace a function that returns the logit"
        )


def as_labels(labels: Any) -> Any:
    if isinstance(labels, jax.core.Tracer):
        return labels
    labels = as_numpy(as_array(labels))
    if not (jnp.issubdtype(labels.dtype, np.number) or labels.dtype == bool):
        raise ValueError(f"labels must be numbers or booleans, not {labels.dtype}; map each class to its index")
    if labels.dtype.kind in "iu" and labels.dtype.itemsize > 2:
        # Narrowing to int32 would wrap a huge label round to a valid one.
        labels = np.where((labels < IGNORED) | (labels > 2**31 - 1), 2**31 - 1, labels).astype(np.int32)
    return labels


def class_indices(labels: jax.Array, batch_shape: tuple[int, ...], logits: int) -> jax.Array:
    """An int32 index for each example, or `INVALID`. One logit stands for two classes, the first also called −1."""
    classes = max(logits, 2)
    if labels.shape == (*batch_shape, classes):
        return _hot_index(labels.astype(np.float32))
    if labels.shape not in (batch_shape, (*batch_shape, 1)):
        raise ValueError(
            f"labels have shape {labels.shape}, but there are logits for {batch_shape} examples and {classes} classes: "
            f"pass one label an example, shape {batch_shape}, or one-hot rows, shape {(*batch_shape, classes)}. "
            "For regression, pass loss=."
        )
    numbers = labels.reshape(batch_shape).astype(np.float32)
    if logits == 1:
        numbers = xp.where(numbers == -1, 0, numbers)
    valid = (numbers >= 0) & (numbers < classes) & (numbers == xp.round(numbers))
    return xp.where(valid, numbers, INVALID).astype(np.int32)


def _hot_index(rows: jax.Array) -> jax.Array:
    """A one-hot row, smoothed or not, has one largest entry and equal others. Mixed labels name no class."""
    hot, cold, classes = rows.max(-1), rows.min(-1), rows.shape[-1]
    # Smoothing spreads its share over all classes or over the others, and may have been done in half precision.
    sums_to_one = xp.abs(hot + (classes - 1) * cold - 1) <= xp.where(cold == 0, 0, 1e-2)
    valid = sums_to_one & (cold >= 0) & ((rows == cold[..., None]).sum(-1) == classes - 1)
    return xp.where(valid, xp.argmax(rows, -1), INVALID).astype(np.int32)


@jit_in_jax("shape", "logits")
def _sample_indices(labels: jax.Array, shape: Shape, logits: int) -> jax.Array:
    """`class_indices` of a whole sample, which shows whether two classes are coded as ±1 or as 0 and 1."""
    if len(shape) > 1:
        indices = class_indices(labels, shape, logits)
        if labels.size != indices.size:
            return indices
        return xp.where(labels.reshape(shape).astype(np.float32) == IGNORED, IGNORED, indices)
    if logits > 2 or labels.size != shape[0]:
        return class_indices(labels, shape, logits)
    numbers = labels.astype(np.float32)
    # Beside 0 and 1, a label of −1 is no class: it often marks an unlabelled example.
    negative = xp.where((xp.abs(numbers) == 1).all(), 0, np.nan)
    return class_indices(xp.where(numbers == -1, negative, numbers), shape, logits)
