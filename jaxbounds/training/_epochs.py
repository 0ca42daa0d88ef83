"""One seed's run of `train`, as pure functions that are compiled and mapped over seeds."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxbounds.training._descent import Descent, State
from jaxbounds.training._penalties import StatefulPenalty
from jaxbounds.training._trainable import Trainable, Tree


class Progress(NamedTuple):
    state: State  # it carries the model's statistics and the penalty's state
    key: jax.Array
    steps: jax.Array
    epoch_loss: jax.Array  # summed over this epoch's batches so far
    stopped: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Epochs:
    model: Trainable
    optimizer: optax.GradientTransformation
    loss: Callable[[jax.Array, jax.Array], jax.Array]
    penalty: StatefulPenalty
    target_loss: float | None
    size: int
    batch_size: int

    @property
    def batches(self) -> int:
        """The steps in an epoch."""
        return self.size // self.batch_size

    def start(self, seed: jax.Array, x: Tree) -> Progress:
        key = jax.random.key(seed)
        weights, statistics = self.model.init(key, jax.tree.map(lambda array: array[:1], x))
        carried = statistics, self.penalty.init(self.model.merge(weights, statistics))
        state = Descent(self._objective, self.optimizer).start(weights, carried)
        return Progress(state, key, jnp.int32(0), jnp.float32(0), jnp.bool(0))

    def shuffle(self, key: jax.Array, epoch: int) -> jax.Array:
        """Return the examples of each batch of an epoch."""
        order = jax.random.permutation(_subkey(key, 0, epoch), self.size)
        return order[: self.batches * self.batch_size].reshape(self.batches, self.batch_size)

    def step(self, now: Progress, order: jax.Array | None, step: int, x: Tree, y: Tree) -> tuple[Progress, jax.Array]:
        """Return the progress after one more batch, and that batch's loss before the update."""
        batch = step % self.batches
        if order is not None:
            x, y = jax.tree.map(lambda array: array[order[batch]], (x, y))
        state, loss = Descent(self._objective, self.optimizer).step(now.state, _subkey(now.key, 1, step), x, y)
        moved = now._replace(state=state, steps=now.steps + 1)
        if self.target_loss is None:
            return moved, loss

        epoch_loss = jnp.where(batch == 0, 0, now.epoch_loss) + loss.astype(jnp.float32)
        stopped = now.stopped | ((batch == self.batches - 1) & (epoch_loss / self.batches <= self.target_loss))
        kept = jax.tree.map(lambda old, new: jnp.where(stopped, old, new), now, moved)
        return kept._replace(epoch_loss=epoch_loss, stopped=stopped), loss

    def tree(self, now: Progress) -> Tree:
        """Return the tree to keep if training ends here."""
        return self.model.merge(now.state.result(), now.state.carried[0])

    def _objective(self, weights: Tree, carried: Tree, key: jax.Array, x: Tree, y: Tree) -> tuple[jax.Array, Tree]:
        statistics, penalty_state = carried
        logits, moved = self.model.apply(weights, statistics, key, x)
        loss = jnp.mean(self.loss(logits, y))
        penalty, penalty_state = self.penalty.apply(self.model.merge(weights, statistics), penalty_state)
        return loss + penalty, (loss, (moved, penalty_state))


def _subkey(key: jax.Array, purpose: int, count: int) -> jax.Array:
    # NNX initialises with fold_in(key, 0), fold_in(key, 1), ...: stay far from those.
    return jax.random.fold_in(jax.random.fold_in(key, 2**30 + purpose), count)
