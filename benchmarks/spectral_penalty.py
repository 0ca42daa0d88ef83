"""What each penalty and the projection add to a training step: the 784-512-512-10 MLP at batch 128.

Run as `python benchmarks/spectral_penalty.py [--all]`. Without `--all`, only the spectral penalties are timed.
"""

import argparse
import functools

import jax
import numpy as np
import optax
from _timing import best_times, hardware, print_table

import jaxbounds as jb
from jaxbounds import training
from jaxbounds.tracing import compiled_for
from jaxbounds.training._epochs import Epochs
from jaxbounds.training._loop import _as_stateful
from jaxbounds.training._trainable import as_trainable

MODEL = jb.models.MLP((512, 512))
RANDOM = np.random.default_rng(0)
X, Y = jax.device_put((RANDOM.random((1280, 784), np.float32), RANDOM.integers(10, size=1280, dtype=np.int32)))


def train_stepper(optimizer, penalty, steps):
    """Runs the compiled step that `train` runs. A call of `train` itself would time its tracing too."""
    optimizer, penalty = optax.with_extra_args_support(optimizer), _as_stateful(penalty)
    epochs = Epochs(as_trainable(MODEL, None, None), optimizer, training.cross_entropy, penalty, None, len(X), 128)
    start = jax.jit(epochs.start)(0, X)
    order = epochs.shuffle(start.key, 0)
    advance = compiled_for(epochs.step, start, order, 0, X, Y)

    def run():
        state = start
        for step in range(steps):
            state, _ = advance(state, order, step, X, Y)
        return state.state.weights

    jax.block_until_ready(advance(start, order, 0, X, Y))
    return run


def own_stepper(optimizer, penalty, steps):
    """A user's own loop, which donates its buffers and so spends less on everything but the penalty."""
    penalty, x, y = _as_stateful(penalty), X[:128], Y[:128]

    def objective(params, vectors, x, y):
        value, vectors = penalty.apply(params, vectors)
        return training.cross_entropy(MODEL.apply(params, x), y).mean() + value, vectors

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state, x, y):
        params, moments, vectors = state
        gradient, vectors = jax.grad(objective, has_aux=True)(params, vectors, x, y)
        updates, moments = optimizer.update(gradient, moments, params)
        return optax.apply_updates(params, updates), moments, vectors

    params = jax.jit(MODEL.init)(jax.random.key(0), x)
    start = params, optimizer.init(params), penalty.init(params)

    def run():
        state = jax.tree.map(jax.numpy.copy, start)
        for _ in range(steps):
            state = advance(state, x, y)
        return state

    jax.block_until_ready(run())
    return run


def rows(name, optimizer, net, everything, stepper=train_stepper):
    cases = {
        "nothing": (optimizer, None, 40),
        "spectral_penalty": (optimizer, training.spectral_penalty(net, 1e-3), 40),
        "spectral_complexity_penalty": (optimizer, training.spectral_complexity_penalty(net, 1e-3), 40),
    }
    if everything:
        cases["path_norm_penalty"] = optimizer, training.path_norm_penalty(net, 1e-3), 10
        cases["schatten_penalty"] = optimizer, training.schatten_penalty(net, 1e-3), 2
        for method in ("products", "scale", "clip"):
            projected = optax.chain(optimizer, training.spectral_projection(net, 1.5, method=method))
            cases[f"spectral_projection, {method}"] = projected, None, 2 if method == "clip" else 10
    # One call can be off by more than a light penalty costs, so each figure is the best of many, taken in turns.
    times = best_times({case: stepper(*parts) for case, parts in cases.items()}, rounds=30, pause=0.02)
    times = {case: seconds / cases[case][2] for case, seconds in times.items()}
    return [(name, case, f"{1e3 * time:.2f}", f"{time / times['nothing'] - 1:+.0%}") for case, time in times.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    everything = parser.parse_args().all
    net = jb.trace(MODEL, jax.eval_shape(MODEL.init, jax.random.key(0), X), X)
    print(hardware())
    sgd, adam = optax.sgd(0.01), optax.adam(1e-3)
    table = rows("train, SGD", sgd, net, False) + rows("train, Adam", adam, net, everything)
    table += rows("own, SGD", sgd, net, False, own_stepper) + rows("own, Adam", adam, net, False, own_stepper)
    print_table(["loop", "with", "ms a step", "added"], table)


if __name__ == "__main__":
    main()
