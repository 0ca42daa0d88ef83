"""`monitor`: a few numbers for each matrix of a tree, cheap enough for every train step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import Params, filtered_jit, listed, named_leaves, whole_number
from jaxbounds.linalg import Watched, rough_norms
from jaxbounds.network._layout import checked_leaf
from jaxbounds.network._names import chosen_layers
from jaxbounds.network._net import Net, check_net
from jaxbounds.network._stacks import Stack, each_once, stored_matrices


def monitor(net: Net, tree: Params, *, layers: Any = None, steps: int = 16) -> dict[str, dict[str, jax.Array]]:
    """Measures each stored matrix of weights, gradients or updates, inside a train step or outside it.

    It reads the matrices as they are stored, also for a traced net: no scale is folded in, norm layers are left out,
    and a convolution's kernel counts as a matrix. The leaves may be sharded, and in half precision.

    Args:
      net: The result of `matrices` or `trace`.
      tree: Any tree with the matrices of the parameters. Its other leaves do not matter.
      layers: Only these, as for `truncate`.
      steps: Lanczos steps. The spectral norm is an estimate from below, and is typically within 1% after 16.

    Returns:
      A dict of `spectral_norm`, `stable_rank` and `frobenius_norm`, each a dict of scalars by layer name. A zero matrix
      gives 0 for all three, and one that is not finite gives NaN. No gradient flows through them.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> gradients = {"w": jnp.diag(jnp.array([4.0, 3.0]))}
      >>> metrics = jb.monitor(jb.matrices(gradients), gradients)
      >>> {name: round(float(by_layer["w"]), 2) for name, by_layer in metrics.items()}
      {'spectral_norm': 4.0, 'stable_rank': 1.56, 'frobenius_norm': 5.0}
    """
    check_net(net)
    layout, chosen, given = net._graph.layout, set(chosen_layers(net, layers)), named_leaves(tree)
    stored = each_once([each for each in stored_matrices(net) if each.layer in chosen])
    stacks, paths = tuple(dict.fromkeys(each.stack for each in stored)), layout.paths_in(given)
    if not stacks:
        raise ValueError("none of these layers is stored in params as a matrix of floats")
    if missing := [stack.path for stack in stacks if stack.path not in paths]:
        raise ValueError(f"tree lacks {listed(missing)}; name the layers that it has with layers=")
    arrays = [checked_leaf(given[paths[stack.path]], layout.used[stack.path], stack.path, "tree") for stack in stacks]
    firsts = dict(zip(stacks, np.cumsum([0, *(stack.sizes[0] for stack in stacks)]).tolist(), strict=False))
    found = _figures(stacks, arrays, whole_number("steps", steps, 1))
    return {
        name: {each.name: numbers[firsts[each.stack] + each.place] for each in stored}
        for name, numbers in zip(("spectral_norm", "stable_rank", "frobenius_norm"), found, strict=True)
    }


@filtered_jit
def _figures(stacks: tuple[Stack, ...], arrays: list[jax.Array], steps: int) -> list[tuple[jax.Array, ...]]:
    def watched(stack: Stack, array: jax.Array) -> Watched:
        sides = sorted(stack.inputs), sorted(stack.outputs)
        return Watched(array, stack.others, *map(tuple, sides if stack.sizes[1] <= stack.sizes[2] else sides[::-1]))

    spectral, frobenius = rough_norms(list(map(watched, stacks, arrays)), steps)
    stable_rank = jnp.square(frobenius / jnp.where(spectral == 0, 1, spectral))
    return [jnp.unstack(numbers) for numbers in (spectral, stable_rank, frobenius)]
