"""What a net predicts on inputs without labels, and how often two nets differ."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbounds._base import (
    Claim,
    Estimate,
    Folded,
    Params,
    UnsupportedError,
    as_float,
    even_size,
    filtered_jit,
    fold,
    is_traced,
    on_host_if_known,
    precise,
    to_device,
    xp,
)
from jaxbounds.margins._door import checked_data, checked_examples
from jaxbounds.margins._example import UNDECIDED, classes_of
from jaxbounds.margins._labels import Targets, logits_shape
from jaxbounds.margins._operators import counted_mean
from jaxbounds.margins._padding import find_padding
from jaxbounds.margins._pass import Plan, pass_status, plan_for, score_rows
from jaxbounds.network import Examples, Leaves, Net, bind, entries_of

_BLOCK_ENTRIES = 2**23


@np.errstate(all="ignore")
def _classes(net: Net, leaves: Leaves, x: Examples, plan: Plan) -> tuple[Any, jax.Array]:
    weights = bind(net, leaves)
    scores = score_rows(weights, x, Targets(), plan)[0]
    return scores.classes, pass_status(weights, x, Targets(), scores, plan)


_traced_classes = filtered_jit(_classes)


@filtered_jit
def _noisy_classes(net: Net, mean: Leaves, scale: Leaves, groups: Examples, keys: jax.Array) -> jax.Array:
    moving = [place for place, leaf in enumerate(mean.arrays) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    (centre, unravel), spread = (ravel_pytree([as_float(each.arrays[i]) for i in moving]) for each in (mean, scale))

    def one(draw: tuple[Examples, jax.Array]) -> jax.Array:
        noise = spread[0].astype(centre.dtype) * jax.random.normal(draw[1], centre.shape, centre.dtype)
        arrays = dict(enumerate(mean.arrays)) | dict(zip(moving, unravel(centre + noise), strict=True))
        return classes_of(net, net._graph.logits(net._graph.compute_weights(Leaves(tuple(arrays.values()))), draw[0]))

    return lax.map(one, (groups, keys))


def predictions(net: Net, params: Params, x: Any, *, batch_size: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Gives the class that the net predicts at each position, or −1 for a tie, and the status of `observe`."""
    x, leaves = checked_examples(net, x), net._graph.layout.match(params)
    arguments = net, leaves, x, plan_for(net, len(x), batch_size)._replace(classes=True)
    return _traced_classes(*arguments) if is_traced(arguments) else to_device(_classes(*arguments))


def noisy_predictions(net: Net, mean: Params, scale: Params, x: Any, rows: np.ndarray, key: jax.Array) -> np.ndarray:
    """Gives the classes, as `predictions` does, of a net whose weights are drawn from N(mean, scale²), on the host.

    `rows` holds indices of examples, [draws, examples in a draw]. Each of its rows gets weights of its own.
    """
    return over_draws(net, mean, scale, x, rows, key, lambda classes, _: classes)


def over_draws(
    net: Net, mean: Params, scale: Params, x: Any, rows: np.ndarray, key: jax.Array, kept: Callable[[Any, Any], Any]
) -> np.ndarray:
    """`kept(classes, rows)` of `noisy_predictions`, a block of draws at a time."""
    x, (mean, scale) = checked_examples(net, x), map(net._graph.layout.match, (mean, scale))
    mean, scale = jax.device_put((mean, scale))
    size = even_size(
        len(rows), _BLOCK_ENTRIES // (rows.shape[1] * max(entries_of(x), math.prod(logits_shape(net)[:-1])))
    )
    keys = jax.random.split(key, len(rows))

    def visit(draws: np.ndarray, _: Any) -> Folded:
        return Folded(kept(np.asarray(_noisy_classes(net, mean, scale, x[rows[draws]], keys[draws])), rows[draws]))

    return fold(visit, np.arange(len(rows)), size).rows


def class_labels(net: Net, x: Any, y: Any) -> np.ndarray:
    """Checks labels against the net and the inputs. Gives class indices: −100 where none counts, −1 for no class."""
    if y is None:
        raise ValueError("this needs the labels y")
    return np.asarray(checked_data(net, x, y)[1].indices)


def unmasked(net: Net, x: Any) -> Any:
    """For a model of sequences, the output positions that it does not mask; None if that is all of them."""
    graph = net._graph
    masked = find_padding(net, checked_examples(net, x)).outputs if graph.masks and graph.masks.shut else None
    return None if masked is None else ~masked


def differing_shares(ours: Any, theirs: Any, counted: Any) -> jax.Array:
    """For each example, the share of its `counted` positions at which two nets differ; NaN if it has none."""
    differs = precise(((ours != theirs) | (ours == UNDECIDED)).reshape(len(ours), -1).astype(np.float32))
    return differs.mean(1) if counted is None else counted_mean(differs, counted.reshape(differs.shape), 1)


def disagreement(
    net: Net, params: Params, other: Params, x: Any, *, other_net: Net | None = None, batch_size: int | None = None
) -> Estimate:
    """Estimates the test error without labels: the share of inputs on which two runs predict different classes.

    Train both alike, with different seeds, and give inputs that neither was trained on. A tie counts as a difference,
    and a sequence counts with the share of its positions that differ, padding apart. `evaluate(..., unlabelled=x)`
    gives it for each row of a table.

    Args:
      params: One run's parameters.
      other: The other's.
      x: Unlabelled inputs.
      other_net: The other's net, if that is different.
      batch_size: As for `observe`.

    Returns:
      An `Estimate` with the term `standard_error`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> first, second, x = jnp.eye(2), jnp.diag(jnp.array([1.0, 3.0])), jnp.array([[2.0, 1.0], [4.0, 1.0]])
      >>> float(jb.disagreement(jb.trace(lambda w, x: x @ w, first, x), first, second, x))
      0.5

    References:
      Jiang, Nagarajan, Baek, Kolter, Assessing generalization of SGD via disagreement, 2022.
    """
    ours, status = predictions(net, params, x, batch_size=batch_size)
    theirs, their_status = predictions(other_net or net, other, x, batch_size=batch_size)
    if logits_shape(net) != logits_shape(other_net or net):
        raise UnsupportedError("the two nets have outputs of different shapes, so their classes cannot be compared")
    return _disagreement(ours, theirs, unmasked(net, x), status, their_status)


@on_host_if_known
def _disagreement(ours: jax.Array, theirs: jax.Array, counted: Any, *statuses: jax.Array) -> Estimate:
    each = differing_shares(ours, theirs, counted)
    claim = Claim("disagreement", "Jiang, Nagarajan, Baek, Kolter 2022", "restated")
    terms = {"standard_error": xp.nanstd(each) / xp.sum(~xp.isnan(each)).astype(each.dtype) ** 0.5}
    return Estimate(xp.nanmean(each), statuses[0], terms, claim)._flagged(statuses[1])
