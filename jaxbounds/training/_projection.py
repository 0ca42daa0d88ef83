"""Keeps each layer's operator norm within a limit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxbounds._base import (
    Params,
    UnsupportedError,
    as_float,
    checked_choice,
    filtered_jit,
    listed,
    named_leaves,
    placed_like,
    traced_number,
)
from jaxbounds.edits import Written, in_tree, require_writable, spacing, written
from jaxbounds.linalg import capped, gram, gram_eigenpairs, operator_norm_upper, over_batch, spectral_norm_upper
from jaxbounds.network import (
    Conv,
    Kernels,
    Leaves,
    Net,
    Operator,
    Stack,
    arrays_of,
    bind,
    check_net,
    chosen_layers,
    layers_of,
    leaves_of,
    paths_of,
    per_layer,
    stored_matrices,
    tied_layers,
    with_arrays,
)
from jaxbounds.training._penalties import spectral_multiple

Method = Literal["products", "clip", "scale"]
Starts = Mapping[str, tuple[jax.Array, jax.Array]]
"""For each leaf that an optimizer is moving, its old value and its update."""

# Clipping aims below the limit by more than the upper bound's slack. Otherwise the check that follows would shrink
# the whole layer a little at every step, which is weight decay.
_CLIP_AT = 1 - 2e-3
# Room for the rounding of writing a kernel back.
_SCALE_TO = 1 - 1e-5
# In half precision that room is tried at these multiples of the spacing.
_ROOMS = (0.5, 2, 16)


def limit_spectral_norms(
    net: Net, params: Params, limit: Any, *, layers: Any = None, method: Method = "clip"
) -> Params:
    """Returns `params` with the operator norm of each layer, as it is applied, at most `limit`.

    Convolutions are scaled by limit / (an upper bound of the norm): the result is within the limit, but is not the
    nearest kernel that is. So are tied matrices. A traced net's learned scales are cut at 0.998·limit, channel by
    channel. Biases and frozen layers stay as they are. A layer that cannot be brought within its limit, such as a
    weight-normalised one, raises `UnsupportedError`, or under `jit` becomes NaN.

    Args:
        net: The result of `trace` or `matrices`.
        limit: One positive number, a sequence in the order of `net.layer_names` with None for a layer to leave alone,
            or a dict from names and patterns. Of several keys that match a layer, the one that matches fewest decides.
        layers: Limit only these matrices, as for `truncate`. By default all layers, a traced net's scales included.
        method: What is done with a matrix. "clip" cuts its singular values at 0.998·limit, which gives the nearest such
            matrix in the Frobenius norm, but scales a tied one. "products" lowers the values near the top by a few
            matrix products, and moves those below half the limit by less than 0.1%. "scale" shrinks them all alike.

    Returns:
        A tree of the structure and dtypes of `params`.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.diag(jnp.array([4.0, 1.0]))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> print(jnp.diag(jb.training.limit_spectral_norms(net, params, 2.0)["w"]).round(1))
        [2. 1.]
    """
    return in_tree(
        net, params, _limited(net, leaves_of(net, params), _layer_limits(net, limit, layers, method), method, {})
    )


def spectral_projection(
    net: Net, limit: Any, *, layers: Any = None, method: Method = "products"
) -> optax.GradientTransformation:
    """An optax transformation that changes each update so that it lands on `limit_spectral_norms` of where it led.

    Put it last in an `optax.chain`. The limits then hold after every update. The initial parameters are not changed.

    Args:
        net: The result of `matrices`, or of `trace` for a model without batch statistics.
        limit: As in `limit_spectral_norms`.
        layers: Likewise.
        method: Likewise, but the default is "products", which costs less than Muon's update.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxbounds as jb
        >>> params = {"w": jnp.ones((1, 1))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 1)))
        >>> optimizer = optax.chain(optax.sgd(1.0), jb.training.spectral_projection(net, 2.0))
        >>> updates, _ = optimizer.update({"w": jnp.full((1, 1), -5.0)}, optimizer.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['w'][0, 0]:.2f}")
        2.00
    """
    limits = _layer_limits(net, limit, layers, method)

    def init(params: Params) -> optax.EmptyState:
        paths = paths_of(net, params)
        if unseen := [name for name in net._graph.layout.used if name not in paths]:
            raise UnsupportedError(
                f"the layers' norms depend on {listed(unseen)}, which the optimizer is not given. Batch norm undoes "
                "any scaling of a kernel as it trains: use spectral_penalty, or limit_spectral_norms afterwards."
            )
        return optax.EmptyState()

    def update(updates: Params, state: optax.OptState, params: Params = None) -> tuple[Params, optax.OptState]:
        if params is None:
            raise ValueError("spectral_projection needs the parameters: call update(gradients, state, params).")
        moved, paths = optax.apply_updates(params, updates), paths_of(net, params)
        olds, steps = named_leaves(params), named_leaves(updates)
        starts = {ours: (olds[theirs], steps[theirs]) for ours, theirs in paths.items() if theirs in steps}
        limited = in_tree(net, moved, _limited(net, leaves_of(net, moved), limits, method, starts))

        def corrected(step: jax.Array, old: jax.Array, free: jax.Array, new: jax.Array) -> jax.Array:
            return step if new is free else placed_like(_corrected(old, step, new), step)

        return jax.tree.map(corrected, updates, params, moved, limited), state

    return optax.GradientTransformation(init, update)


def _rounded(array: jax.Array, dtype: Any) -> jax.Array:
    """The compiler may skip a conversion to a narrow type, unless a barrier follows it."""
    return array if array.dtype == dtype else lax.optimization_barrier(array.astype(dtype))


def _added(old: jax.Array, step: jax.Array) -> jax.Array:
    return _rounded(as_float(old) + as_float(step).astype(as_float(old).dtype), old.dtype)


def _corrected(old: jax.Array, step: jax.Array, new: jax.Array) -> jax.Array:
    """The update that leads as near to `new` as its type allows."""
    return jnp.where(new == _added(old, step), step, _rounded(as_float(new) - as_float(old), step.dtype))


def _landed(starts: Starts, path: str, new: jax.Array) -> jax.Array:
    """What a leaf will really be."""
    return _added(starts[path][0], _corrected(*starts[path], new)) if path in starts else new


def _layer_limits(net: Net, limit: Any, layers: Any, method: str) -> dict[int, Any]:
    check_net(net)
    checked_choice("method", method, ("products", "clip", "scale"))
    limits = {index: traced_number("limit", value) for index, value in per_layer(net, "limit", limit).items()}
    chosen = limits if layers is None else chosen_layers(net, layers)
    limits = {index: limits[index] for index in chosen if index in limits and layers_of(net)[index].kernel.leaves}
    require_writable(net, limits, "Name only the other layers, or use spectral_penalty.")
    return limits


@filtered_jit
def _limited(net: Net, leaves: Leaves, limits: dict[int, Any], method: str, starts: Starts) -> Written:
    """A leaf that holds kernels as they are applied is capped whole. The others go through the weight program."""
    stored = [each for each in stored_matrices(net) if each.layer in limits and each.is_kernel and method == "products"]
    arrays, changed = arrays_of(net, leaves), dict[str, jax.Array]()
    for stack in dict.fromkeys(each.stack for each in stored):
        own: list[Any] = [np.float32(np.inf)] * stack.sizes[0]
        for each in (each for each in stored if each.stack == stack):
            is_first = isinstance(own[each.place], np.float32)
            own[each.place] = limits[each.layer] if is_first else jnp.minimum(own[each.place], limits[each.layer])
        leaf = changed.get(stack.path, arrays[stack.path])
        changed[stack.path] = _capped_leaf(stack, leaf, jnp.stack(own), starts)
    others = {index: limits[index] for index in limits.keys() - {each.layer for each in stored}}
    edit = (
        _through_weights(net, with_arrays(net, leaves, changed), others, method, starts) if others else Written({}, {})
    )
    return edit._replace(leaves=changed | edit.leaves)


def _capped_leaf(stack: Stack, leaf: jax.Array, limits: jax.Array, starts: Starts) -> jax.Array:
    matrices, start = stack.matrices(as_float(leaf)), starts.get(stack.path, ())
    limits, gap = limits.astype(matrices.dtype), max(float(jnp.finfo(array.dtype).eps) for array in (leaf, *start))
    if gap < 1e-6:
        # Adding the update rounds in proportion to the old weights, which may lie far above the limit.
        lost = gap * jnp.linalg.norm(stack.matrices(start[0]), axis=(1, 2)) if start else 0
        return stack.leaf(capped(matrices, jnp.maximum(limits - lost, limits / 2)))

    def attempt(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, rooms, is_over = state
        rooms = jnp.where(is_over, 4 * rooms, rooms)
        new = _rounded(stack.leaf(capped(matrices, limits * (1 - jnp.minimum(rooms, 0.9)))), leaf.dtype)
        return new, rooms, spectral_norm_upper(stack.matrices(_landed(starts, stack.path, new))) > limits

    # Half precision's rounding is checked, and given more room until it fits.
    first: Any = leaf, jnp.full_like(limits, gap / 8), jnp.ones(limits.shape, bool)
    new, _, is_over = lax.while_loop(lambda state: (state[2] & (state[1] < 1)).any(), attempt, first)
    return stack.leaf(jnp.where(is_over[:, None, None], jnp.nan, stack.matrices(new)))


def _through_weights(net: Net, leaves: Leaves, limits: dict[int, Any], method: str, starts: Starts) -> Written:
    """Writes lowered kernels back, checks what arrived with an upper bound, and scales down what is still above."""
    weights, layers = bind(net, leaves), layers_of(net)
    tied = {index: group for group in tied_layers(net) for index in group}
    limits = {index: limit.astype(weights.kernels[index].dtype) for index, limit in limits.items()}
    lowering: Callable[..., jax.Array] = capped if method == "products" else _clipped
    clipped = {}
    for index, limit in limits.items():
        if method != "scale" and index not in tied and layers[index].operator.kind != "conv":
            kernel, cut = weights.kernels[index], _CLIP_AT * limit
            clipped[index] = lowering(kernel, cut) if layers[index].operator.is_matrix else kernel.clip(-cut, cut)
    # A mask may keep the clipped kernel from being written whole. The scaling that follows is what must arrive.
    edit = Written(written(net, leaves, clipped).leaves, {})
    spacings = {index: spacing(net, leaves, layers[index].kernel) for index in limits}
    narrow = [index for index, gap in spacings.items() if gap > 1e-6]

    def uppers(indices: Iterable[int]) -> tuple[Kernels, dict[int, jax.Array]]:
        landed = {path: _landed(starts, path, leaf) for path, leaf in edit.leaves.items() if narrow}
        now, then = (bind(net, with_arrays(net, leaves, arrays)) for arrays in (edit.leaves, edit.leaves | landed))
        return now, {index: _upper(layers[index].operator, then.kernels[index], method) for index in indices}

    for room in _ROOMS if narrow else _ROOMS[:1]:
        weights, norms = uppers(limits if room == _ROOMS[0] else narrow)
        shares = {index: _SCALE_TO * max(0.5, 1 - room * spacings[index]) for index in norms}
        factors = {i: jnp.where(norm <= limits[i], 1, shares[i] * limits[i] / norm) for i, norm in norms.items()}
        least = {
            index: jnp.stack([factors[i] for i in tied.get(index, [index]) if i in factors]).min() for index in factors
        }
        more = written(net, with_arrays(net, leaves, edit.leaves), {i: weights.kernels[i] * least[i] for i in least})
        edit = Written(edit.leaves | more.leaves, edit.missed | more.missed)
    return edit._replace(
        missed=edit.missed | {index: norm > limits[index] for index, norm in uppers(narrow)[1].items()}
    )


def _upper(operator: Operator, kernel: jax.Array, method: str) -> jax.Array:
    if isinstance(operator, Conv):
        return operator_norm_upper(kernel, operator.geometry, quick=method == "products")
    return operator.norm(kernel, upper=True)


def _clipped(matrix: jax.Array, limit: jax.Array) -> jax.Array:
    return matrix - _excess(matrix / limit) * limit


@over_batch
def _excess(matrix: jax.Array) -> jax.Array:
    """The part of a matrix by which its singular values pass 1; exactly zero if none does."""
    squares, axes = gram_eigenpairs(gram(matrix))
    return spectral_multiple(matrix, axes, jnp.where(squares <= 1, 0, 1 - jax.lax.rsqrt(squares)))
