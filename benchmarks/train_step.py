"""What `monitor` and the cap cost inside a train step, beside other ways to find a spectral norm."""

import functools
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import best_times, hardware, print_table
from optax.contrib import MuonDimensionNumbers

import jaxbounds as jb

WIDTH, HEADS, BLOCKS, VOCABULARY, BATCH, LENGTH = 512, 8, 4, 256, 16, 256
LAST_TWO = MuonDimensionNumbers(-2, -1)
RNG = np.random.default_rng(0)


def gaussian(*shape):
    return jnp.asarray(RNG.standard_normal(shape, np.float32) / shape[-2] ** 0.5)


def transformer_params():
    blocks = {name: gaussian(BLOCKS, WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
    blocks |= {"up": gaussian(BLOCKS, WIDTH, 4 * WIDTH), "down": gaussian(BLOCKS, 4 * WIDTH, WIDTH)}
    return {"embed": gaussian(VOCABULARY, WIDTH), "blocks": blocks, "head": gaussian(WIDTH, VOCABULARY)}


def transformer_loss(params, tokens):
    def block(h, w):
        heads = [
            (jax.nn.standardize(h) @ w[name]).reshape(*h.shape[:2], HEADS, -1) for name in ("query", "key", "value")
        ]
        h += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(h.shape) @ w["out"]
        return h + jax.nn.gelu(jax.nn.standardize(h) @ w["up"]) @ w["down"], None

    h = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["blocks"])[0]
    return optax.softmax_cross_entropy_with_integer_labels(jax.nn.standardize(h) @ params["head"], tokens[:, 1:]).mean()


def true_norms(tree):
    return np.concatenate([np.ravel(np.linalg.norm(np.float64(w), 2, (-2, -1))) for w in jax.tree.leaves(tree)])


def compilation(function, *arguments):
    """Seconds to trace, lower and compile, at best of two, and the program."""
    seconds = []
    for _ in range(2):
        jax.clear_caches()
        start = time.perf_counter()
        program = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments).compile()
        seconds.append(time.perf_counter() - start)
    return min(seconds), program


class Normalized(nn.Module):
    """Flax's `SpectralNorm` round a dense layer. It keeps its estimate of the norm as a statistic."""

    features: int

    @nn.compact
    def __call__(self, x):
        return nn.SpectralNorm(nn.Dense(self.features, use_bias=False, name="dense"))(x, update_stats=True)


def by_flax(tree, steps):
    def of_one(w):
        model, x = Normalized(w.shape[1]), w[:1, :1] * jnp.ones((1, len(w)))
        stats = model.init(jax.random.key(0), x)["batch_stats"]

        def update(stats, _):
            variables = {"params": {"dense": {"kernel": w}}, "batch_stats": stats}
            return model.apply(variables, x, mutable="batch_stats")[1]["batch_stats"], None

        return min(jax.tree.leaves(jax.lax.scan(update, stats, length=steps)[0]), key=jnp.size)

    return jnp.concatenate([jax.vmap(of_one)(w.reshape(-1, *w.shape[-2:])) for w in jax.tree.leaves(tree)])


def watching():
    params, tokens = transformer_params(), RNG.integers(VOCABULARY, size=(BATCH, LENGTH + 1))
    optimizer = optax.contrib.muon(1e-2, muon_weight_dimension_numbers=jax.tree.map(lambda _: LAST_TWO, params))
    stored, state = jb.matrices(params, LAST_TWO), optimizer.init(params)

    def step(params, state, tokens, *, watched):
        gradients = jax.grad(transformer_loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        metrics = [jb.monitor(stored, tree) for tree in (params, gradients, updates) if watched]
        return optax.apply_updates(params, updates), state, metrics

    (plain, program), (watched, _) = (
        compilation(functools.partial(step, watched=flag), params, state, tokens) for flag in (False, True)
    )
    one_step = best_times({"": lambda: program(params, state, tokens)}, rounds=2)[""]
    print(f"A step takes {one_step:.2f} s. It compiles in {plain:.1f} s, and with its weights, gradients and")
    print(f"updates watched in {watched:.1f} s, which is {watched / plain:.2f}× as long.")
    rows = []
    for name, tree in {"[2, 2048, 512]": {"w": gaussian(2, 2048, 512)}, "the transformer": params}.items():
        net, truth = jb.matrices(tree, LAST_TWO), true_norms(tree)
        ways = {
            "`monitor`": lambda tree, net=net: jnp.stack(list(jb.monitor(net, tree)["spectral_norm"].values())),
            "`jnp.linalg.norm(ord=2)`": lambda tree: jnp.concatenate(
                [jnp.ravel(jnp.linalg.norm(w, 2, (-2, -1))) for w in jax.tree.leaves(tree)]
            ),
            "Flax's `SpectralNorm`, 1 update": functools.partial(by_flax, steps=1),
            "Flax's `SpectralNorm`, 16 updates": functools.partial(by_flax, steps=16),
        }
        calls = {way: functools.partial(jax.jit(function), tree) for way, function in ways.items()}
        errors = {way: abs(np.asarray(call()) / truth - 1).max() for way, call in calls.items()}
        for way, seconds in best_times(calls, budget=1).items():
            share = f"{seconds / one_step:.1%}" if tree is params else ""
            rows.append([name, way, f"{1e3 * seconds:.1f}", share, f"{errors[way]:.2%}"])
    print_table(["tree", "by", "ms", "of the step", "largest error"], rows)


def cap_against_muon(tree):
    """Every singular value lies between 0.9 and 1.03 of the limit."""

    def pressing(w):
        left, values, right = np.linalg.svd(w, full_matrices=False)
        return jnp.asarray((left * np.linspace(1.025, 0.9, values.shape[-1], dtype=np.float32)) @ right)

    tree = jax.tree.map(pressing, tree)
    zeros, stored = jax.tree.map(jnp.zeros_like, tree), jb.matrices(tree, LAST_TWO)
    ways = {"Muon": optax.contrib.muon(1e-2, muon_weight_dimension_numbers=jax.tree.map(lambda _: LAST_TWO, tree))}
    ways["cap"] = jb.training.spectral_projection(stored, 1.0)
    calls = {
        name: functools.partial(jax.jit(way.update), tree if name == "Muon" else zeros, way.init(tree), tree)
        for name, way in ways.items()
    }
    times, largest = best_times(calls), true_norms(optax.apply_updates(tree, calls["cap"]()[0])).max()
    return (
        f"{1e3 * times['Muon']:.0f}",
        f"{1e3 * times['cap']:.0f}",
        f"{times['cap'] / times['Muon']:.2f}×",
        f"{largest:.4f}",
    )


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        for channels in (16, 32):
            x = nn.avg_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def capped_convolutions():
    model, x, y = Convolutional(), gaussian(64, 28, 28, 1), RNG.integers(10, size=64)
    params = model.init(jax.random.key(0), x)
    net = jb.trace(model, params, x)
    cap = jb.training.spectral_projection(net, 1.0, layers="conv")

    def step(optimizer, params, state):
        gradients = jax.grad(lambda p: jb.training.cross_entropy(model.apply(p, x), y).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def run(compiled, state, params=params):
        for _ in range(20):
            params, state = compiled(params, state)
        return params

    optimizers = {"plain": optax.adam(1e-3), "cap": optax.chain(optax.adam(1e-3), cap)}
    calls = {
        n: functools.partial(run, jax.jit(functools.partial(step, o)), o.init(params)) for n, o in optimizers.items()
    }
    times, norms = best_times(calls, rounds=4), jb.spectral_norms(net, calls["cap"]())[:2]
    ratio = f"{times['cap'] / times['plain']:.2f}×"
    return f"{50 * times['plain']:.1f}", f"{50 * times['cap']:.1f}", ratio, f"{norms.max():.4f}"


def capping():
    rows = {
        "[2, 2048, 512]: Muon's update, and the cap": lambda: cap_against_muon({"w": gaussian(2, 2048, 512)}),
        "the transformer: likewise": lambda: cap_against_muon(transformer_params()),
        "the CNN: a step with Adam, and with the cap too": capped_convolutions,
    }
    print_table(["", "ms", "ms", "ratio", "largest norm after it"], ([name, *row()] for name, row in rows.items()))


if __name__ == "__main__":
    print(hardware())
    {"monitor": watching, "cap": capping}[sys.argv[1]]()
