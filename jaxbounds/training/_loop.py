"""`train`: its checks, its checkpoints and its result."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxbounds._base import is_key, whole_number
from jaxbounds.tracing import compiled_for
from jaxbounds.training._data import check_data, on_device
from jaxbounds.training._descent import descend
from jaxbounds.training._epochs import Epochs, Progress
from jaxbounds.training._losses import cross_entropy
from jaxbounds.training._penalties import StatefulPenalty
from jaxbounds.training._saving import checked_folder, save
from jaxbounds.training._trainable import Model, Tree, as_trainable


class Run(NamedTuple):
    """What training leaves. With several seeds, every array but `checkpoint_steps` has a leading axis for them.

    Each tree is what `trace` takes: a linen model's variables, or an NNX model's state without its random streams.

    Attributes:
        params: The final tree, batch statistics included.
        initial: The tree before the first step: the usual reference for a bound.
        losses: `losses[t]` is the mean loss on step t's batch, before its update and without the penalty. A seed that
            stops before the others keeps its weights, and its history goes on at those weights.
        steps: The number of updates that were made.
        checkpoints: Trees stacked as `sweep` takes them. The last is `params`. None if they went to a folder.
        checkpoint_steps: The step of each checkpoint.
    """

    params: Tree
    initial: Tree
    losses: np.ndarray
    steps: np.ndarray
    checkpoints: Tree
    checkpoint_steps: np.ndarray

    def __repr__(self) -> str:
        # The weights would fill many screens.
        return f"Run(steps={self.steps}, checkpoint_steps={self.checkpoint_steps}, …)"


def train(
    model: Model,
    optimizer: optax.GradientTransformation,
    x: Tree,
    y: ArrayLike,
    *,
    steps: int,
    batch_size: int | None = None,
    seed: int | Sequence[int] = 0,
    target_loss: float | None = None,
    checkpoint_steps: Iterable[int] = (),
    checkpoint_folder: str | os.PathLike[str] | None = None,
    loss: Callable[[jax.Array, jax.Array], jax.Array] = cross_entropy,
    penalty: Callable[[Tree], jax.Array] | StatefulPenalty | None = None,
    initial: Tree | None = None,
    call_kwargs: Mapping[str, Any] | None = None,
    on_step: Callable[[int], object] | None = None,
    trust_labels: bool = False,
) -> Run:
    """Minimise mean(loss(model(x), y)) + penalty(params), for one seed or for many at once.

    Dropout and batch norm run in training mode: NNX modules are switched to it, and an argument of the model named
    `train`, `training`, `is_training`, `deterministic` or `use_running_average` is set to suit.

    A run has up to three programs: the start, the shuffle and the step. Each call traces them anew, so a value that a
    loss or a penalty closes over is read as it is now, and compiles only those that differ from the 32 latest. Another
    seed, other values of the data or the initial weights, `steps`, `checkpoint_steps` or the value of `target_loss`
    compile nothing, though a first run from `initial` compiles a small start. Nor does another constant learning rate,
    for optimizers that end by multiplying with it, as `sgd`, `adam` and `adamw` do. Any other number inside the model,
    the loss, the penalty or the optimizer compiles the step. A new shape or number of seeds compiles what sees it.

    With `optax.lookahead`, the losses are those of the fast weights. With `optax.contrib.sam`, each step is a whole SAM
    step if `opaque_mode=True`; otherwise the steps uphill count too. `optax.lbfgs` and `optax.polyak_sgd` are given the
    batch's objective and its value. An optimizer that needs more, as `dpsgd` does, raises a `ValueError`.

    Args:
        model: A linen module; or an NNX module, which starts from its own weights and is left unchanged; or a function
            from `nnx.Rngs` to an NNX module, which gives each seed its own initial weights.
        optimizer: Any optax optimizer. It sees `{"params": ...}` for linen, and the `nnx.Param` state for NNX. With
            `lookahead` the results are its slow weights, and with `sam` they are never the perturbed ones.
        x: The inputs, with a leading axis of examples; or a tuple or dict of them, such as `(tokens, mask)`.
        y: Their labels.
        steps: The most updates to make.
        batch_size: The examples in a batch, or None for all. Each epoch shuffles them and drops an incomplete batch.
        seed: Fixes the initial weights, the batches and dropout. A sequence trains one model for each, side by side.
        target_loss: A seed stops when the mean loss of an epoch's batches is at most this.
        checkpoint_steps: Keep the weights after this many updates; 0 is the start. The final ones are always kept.
        checkpoint_folder: A new or empty folder. Checkpoints, step 0 among them, are then written there with Orbax as
            training goes, as `step_T` or `seed_S/step_T`, and not kept in memory. The optimizer's state is not saved.
            The folder may be in a bucket.
        loss: Takes logits and labels, and returns the batch's losses or their mean. By default it is cross-entropy, or
            the logistic loss for one logit, and a sequence's is the mean over the positions that count.
        penalty: Takes a tree like `Run.params`, and returns a scalar; or a `StatefulPenalty`.
        initial: For linen, the variables to start from in place of `model.init`'s.
        call_kwargs: Further keyword arguments for the model.
        on_step: Called after each step with the number of steps so far, as for a progress bar.
        trust_labels: As for `trace`.

    Returns:
        A `Run`.

    Examples:
        >>> import optax
        >>> from jaxbounds import datasets, models, training
        >>> x, y = datasets.digits().train
        >>> run = training.train(models.MLP((32,)), optax.adam(0.01), x, y, steps=20, checkpoint_steps=[0, 10])
        >>> run.checkpoint_steps, bool(run.losses[-1] < run.losses[0])
        (array([ 0, 10, 20]), True)
    """
    (x, y), seeds, wanted = on_device(x, y), np.asarray(seed), set(map(int, checkpoint_steps))
    steps = whole_number("steps", steps, 0)
    _check_options(steps, seeds, wanted)
    batch_size = len(y) if batch_size is None else min(len(y), whole_number("batch_size", batch_size, 1))
    folder = None if checkpoint_folder is None else checked_folder(checkpoint_folder, seeds)
    trainable = as_trainable(model, initial, call_kwargs)
    epochs = Epochs(trainable, optimizer, loss, _as_stateful(penalty), target_loss, len(y), batch_size)
    check_data(trainable, x, y, loss, call_kwargs, trust_labels=trust_labels)

    def for_each_seed(function: Callable, in_axes: tuple[int | None, ...]) -> Callable:
        return jax.vmap(function, in_axes) if seeds.ndim else function

    def batches(key: jax.Array) -> Iterator[tuple[Any, ...]]:
        order = shuffle = None
        if batch_size < len(y):
            shuffle = compiled_for(for_each_seed(epochs.shuffle, (0, None)), key, 0, seldom_run=True)
        for step in range(steps):
            if shuffle is not None and step % epochs.batches == 0:
                order = shuffle(key, step // epochs.batches)
            yield order, step, x, y

    kept: dict[int, Tree] = {}
    losses: list[jax.Array] = []

    def keep(now: Progress) -> None:
        if folder is not None and len(losses) not in kept:
            save(folder, seeds, len(losses), epochs.tree(now))
        kept[len(losses)] = epochs.tree(now) if folder is None else None

    def after_step(now: Progress, batch_loss: jax.Array) -> bool:
        if target_loss is not None and (len(losses) + 1) % epochs.batches == 0 and np.all(np.asarray(now.stopped)):
            return True
        losses.append(batch_loss)
        if on_step is not None:
            on_step(len(losses))
        if len(losses) in wanted:
            keep(now)
        return False

    now = compiled_for(for_each_seed(epochs.start, (0, None)), seeds, x, seldom_run=True)(seeds, x)
    start = epochs.tree(now)
    if 0 in wanted or folder is not None:
        keep(now)
    now = descend(for_each_seed(epochs.step, (0, 0, None, None, None)), now, batches(now.key), after_step)
    keep(now)
    return Run(
        params=epochs.tree(now),
        initial=start,
        losses=np.asarray(jax.device_get(losses)).reshape(-1, *seeds.shape).T,
        steps=np.asarray(now.steps),
        checkpoints=jax.tree.map(lambda *leaves: _stack(leaves, seeds.ndim), *kept.values()),
        checkpoint_steps=np.array(list(kept)),
    )


def _stack(leaves: Sequence[jax.Array], axis: int) -> jax.Array:
    """On the host, which compiles nothing, unless the leaves are random keys or are spread over devices."""
    if is_key(leaves[0]) or len(leaves[-1].devices()) > 1:
        return jnp.stack(leaves, axis)
    return jax.device_put(np.stack(leaves, axis), leaves[-1].sharding if leaves[-1].committed else None)


def _as_stateful(penalty: Callable[[Tree], jax.Array] | StatefulPenalty | None) -> StatefulPenalty:
    if isinstance(penalty, StatefulPenalty):
        return penalty
    if penalty is not None and not callable(penalty):
        raise ValueError(f"penalty is {penalty!r}, but must be a function of the parameters, or a StatefulPenalty.")
    return StatefulPenalty(lambda _: (), lambda tree, _: (jnp.float32(0) if penalty is None else penalty(tree), ()))


def _check_options(steps: int, seeds: np.ndarray, checkpoint_steps: set[int]) -> None:
    if seeds.ndim > 1 or seeds.size == 0 or not np.issubdtype(seeds.dtype, np.integer):
        raise ValueError("seed must be an integer, or a sequence of one or more integers.")
    if outside := sorted(step for step in checkpoint_steps if not 0 <= step <= steps):
        raise ValueError(f"checkpoint_steps holds {outside[0]}, but each must lie between 0 and steps = {steps}.")
