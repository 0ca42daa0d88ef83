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
from jaxbounds.training._loop import _as_stateful

MODEL = jb.models.MLP((512, 512))
RANDOM = np.random.default_rng(0)
X, Y = jax.device_put((RANDOM.random((1280, 784), np.float32), RANDOM.integers(10, size=1280, dtype=np.int32)))


def stepper(optimizer, penalty, steps):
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


def rows(name, optimizer, net, everything):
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
    # Each case takes turns with the plain step alone, since a heavy case disturbs the times of those beside it.
    plain = stepper(*cases.pop("nothing"))
    for case, parts in cases.items():
        times = best_times({"plain": plain, case: stepper(*parts)}, rounds=20 if parts[2] == 40 else 4, pause=0.05)
        before, after = times["plain"] / 40, times[case] / parts[2]
        yield name, case, f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{after / before - 1:+.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    everything = parser.parse_args().all
    net = jb.trace(MODEL, jax.eval_shape(MODEL.init, jax.random.key(0), X), X)
    print(hardware())
    sgd, adam = optax.sgd(0.01), optax.adam(1e-3)
    table = [*rows("SGD", sgd, net, False), *rows("Adam", adam, net, everything)]
    print_table(["optimizer", "with", "ms without it", "ms with it", "added"], table)


if __name__ == "__main__":
    main()
