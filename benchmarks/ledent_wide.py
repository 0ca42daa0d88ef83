"""Tests the claims of Ledent 2025 on wide networks whose layers' operator norms are held to 1.

The data and the optimizer are those of notebooks/05_ledent_2025.ipynb. Each net is also cut to 99.9% of its Σσ².
The norms are cut back to 1 every 25 steps and after the last. There is one seed. The weight decay of 0.02 was added
after 0 and 0.005 were seen to lose no rank.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from _timing import hardware, print_table

import jaxbounds as jb

STEPS, STEPS_PER_LIMIT, BATCH, DECAYS = 1500, 25, 100, (5e-3, 2e-2)
# With norms of 1 the logits are too small for the loss to fall. A factor on them changes no rate.
LOGIT_FACTOR = 4
NETS = [("dense", 512), ("dense", 1024), ("conv", 32), ("conv", 64)]
BASELINES = ["spectral_margin", "pac_bayes_spectral", "frobenius_product", "size_independent", "l1_product"]

(x, y), (x_test, y_test) = (
    ((images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)) - 0.3) / 0.35, labels)
    for images, labels in jb.datasets.fashion_mnist()
)
x, y = x[:2000], y[:2000]


def build(kind, width):
    if kind == "dense":
        return jb.models.MLP((width,) * 4, use_bias=False)
    layers = [each for _ in range(3) for each in (nn.Conv(width, (3, 3), strides=2, use_bias=False), nn.relu)]
    return nn.Sequential([*layers, jb.models.MLP((), use_bias=False)])


def train(model, net, params, decay):
    sgd = optax.sgd(optax.cosine_decay_schedule(0.05, STEPS), momentum=0.9)
    optimizer = optax.chain(optax.add_decayed_weights(decay), optax.clip_by_global_norm(2.0), sgd)

    @jax.jit
    def step(params, state, x, y):
        gradient = jax.grad(lambda p: jb.training.cross_entropy(LOGIT_FACTOR * model.apply(p, x), y).mean())(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state, rng = optimizer.init(params), np.random.default_rng(0)
    for number in range(1, STEPS + 1):
        rows = rng.integers(len(x), size=BATCH)
        params, state = step(params, state, x[rows], y[rows])
        if number % STEPS_PER_LIMIT == 0:
            params = jb.training.limit_spectral_norms(net, params, 1.0)
    return params


def figures(net, params):
    given = net, params, jb.observe(net, params, x, y)
    augmented = jb.rates.rank_sparse(*given, rank_tolerance=1e-6, augmented=True)
    rates = augmented, jb.rates.parameter_count(*given), min(float(getattr(jb.rates, n)(*given)) for n in BASELINES)
    lists = jb.stable_ranks(net, params), augmented.terms["rank"], augmented.terms["p"]
    errors = f"{given[2].error:.1%}, {jb.observe(net, params, x_test, y_test).error:.1%}"
    return errors, *(" ".join(f"{value:.3g}" for value in each) for each in lists), *(f"{float(r):.3g}" for r in rates)


def rows():
    for kind, width in NETS:
        model = build(kind, width)
        initial = model.init(jax.random.key(0), x[:1])
        net = jb.trace(model, initial, x[:1])
        for decay in DECAYS:
            params = train(model, net, initial, decay)
            yield f"{kind} {width}", decay, *figures(net, params)
        yield f"{kind} {width}", f"{decay}, then cut", *figures(net, jb.truncate(net, params, energy=0.999))


if __name__ == "__main__":
    print(hardware())
    header = ["net", "weight decay", "training, test error", "stable ranks", "ranks", "p"]
    print_table([*header, "augmented rate", "parameter count", "least norm-based rate"], rows())
