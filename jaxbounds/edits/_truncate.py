"""Cuts the layers of a network to low rank."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxbounds._base import Params, filtered_jit
from jaxbounds.edits._choice import checked_budget, shared_ranks
from jaxbounds.edits._factors import Factors, as_kernel, as_split, at_rank, splits
from jaxbounds.edits._moments import checked_guide
from jaxbounds.edits._write import Written, in_tree, require_writable, written
from jaxbounds.linalg import Cut, Split, checked_cut, given_option
from jaxbounds.margins import Loss, checked_examples
from jaxbounds.network import (
    Leaves,
    Net,
    bind,
    check_net,
    chosen_layers,
    layers_of,
    leaves_of,
    match_reference,
    per_layer,
    tied_layers,
)


def truncate(
    net: Net,
    params: Params,
    *,
    rank: Any = None,
    energy: Any = None,
    threshold: Any = None,
    reference: Any = None,
    inputs: Any = None,
    layers: Any = None,
    budget: Any = None,
    labels: Any = None,
    loss: Loss | None = None,
) -> Params:
    """Replaces each layer's filter matrix A by M + (A − M cut to low rank), where M is the reference.

    Give one of `rank`, `energy` and `threshold`, as one number, as a sequence in the order of `net.layer_names` with
    None for a layer to leave alone, or as a dict from some layers' names. The numbers may be traced, and `vmap` over
    them decomposes each layer once. Batch norm is folded in before the cut. Biases, per-channel scales and frozen
    layers stay as they are, and a tied matrix is cut as its first use asks. Each group or expert is a matrix of its
    own. Or give a `budget`, from which the ranks follow.

    Args:
      rank: Keep this many singular values.
      energy: Keep the fewest singular values that hold this share of the sum of their squares.
      threshold: Keep the singular values above this.
      reference: None for zero, "identity", or a parameter tree such as the initial one.
      inputs: A batch of the network's inputs, of which padding is left out. With a `budget`, `labels` or `loss`, each
        layer then keeps the directions that matter most to the loss on them. Otherwise it keeps the matrix of that rank
        that changes its outputs least, and `energy` and `threshold` refer to those outputs' root mean square.
      layers: Cut only these: a kind ("dense", "conv" or "embedding"), a name, a pattern such as "*mlp*", a compiled
        regular expression, or a list of those.
      budget: How many parameters the layers that are cut may keep in all: a share of theirs up to 1, or else a count.
        An m × d matrix of rank r counts as min(r·(m + d), m·d). With `inputs`, the ranks go where they spare the loss
        most; without, where they keep the largest share of a layer's Σσ².
      labels: Those of `inputs`, as for `observe`. By default they are drawn from the model's own predictions.
      loss: As for `observe`. With no labels, its targets are the model's outputs plus Gaussian noise.

    Returns:
      A tree of the structure and dtypes of `params`, which the model accepts.

    Raises:
      UnsupportedError: The tree cannot hold a layer's result, as when a mask would raise its rank again. Under `jit`,
        where that shows only in the values, the layer's leaves become NaN instead.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.diag(jnp.array([3.0, 2.0, 1.0]))}, jnp.ones((1, 3))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(jax.vmap(lambda r: net.apply(jb.truncate(net, params, rank=r), x).sum())(jnp.arange(4)))
      [0. 3. 5. 6.]
    """
    cuts = writable_cuts(net, layer_cuts(net, rank, energy, threshold, budget, layers))
    # Traced, so that a loop over ranks compiles once.
    cuts = cuts if budget is not None else {i: Cut(cut.kind, jnp.asarray(cut.amount)) for i, cut in cuts.items()}
    leaves, reference = leaves_of(net, params), match_reference(net, reference)
    found = cut_factors(net, leaves, cuts, budget, reference, guide_of(net, inputs, labels, loss, budget is not None))
    heads = {index: as_split(factors).head for index, factors in found}
    return in_tree(net, params, with_heads(net, leaves, reference, heads))


def split_layers(
    net: Net,
    params: Params,
    *,
    rank: Any = None,
    energy: Any = None,
    threshold: Any = None,
    reference: Any = None,
    inputs: Any = None,
    layers: Any = None,
    budget: Any = None,
    labels: Any = None,
    loss: Loss | None = None,
) -> dict[str, Split]:
    """The head, tail, factors and rank of each matrix's A − M. Options are those of `truncate`.

    Returns:
      A `linalg.Split` for each layer that was cut, by name in execution order. `head` and `tail` have the effective
      kernel's shape, [*taps, inputs, outputs], and `left @ right` is the head as a [taps × inputs, outputs] matrix.
      With groups or experts, the factors and the rank have a first axis for those.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params = {"w": jnp.ones((5, 3))}
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 5)))
      >>> [(part.left.shape, part.right.shape) for part in jb.split_layers(net, params, rank=1).values()]
      [((5, 1), (1, 3))]
    """
    cuts, found = layer_cuts(net, rank, energy, threshold, budget, layers), {}
    guide = guide_of(net, inputs, labels, loss, budget is not None)
    for index, factors in cut_factors(
        net, leaves_of(net, params), cuts, budget, match_reference(net, reference), guide
    ):
        parts = as_split(factors)
        head, tail = (as_kernel(layers_of(net)[index], part) for part in parts[:2])
        found[net.layer_names[index]] = parts._replace(head=head, tail=tail)
    return found


def layer_cuts(net: Net, rank: Any, energy: Any, threshold: Any, budget: Any, layers: Any) -> dict[int, Cut]:
    """The cut of each layer that has one, by index. Under a budget each is first decomposed whole."""
    check_net(net)
    if budget is not None and any(option is not None for option in (rank, energy, threshold)):
        raise ValueError("a budget decides the ranks, so give it without rank, energy and threshold")
    kind, amounts = given_option(rank if budget is None else 2**31 - 1, energy, threshold)
    cuts = {index: checked_cut(kind, amount) for index, amount in per_layer(net, kind, amounts).items()}
    return {index: cuts[index] for index in chosen_layers(net, layers) if index in cuts}


def distinct_cuts(net: Net, cuts: dict[int, Cut]) -> dict[int, Cut]:
    """Without frozen layers, and with a tied matrix once."""
    repeats = {index for group in tied_layers(net) for index in [i for i in group if i in cuts][1:]}
    return {index: cut for index, cut in cuts.items() if layers_of(net)[index].kernel.leaves and index not in repeats}


def writable_cuts(net: Net, cuts: dict[int, Cut]) -> dict[int, Cut]:
    cuts = distinct_cuts(net, cuts)
    require_writable(net, cuts, "Name only the other layers, as in rank={name: 8}, or use factorize.")
    return cuts


def guide_of(net: Net, inputs: Any, labels: Any, loss: Loss | None, has_budget: bool) -> Any:
    """What `splits` goes by."""
    if inputs is None and (labels is not None or loss is not None):
        raise ValueError("labels and loss guide a cut only together with inputs; pass inputs= too")
    if inputs is None or not (has_budget or labels is not None or loss is not None):
        return None if inputs is None else checked_examples(net, inputs)
    return checked_guide(net, inputs, labels, loss)


def cut_factors(
    net: Net, leaves: Leaves, cuts: dict[int, Cut], budget: Any, reference: Any, guide: Any, *, progress: bool = False
) -> Iterator[tuple[int, Factors]]:
    allowed = None if budget is None or not cuts else checked_budget(net, list(cuts), budget)
    found = splits(net, jax.tree.map(jnp.asarray, leaves), reference, cuts, guide, progress=progress)
    if allowed is None:
        return found
    whole = dict(found)
    ranks = shared_ranks(net, {index: each.sizes for index, each in whole.items()}, allowed, guide is not None)
    return ((index, at_rank(whole.pop(index), ranks[index])) for index in list(whole))


@filtered_jit
def with_heads(net: Net, leaves: Leaves, reference: Any, heads: dict[int, jax.Array]) -> Written:
    weights = bind(net, leaves)
    difference = weights.minus(reference)
    kernels = {index: as_kernel(weights.layers[index], head) for index, head in heads.items()}
    if reference is not None:
        kernels = {
            index: (weights.kernels[index] - difference.kernels[index]) + head for index, head in kernels.items()
        }
    return written(net, leaves, kernels)
