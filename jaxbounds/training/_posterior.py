"""Training a Gaussian over the weights, for the PAC-Bayes bound."""

import math
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxbounds._base import Params, checked_number, progress_bar, whole_number
from jaxbounds.curvature import Trainable
from jaxbounds.margins import checked_examples, error_of
from jaxbounds.network import Net, arrays_of, tree_of
from jaxbounds.training._descent import Descent, descend
from jaxbounds.training._losses import bounded_loss, counted_labels, random_batches

_SLOW_AVERAGE, _WARMING = 0.99, 0.2
# Of the learning rate: for the offsets, the deviations' logarithms and each leaf's size.
_RATE_SHARES = (1, 0.2, 0.3)
# The loss falls by about this much with the error. At first, when the divergence is 0, its price would be infinite.
_LOSS_PER_ERROR, _HIGHEST_PRICE = 2.0, 10.0


def train_posterior(
    net: Net,
    reference: Params,
    x: Any,
    y: Any,
    *,
    steps: int = 10_000,
    batch_size: int = 250,
    learning_rate: float = 0.03,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Params]:
    """Trains a Gaussian over the weights, starting at a prior's mean, so that `bounds.pac_bayes` is small.

    It weighs the loss against the divergence as the bound does at the present error. The net runs as it was traced,
    so dropout is off and batch statistics stay at the reference's. None of the options costs anything in the bound.

    Args:
        reference: The prior's mean: initial weights, pretrained ones, or ones that were trained on other examples.
        x: The inputs that the bound will be given.
        y: Their labels.
        steps: The number of updates.
        batch_size: The examples in each.
        learning_rate: Adam's, in units of the weights' deviations.
        seed: Fixes the batches and the noise.
        progress: Show the steps made, on standard error.

    Returns:
        `{"mean": params, "scale": params}`. It is an ordinary tree, which any checkpoint format can hold.

    Examples:
        >>> import jax, jaxbounds as jb
        >>> (x, y), model = jb.datasets.digits().train, jb.models.MLP(())
        >>> start = model.init(jax.random.key(0), x)
        >>> net = jb.trace(model, start, x)
        >>> posterior = jb.training.train_posterior(net, start, x, y, steps=1000, progress=False)
        >>> bool(jb.bounds.pac_bayes(net, posterior, x, y, reference=start, draws=2000).value < 0.6)
        True
    """
    steps, batch_size = whole_number("steps", steps, 1), whole_number("batch_size", batch_size, 1)
    rate = optax.cosine_decay_schedule(checked_number("learning_rate", learning_rate, "(0, inf)"), steps, 0.02)
    x, (labels, counted) = checked_examples(net, x), counted_labels(net, x, y)
    start, n = Trainable(net, reference, "reference"), len(counted)

    def gaussian(state: Any) -> tuple[Any, Any]:
        """Each leaf has a size of its own, which moves offsets and deviations together and so leaves the KL alone."""
        units, logs, sizes = state
        offsets = jax.tree.map(lambda unit, size: unit * jnp.exp(size), units, sizes)
        return offsets, jax.tree.map(lambda log, size: jnp.exp(log + size), logs, sizes)

    def objective(state: Any, carried: Any, x: Any, y: jax.Array) -> Any:
        number, error = carried
        key, done = jax.random.fold_in(jax.random.key(seed), number), number.astype(start.weights.dtype) + 1
        kl = jnp.stack(jax.tree.leaves(jax.tree.map(_divergence, *state[:2]))).sum() / n
        offsets, scales = (ravel_pytree(part)[0] for part in gaussian(state))
        noisy = start.weights + offsets + scales * jax.random.normal(key, scales.shape, scales.dtype)
        logits = start.outputs(start.unravel(noisy), x)
        wrong = jax.vmap(lambda one, label: error_of(net, one, label))(logits, y).mean()
        loss, warmth = bounded_loss(net, logits, y), jnp.minimum(1, done / (_WARMING * steps))
        carried = number + 1, error + (wrong - error) * jnp.maximum(1 - _SLOW_AVERAGE, 1 / done)
        return loss + warmth * jax.lax.stop_gradient(_price(error, kl)) * kl, (loss, carried)

    adams = {share: optax.adam(lambda count, share=share: share * rate(count), b2=0.99) for share in _RATE_SHARES}
    descent = Descent(objective, optax.partition(adams, _RATE_SHARES))
    zeros = jax.tree.map(jnp.zeros_like, start.moving)
    first = descent.start((zeros, zeros, jax.tree.map(_first_log_size, start.moving)), (jnp.int32(0), jnp.float32(0.5)))
    batches = islice(random_batches(x, labels, counted, batch_size, seed), steps)
    with progress_bar("Steps", steps, shown=progress) as advance:
        last = descend(descent.step, first, batches, lambda *_: advance(1))
    offsets, scales = gaussian(last.weights)
    mean = arrays_of(net, reference) | jax.tree.map(jnp.add, start.moving, offsets)
    return {"mean": tree_of(net, mean), "scale": tree_of(net, jax.tree.map(jnp.zeros_like, mean) | scales)}


def _divergence(offsets: jax.Array, logs: jax.Array) -> jax.Array:
    """One leaf's KL from the prior whose scale suits it best."""
    return offsets.size * jnp.log(jnp.mean(offsets**2 + jnp.exp(2 * logs))) / 2 - logs.sum()


def _first_log_size(leaf: jax.Array) -> jax.Array:
    """A third of the leaf's own spread, or of a usual one where it has none."""
    return jnp.asarray(math.log(max(float(leaf.std()), 0.03) / 3), leaf.dtype)


def _price(error: jax.Array, divergence: jax.Array) -> jax.Array:
    """What a unit of KL/n is worth in loss: the ratio of the bound's slopes, with the loss standing for the error."""
    error, divergence = jnp.clip(error, 1e-3, 0.5), jnp.maximum(divergence, 0)
    limit = jnp.minimum(error + jnp.sqrt(2 * error * (1 - error) * divergence) + divergence + 1e-3, 0.9)
    slope = jnp.log(limit * (1 - error) / (error * (1 - limit)))
    return jnp.minimum(_LOSS_PER_ERROR / slope, _HIGHEST_PRICE)
