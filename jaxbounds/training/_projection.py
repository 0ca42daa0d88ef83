"""Keeps each layer's operator norm within a limit."""

from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from jaxbounds._base import Params, UnsupportedError, checked_choice, filtered_jit, listed, per_layer, traced_number
from jaxbounds.edits import Written, in_tree, require_writable, spacing, written
from jaxbounds.linalg import gram, gram_eigenpairs, over_batch
from jaxbounds.network import (
    Kernels,
    Leaves,
    Net,
    bind,
    check_net,
    layers_of,
    leaves_of,
    paths_of,
    tied_layers,
    with_arrays,
)
from jaxbounds.training._penalties import spectral_multiple

Method = Literal["clip", "scale"]

# Clipping aims below the limit by more than the upper bound's slack. Otherwise the check that follows would shrink
# the whole layer a little at every step, which is weight decay.
_CLIP_AT = 1 - 2e-3
# Room for the rounding of writing a kernel back.
_SCALE_TO = 1 - 1e-5
# In half precision that room is tried at these multiples of the spacing.
_ROOMS = (0.5, 2, 16)


def limit_spectral_norms(net: Net, params: Params, limit: Any, *, method: Method = "clip") -> Params:
    """Returns `params` with the operator norm of each layer, as it is applied, at most `limit`.

    With "clip", a dense layer's singular values are cut at 0.998·limit, which gives the nearest such matrix in the
    Frobenius norm. Convolutions and tied layers are scaled instead, by limit / (an upper bound of the norm): the result
    is within the limit, but is not the nearest kernel that is. What was written is then checked with the upper bound
    that `spectral_norms(upper=True)` uses, and scaled down if a mask or rounding has left it above the limit. Biases
    and frozen layers stay as they are. A layer that cannot be brought within its limit raises `UnsupportedError`, or
    under `jit` becomes NaN.

    Args:
        limit: One positive number, a sequence in the order of `net.layer_names` with None for a layer to leave alone,
            or a dict from some layers' names.
        method: "scale" scales dense layers too, which is faster, and shrinks their small singular values as well.

    Returns:
        A tree of the structure and dtypes of `params`.

    Examples:
        >>> import jax.numpy as jnp, jaxbounds as jb
        >>> params = {"w": jnp.diag(jnp.array([4.0, 1.0]))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 2)))
        >>> print(jnp.diag(jb.training.limit_spectral_norms(net, params, 2.0)["w"]).round(1))
        [2. 1.]
    """
    return _project(net, params, _layer_limits(net, limit, method), method)


def spectral_projection(net: Net, limit: Any, *, method: Method = "clip") -> optax.GradientTransformation:
    """An optax transformation that changes each update so that it lands on `limit_spectral_norms` of where it led.

    Put it last in an `optax.chain`. The limits then hold after every update, up to the rounding of adding that update
    to the parameters. The initial parameters are not changed.

    Args:
        net: The result of `trace`, for a model without batch statistics.
        limit: As in `limit_spectral_norms`.
        method: As in `limit_spectral_norms`.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxbounds as jb
        >>> params = {"w": jnp.ones((1, 1))}
        >>> net = jb.trace(lambda p, x: x @ p["w"], params, jnp.ones((1, 1)))
        >>> optimizer = optax.chain(optax.sgd(1.0), jb.training.spectral_projection(net, 2.0))
        >>> updates, _ = optimizer.update({"w": jnp.full((1, 1), -5.0)}, optimizer.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates)['w'][0, 0]:.3f}")
        1.996
    """
    limits = _layer_limits(net, limit, method)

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
        moved = optax.apply_updates(params, updates)

        def corrected(step: jax.Array, old: jax.Array, free: jax.Array, new: jax.Array) -> jax.Array:
            return step if new is free else jnp.where(new == free, step, new.astype(step.dtype) - old)

        return jax.tree.map(corrected, updates, params, moved, _project(net, moved, limits, method)), state

    return optax.GradientTransformation(init, update)


def _layer_limits(net: Net, limit: Any, method: str) -> dict[int, Any]:
    check_net(net)
    checked_choice("method", method, ("clip", "scale"))
    names, layers = net.layer_names, layers_of(net)
    limits = {index: traced_number("limit", value) for index, value in per_layer("limit", limit, names).items()}
    limits = {index: value for index, value in limits.items() if layers[index].kernel.leaves}
    require_writable(net, limits, "Name only the other layers, or use spectral_penalty.")
    return limits


def _project(net: Net, params: Params, limits: dict[int, Any], method: str) -> Params:
    return in_tree(net, params, _limited(net, leaves_of(net, params), limits, method))


@filtered_jit
def _limited(net: Net, leaves: Leaves, limits: dict[int, Any], method: str) -> Written:
    weights, layers = bind(net, leaves), layers_of(net)
    tied = {index: group for group in tied_layers(net) for index in group}
    limits = {index: limit.astype(weights.kernels[index].dtype) for index, limit in limits.items()}
    clipped = {}
    for index, limit in limits.items():
        if method == "clip" and index not in tied and layers[index].operator.kind != "conv":
            kernel, cut = weights.kernels[index], _CLIP_AT * limit
            clipped[index] = (
                kernel - _excess(kernel / cut) * cut if layers[index].operator.is_matrix else kernel.clip(-cut, cut)
            )
    # A mask may keep the clipped kernel from being written whole. The scaling that follows is what must arrive.
    edit = Written(written(net, leaves, clipped).leaves, {})
    spacings = {index: spacing(net, leaves, layers[index].kernel) for index in limits}
    narrow = [index for index, gap in spacings.items() if gap > 1e-6]

    def uppers(indices: Iterable[int]) -> tuple[Kernels, dict[int, jax.Array]]:
        now = bind(net, with_arrays(net, leaves, edit.leaves))
        return now, {index: layers[index].operator.norm(now.kernels[index], upper=True) for index in indices}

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


@over_batch
def _excess(matrix: jax.Array) -> jax.Array:
    """The part of a matrix by which its singular values pass 1; exactly zero if none does."""
    squares, axes = gram_eigenpairs(gram(matrix))
    return spectral_multiple(matrix, axes, jnp.where(squares <= 1, 0, 1 - jax.lax.rsqrt(squares)))
