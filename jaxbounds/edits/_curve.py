"""Loss and error against rank, from one decomposition of each layer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxbounds._base import Params, describe, progress_bar, whole_number
from jaxbounds.edits._choice import checked_budget, shared_ranks, stored_size
from jaxbounds.edits._factors import as_split, at_rank, splits
from jaxbounds.edits._truncate import guide_of, layer_cuts, with_heads, writable_cuts
from jaxbounds.edits._write import in_tree
from jaxbounds.margins import Loss, checked_data, observe
from jaxbounds.network import Net, layers_of, leaves_of, match_reference

if TYPE_CHECKING:
    import pandas as pd


def truncation_curve(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    ranks: Sequence[int] | None = None,
    budgets: Sequence[float] | None = None,
    layers: Any = None,
    reference: Any = None,
    inputs: Any = None,
    labels: Any = None,
    loss: Loss | None = None,
    classes: bool = False,
    batch_size: int | None = None,
    progress: bool = True,
) -> "pd.DataFrame":
    """Shows how the loss and the error grow as a network is cut to lower rank. Each layer is decomposed once.

    It runs on the host, outside `jit`. `plot.truncation_curve` draws the result.

    Args:
      x: The inputs on which each truncated network is judged, as for `observe`.
      y: Their labels.
      ranks: The ranks to try, each for all the layers. By default the powers of two, and the full rank.
      budgets: In place of `ranks`, the budgets to try, as for `truncate`.
      layers: As for `truncate`.
      reference: Likewise.
      inputs: Likewise: data that guides the cut. Use other examples than `x`, or the curve will flatter it.
      labels: Likewise: those of `inputs`.
      loss: As for `observe`. It also guides the cut, if there are `inputs` with `labels` or `budgets`.
      classes: Likewise.
      batch_size: As for `observe`.
      progress: Show the points done, on standard error.

    Returns:
      A table with a row for each `rank` or `budget`: the `parameters` that the layers which are cut keep, their
      `share` of those that they had, the `loss`, the `error` (NaN for regression) and the `status`.
      `table.attrs["ranks"]` holds, for each row, the rank of each layer by name.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.diag(jnp.array([4.0, 3.0, 2.0, 1.0]))}, jnp.eye(4)
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> table = jb.truncation_curve(net, params, x, [0, 1, 2, 3], progress=False)
      >>> table["rank"].tolist(), table["error"].tolist()
      ([1, 2, 4], [0.75, 0.5, 0.0])
    """
    import pandas as pd

    given = [option for option in (ranks, budgets) if option is not None]
    if y is None or len(given) > 1 or any(np.ndim(option) != 1 or not len(option) for option in given):
        raise ValueError("a curve needs the labels y, and takes either a list of ranks or a list of budgets")
    cuts = writable_cuts(net, layer_cuts(net, None, None, None, 1, layers))
    if not cuts:
        raise ValueError("the net has no layer with a matrix that depends on params, so there is nothing to cut")
    x = checked_data(net, x, y, loss, classes=classes)[0]
    # The loss of a classifier takes class labels, which are drawn as for the cross-entropy.
    is_guiding = labels is not None or (inputs is not None and budgets is not None and not classes)
    guide = guide_of(net, inputs, labels, loss if is_guiding else None, budgets is not None)
    cut_layers = {index: layers_of(net)[index] for index in cuts}
    highest = {index: min(layer.matrices[1:]) for index, layer in cut_layers.items()}
    full = max(highest.values())
    ranks = [min(2**power, full) for power in range((full - 1).bit_length() + 1)] if ranks is None else ranks
    amounts = [whole_number("rank", rank, 0) for rank in ranks] if budgets is None else list(budgets)
    allowed = [checked_budget(net, list(cuts), budget) for budget in (() if budgets is None else budgets)]

    leaves, reference = leaves_of(net, params), match_reference(net, reference)
    whole = dict(splits(net, jax.device_put(leaves), reference, cuts, guide, progress=progress))
    values = {index: factors.sizes for index, factors in whole.items()}
    plans = [shared_ranks(net, values, budget, guide is not None) for budget in allowed]
    plans = plans or [dict.fromkeys(cuts, rank) for rank in amounts]
    kept = [{index: min(int(rank), highest[index]) for index, rank in plan.items()} for plan in plans]

    def parameters(plan: dict[int, int]) -> int:
        return sum(int(stored_size(cut_layers[index], rank)) for index, rank in plan.items())

    def row(plan: dict[int, int]) -> dict[str, Any]:
        heads = {index: as_split(at_rank(whole[index], np.array(rank, np.int32))).head for index, rank in plan.items()}
        tree = in_tree(net, params, with_heads(net, leaves, reference, heads))
        sample = observe(net, tree, x, y, batch_size=batch_size, loss=loss, classes=classes)
        return {
            "parameters": parameters(plan),
            "share": parameters(plan) / parameters(highest),
            "loss": float(sample.loss),
            "error": math.nan if sample.margins is None else float(sample.error),
            "status": describe(sample.status),
        }

    rows = []
    with progress_bar("Truncations", len(kept), shown=progress) as advance:
        for amount, plan in zip(amounts, kept, strict=True):
            rows.append({"rank" if budgets is None else "budget": amount} | row(plan))
            advance(1)
    table = pd.DataFrame(rows)
    table.attrs["ranks"] = [{net.layer_names[index]: rank for index, rank in plan.items()} for plan in kept]
    return table
