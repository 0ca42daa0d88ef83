"""`observe`: one pass over the data."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Params, as_numpy, filtered_jit, is_traced, to_device, xp
from jaxbounds.margins._accumulators import ACCUMULATORS, OF_EVERY_SAMPLE, Accumulator
from jaxbounds.margins._copies import marks_of
from jaxbounds.margins._door import checked_data
from jaxbounds.margins._labels import Loss, Targets, logits_shape
from jaxbounds.margins._loss import CheckedLoss
from jaxbounds.margins._pass import Plan, pass_status, plan_for, score_rows
from jaxbounds.margins._sample import Sample
from jaxbounds.network import Examples, Kernels, Leaves, Net, bind, match_reference


def observe(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    reference: Any = None,
    batch_size: int | None = None,
    gains: bool = False,
    loss: Loss | None = None,
    classes: bool = False,
) -> Sample:
    """Runs the network over a sample once, and keeps what rates and bounds need of it.

    The data goes through in chunks, in full precision. A NumPy or memory-mapped `x` stays on the host and is sent
    to the device chunk by chunk, unless the call is being traced.

    Args:
      x: The inputs, [n, ...], or a pytree of such arrays as in `trace`. For a bound, the independent training
        examples, never augmented copies.
      y: Class indices, as a vector or a column; one-hot rows, smoothed or not; for two classes also booleans or
        ±1. For logits [n, T, k], indices [n, T] with −100 at positions that do not count. With `loss`, its targets.
        None for no labels.
      reference: The reference that the unit-wise rate and bound will be given. No other function needs it here.
      batch_size: Examples in a chunk. By default up to 1,024, fewer if the activations are large.
      gains: Also make a backward pass, which measures how each example's margin depends on each layer's output. The
        rates with `measured=True`, `input_margins` and `all_layer_margins` need it.
      loss: For regression, a function `(outputs, targets)` that gives a number for each example of a batch.
      classes: With `loss`, says that its targets are class labels, so that the margins and the error are kept too.

    Returns:
      A `Sample`. A label that is no class, or weights, inputs or logits that are not finite, set its `status`.
      So does a difference between the net and the model itself, which is run on a few of the examples.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": 2 * jnp.eye(2)}, jnp.array([[1.0, 0.0], [0.0, 3.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> jb.observe(net, params, x, [0, 0]).margins.tolist()
      [2.0, -6.0]
    """
    x, targets = checked_data(net, x, y, loss, classes=classes, norms=True)
    if gains and y is None:
        raise ValueError("gains are those of the margin or the loss, so gains=True needs y")
    plan = plan_for(net, len(x), batch_size, gains=bool(gains))
    arguments = net, net._graph.layout.match(params), match_reference(net, reference), x, targets, plan
    is_known = not is_traced(arguments) and not (isinstance(targets.loss, CheckedLoss) and targets.loss.is_traced)
    return (_sample if is_known else _traced_sample)(*arguments)


def _sample(net: Net, leaves: Leaves, reference: Any, x: Examples, targets: Targets, plan: Plan) -> Sample:
    weights = bind(net, leaves)
    # Any formula may be given the sample later.
    base = None if reference is None else weights.reference(reference)
    return sample_of(weights, base, x, targets, plan, ACCUMULATORS, marks=marks_of(x))


_traced_sample = filtered_jit(_sample)


@np.errstate(all="ignore")
def sample_of(
    weights: Kernels,
    reference: Kernels | None,
    x: Examples,
    targets: Targets,
    plan: Plan,
    asked: Collection[Accumulator],
    earlier: Sample | None = None,
    marks: jax.Array | None = None,
) -> Sample:
    """`observe` for checked arguments, with the accumulators `asked`. An `earlier` sample of `x` lends its inputs'."""
    net, known = weights.net, dict[str, Any]()
    wanted = [each for each in (*OF_EVERY_SAMPLE, *asked) if each.applies(net._graph)]
    if earlier is not None:
        known = {each.name: as_numpy(earlier._totals[each.name]) for each in wanted if each.of_inputs}
    plan = plan._replace(accumulators=tuple(each for each in wanted if each.name not in known))
    scores, totals = score_rows(weights, x, targets, plan, reference)
    # A saturating activation can hide an infinite weight from the margins.
    margins, losses = jax.tree.map(lambda a: xp.where(weights.status == 0, a, np.nan), (scores.margins, scores.losses))
    sample = Sample(
        margins,
        losses,
        pass_status(weights, x, targets, scores, plan),
        targets.counted,
        targets.indices,
        marks,
        scores.slopes,
        known | totals,
        weights.fingerprint,
        np.uint32(0) if reference is None else reference.fingerprint,
        len(x),
        logits_shape(net)[-1],
        net._digest,
        np.float64 if all(a.dtype == np.float64 for a in (scores.witness, *jax.tree.leaves(x))) else np.float32,
    )
    return sample if weights.is_traced else to_device(sample, scores.witness.dtype)
