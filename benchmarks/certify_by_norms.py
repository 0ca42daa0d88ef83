"""A certificate for Fashion-MNIST from norms alone: `bounds.convex_net` of a net with one hidden layer.

    python benchmarks/certify_by_norms.py            # train, and write by_norms.npz
    python benchmarks/certify_by_norms.py --check    # only read the weights

The task is classes 0–4 against 5–9. The last line is JSON. The test images choose nothing.
"""

import argparse
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _image_features import image_features

import jaxbounds as jb

WEIGHTS = Path(__file__).with_name("by_norms.npz")
DELTA, UNITS, STEPS, BATCH = 0.05, 32, 3000, 500
# A front end is one of a family of this size, which docs/fashion-mnist.md lists. It includes the form of the bound.
CANDIDATES = 2**57


def two_class_inputs(groups):
    """Each map less its mean over the image."""
    return [cells - cells.mean((1, 2), keepdims=True) for name, cells in groups.items() if name != "second order"]


def unit_rows(maps):
    """An image's maps in one row of length 1."""
    rows = np.concatenate([each.reshape(len(each), -1) for each in maps], 1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)


def model(params, x):
    return jax.nn.relu(x @ params["u"]) @ params["v"]


def bound_of(params, x, y, delta):
    net = jb.trace(model, params, x)
    sample = jb.observe(net, params, x, y)
    print(bound := jb.bounds.convex_net(net, params, sample, margin=1.0, delta=delta / CANDIDATES, refined=True))
    return float(bound.check().value)


def errors_of(params, x, y):
    return int((jb.observe(jb.trace(model, params, x), params, x, y).check().margins <= 0).sum())


def two_classes(training, test, params):
    (x, y), (x_test, y_test) = ((x, (y >= 5).astype(np.int32)) for x, y in (training, test))
    params = params or train(x, y, 1)
    return params, bound_of(params, x, y, DELTA), errors_of(params, x_test, y_test) / len(y_test)


def train(x, y, outputs, steps=STEPS):
    """The loss starts as a hinge, which has a slope everywhere, and ends as the ramp of the bound."""
    rng = np.random.default_rng(0)
    params = {"u": rng.normal(0, 0.02, (x.shape[1], UNITS)), "v": rng.normal(0, 0.1, (UNITS, outputs))}
    params = jax.tree.map(jnp.float32, params)
    penalty = jb.training.convex_net_penalty(jb.trace(model, params, x), params, x)
    adam = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    @jax.jit
    def step(params, state, done, x, y):
        def objective(params):
            margins = jb.margin(model(params, x), y)
            loss = jnp.clip(1 - margins, 0, 1) + jnp.clip(1 - 2 * done, 0, 1) * jax.nn.relu(-margins)
            return loss.mean() + jnp.clip(0.3 + done, 0, 1) * penalty(params)

        updates, state = adam.update(jax.grad(objective)(params), state)
        return optax.apply_updates(params, updates), state

    state = adam.init(params)
    for number in range(steps):
        rows = rng.integers(len(x), size=BATCH)
        params, state = step(params, state, number / steps, x[rows], y[rows])
    # The bound rounds A up to a power of 1.01, so the weights may as well grow to just below that.
    size = float(np.linalg.norm(params["u"], axis=0) @ np.linalg.norm(params["v"], axis=1))
    return {"u": params["u"], "v": params["v"] * (0.9995 * 1.01 ** round(math.log(size, 1.01)) / size)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="read the weights without training")
    parser.add_argument("--data", type=Path, help="a folder that holds Fashion-MNIST's four files")
    options = parser.parse_args()
    splits = [(unit_rows(two_class_inputs(image_features(x))), y) for x, y in jb.datasets.fashion_mnist(options.data)]
    saved = jb.checkpoints.load(WEIGHTS, subtree="two_classes") if options.check else None
    params, bound, error = two_classes(*splits, saved)
    if not options.check:
        np.savez(WEIGHTS, **{f"two_classes/{leaf}": array for leaf, array in params.items()})
    print(json.dumps({"two_classes": {"bound": bound, "test_error": round(error, 4)}}))


if __name__ == "__main__":
    main()
