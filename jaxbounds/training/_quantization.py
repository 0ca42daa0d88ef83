"""Training that ends on a grid, and a differentiable stand-in for the length of its code."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxbounds._base import (
    Params,
    as_float,
    checked_number,
    named_leaves,
    replace_leaves,
    usual_promotion,
    whole_number,
)
from jaxbounds._codec import Steps, step_indices, step_of

# As shares of the run.
_FULL_PENALTY, FIRST_FIXED, _ALL_FIXED = 1 / 3, 0.65, 0.98


class _Leaf(NamedTuple):
    """One leaf's state. `phase` goes round [0, 1) by `stride`, which is noise at a fraction of a generator's cost."""

    latent: jax.Array
    fixed: jax.Array
    turn: jax.Array
    phase: jax.Array
    stride: jax.Array

    def advance(self, update: jax.Array, fixing: jax.Array) -> "_Leaf":
        latent = jnp.where(self.fixed, self.latent, self.latent + update)
        near = jnp.abs(latent - jnp.round(latent)) < fixing**2 / 2 + 0.02
        fixed = self.fixed | (near & (self.turn < fixing)) | (fixing == 1)
        phase = self.phase + self.stride
        return self._replace(latent=jnp.where(fixed, jnp.round(latent), latent), fixed=fixed, phase=phase % 1)

    def noisy(self, latent: jax.Array) -> jax.Array:
        """With the noise that rounding would add. It fades near zero, where a weight will be dropped."""
        return latent + jnp.where(self.fixed, 0, jnp.clip(2 * latent, -1, 1) * (self.phase - 0.5))


class _State(NamedTuple):
    done: jax.Array
    leaves: dict[str, _Leaf]
    inner: optax.OptState


def quantization_aware(
    optimizer: optax.GradientTransformation, step: Steps, *, steps: int, bit_cost: float = 0.0, seed: int = 0
) -> optax.GradientTransformation:
    """Wraps an optimizer so that after `steps` updates every weight is a multiple of its step, with a short code.

    The model sees the weights with rounding noise. In the last 35% of the run they are fixed to the grid a few at a
    time, nearest first, while the others make up for it. It works in `train` and in any optax loop, on float32 weights.

    Args:
      optimizer: It sees the weights in units of their steps: Adam at a rate of 0.05 moves one by a step in 20 updates.
      step: One step for all leaves, or a dict from every leaf's path; give `compression.encode` the same.
      steps: The number of updates in the run.
      bit_cost: The loss that one bit of `code_length` is worth; a few times 1/n suits a certificate from n examples.
        It is brought in over the first third of the run.
      seed: Fixes the noise.

    Examples:
      >>> import optax
      >>> from jaxbounds import datasets, models, training
      >>> optimizer = training.quantization_aware(optax.adam(0.1), 0.5, steps=50, bit_cost=1e-3)
      >>> run = training.train(models.MLP(()), optimizer, *datasets.digits().train, steps=50)
      >>> bool((run.params["params"]["Dense_0"]["kernel"] % 0.5 == 0).all())
      True
    """
    steps, bit_cost = whole_number("steps", steps, 1), checked_number("bit_cost", bit_cost, "[0, inf)")

    def latent_tree(params: Params, leaves: dict[str, _Leaf]) -> Params:
        return replace_leaves(params, {path: leaf.latent for path, leaf in leaves.items()})

    def init(params: Params) -> _State:
        arrays, sizes, leaves = named_leaves(params), _sizes(params, step), {}
        # One draw for all leaves compiles much sooner than one for each.
        draws = jax.random.uniform(jax.random.key(seed), (3, sum(array.size for array in arrays.values())), jnp.float32)
        for path, array in arrays.items():
            own, draws = draws[:, : array.size].reshape(3, *array.shape), draws[:, array.size :]
            leaves[path] = _Leaf(as_float(array) / sizes[path], jnp.zeros(array.shape, bool), *own)
        return _State(jnp.int32(0), leaves, optimizer.init(latent_tree(params, leaves)))

    def update(gradients: Params, state: Any, params: Params = None) -> tuple[Params, _State]:
        if params is None:
            raise ValueError("quantization_aware needs the weights: call update(gradients, state, params).")
        sizes, progress, slopes = _sizes(params, step), as_float(state.done + 1) / steps, named_leaves(gradients)
        price = bit_cost * jnp.minimum(1, progress / _FULL_PENALTY)

        def objective(latent: jax.Array, path: str) -> jax.Array:
            loss = (state.leaves[path].noisy(latent) * slopes[path]).sum() * sizes[path]
            return loss + price * _leaf_bits(latent) if bit_cost else loss

        pulled = {path: jax.grad(objective)(leaf.latent, path) for path, leaf in state.leaves.items()}
        with usual_promotion():
            moves, inner = optimizer.update(
                replace_leaves(params, pulled), state.inner, latent_tree(params, state.leaves)
            )
        fixing = jnp.clip((progress - FIRST_FIXED) / (_ALL_FIXED - FIRST_FIXED), 0, 1).astype(jnp.float32)
        # One update early, so that the last one removes the rounding error of adding a difference.
        fixing = jnp.where(state.done + 2 >= steps, 1, fixing)
        leaves = {path: state.leaves[path].advance(move, fixing) for path, move in named_leaves(moves).items()}
        changes = {
            path: (leaves[path].noisy(leaves[path].latent) * sizes[path] - array).astype(array.dtype)
            for path, array in named_leaves(params).items()
        }
        return replace_leaves(params, changes), _State(state.done + 1, leaves, inner)

    return optax.GradientTransformation(init, update)


def code_length(params: Params, step: Steps) -> jax.Array:
    """Roughly the bits that `compression.encode` needs at this step, as a penalty whose gradient shortens the code.

    Like the coder, it prices a non-zero weight by how rare they are in its row, column and other slices, so it prunes
    whole units and channels as well as single weights. It is an estimate: a bound charges the bytes themselves.

    Args:
      step: One step for all leaves, or a dict from every leaf's path.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxbounds import training
      >>> sparse, dense = {"w": jnp.eye(50)}, {"w": jnp.arange(2500.0).reshape(50, 50) % 7 - 3}
      >>> bool(training.code_length(sparse, 1) < training.code_length(dense, 1) / 10)
      True
    """
    sizes = _sizes(params, step)
    bits = [_leaf_bits(as_float(leaf) / sizes[path]) for path, leaf in named_leaves(params).items()]
    return sum(bits, jnp.float32(0))


def _sizes(params: Params, step: Steps) -> dict[str, float]:
    """Each leaf's step, as the format rounds it."""
    paths = list(named_leaves(params))
    return dict(zip(paths, map(step_of, step_indices(step, paths)), strict=True))


def _leaf_bits(weights: jax.Array) -> jax.Array:
    """Of weights in units of their step. The model's own parameters are fitted, and carry no gradient."""
    # |w|, with gradient 0 at 0.
    size = weights * jnp.sign(weights)
    if weights.ndim < 2:
        return (1 + 2 * jnp.log2(1 + size)).sum()
    # Concave from 0 to 1, so that a few whole weights cost less than many fractions.
    present = jnp.minimum(1, 1.5 * size / (size + 0.5))
    counts = lax.stop_gradient(present)
    chance = density = (counts.sum() + 0.5) / (weights.size + 1)
    for axis, length in enumerate(weights.shape):
        seen = counts.sum([other for other in range(weights.ndim) if other != axis], keepdims=True)
        chance = chance * (seen + 2) / (density * weights.size / length + 2)
    # The ceiling keeps a non-zero weight dearer than a zero, even in a leaf that is still dense.
    chance = jnp.clip(chance, 1e-4, 0.6)
    # Magnitudes are geometric, with this mean beyond 1.
    beyond = jnp.maximum(size - 1, 0).sum()
    mean = lax.stop_gradient((beyond + 1) / (counts.sum() + 1))
    flags = -present * jnp.log2(chance) - (1 - present) * jnp.log2(1 - chance)
    return flags.sum() + present.sum() * (1 + jnp.log2(1 + mean)) + beyond * jnp.log2(1 + 1 / mean)
