"""Blocks that repeat run as loops. They give what float64 gives layer by layer, and compile once."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxbounds as jb
from jaxbounds.network._repeats import Block, blocks
from tests import everything
from tests.nets import lenient, mlp, random_params

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((20, 5), np.float32), RNG.integers(3, size=20)


def leaky(x, slope):
    return (jnp if isinstance(x, jax.Array) else np).where(x >= 0, x, slope * x)


def plain(layer, x):
    for _ in range(8):
        x = leaky(layer(x), 0.1)
    return x


def residual(layer, x):
    for _ in range(4):
        x = x + 0.5 * leaky(layer(leaky(layer(x), 0.1)), 0.1)
    return x


def alternating_slopes(layer, x):
    for index in range(8):
        x = leaky(layer(x), (0.1, 0.3)[index % 2])
    return x


def growing_factors(layer, x):
    for index in range(8):
        x = x + (index + 2) / 16 * leaky(layer(x), 0.1)
    return x


def skips_from_the_input(layer, start):
    x = start
    for _ in range(8):
        x = start + leaky(layer(x), 0.1)
    return x


def skips_past_an_activation(layer, start):
    """The first block reads the input both as the previous block's output and as what all blocks share."""
    x = start
    for _ in range(8):
        x = start + layer(leaky(x, 0.1))
    return x


def run(body, params, x, read=None):
    remaining = iter(params)

    def layer(x):
        weights = next(remaining)
        if read is not None:
            read.append(x)
        return x @ weights["w"] + weights["b"][None]

    return layer(body(layer, x))


@pytest.mark.parametrize(
    ("body", "repeats"),
    [
        (plain, 8),
        (residual, 4),
        (alternating_slopes, 4),
        (growing_factors, 1),
        (skips_from_the_input, 1),
        (skips_past_an_activation, 7),
    ],
)
def test_against_float64(body, repeats):
    params = random_params(0, (5,) * 9 + (3,))
    net = jb.trace(lambda p, x: run(body, p, x), params, X)
    assert max(block.repeats for block in blocks(net._graph)) == repeats

    read, own = [], np.eye(3, dtype=bool)[Y]
    logits = run(body, params, np.float64(X), read)
    sample = jb.observe(net, params, X, Y)
    np.testing.assert_allclose(sample.margins, logits[own] - np.where(own, -np.inf, logits).max(1), atol=1e-5)
    np.testing.assert_allclose(sample.activation_norms, np.linalg.norm(read, axis=(1, 2)), rtol=1e-5)
    np.testing.assert_allclose(sample.patch_norms, np.linalg.norm(read, axis=2).max(1), rtol=1e-5)

    def paths(params):
        """With every weight and input positive, the activations do nothing and the logits sum the paths."""
        return run(body, jax.tree.map(abs, params), np.ones((1, 5))).sum()

    value, gradient = jax.value_and_grad(lambda p: jb.measures.path_norm(net, p, p=1).value)(params)
    assert value == pytest.approx(paths(params), rel=1e-4)
    for ours, theirs in zip(*map(jax.tree.leaves, (gradient, jax.grad(paths)(params))), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_repeated_convolutions_of_bytes():
    def model(kernels, x):
        x = x.astype(jnp.float32)
        for kernel in kernels:
            x = jnp.tanh(lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")))
        return x.mean(1)

    kernels, x = list(RNG.standard_normal((5, 3, 2, 2), np.float32) / 3), RNG.integers(3, size=(4, 6, 2), dtype="u1")
    net, logits = jb.trace(model, kernels, x), model(kernels, x)
    assert max(block.repeats for block in blocks(net._graph)) == 5
    np.testing.assert_allclose(jb.observe(net, kernels, x, [0] * 4).margins, logits[:, 0] - logits[:, 1], atol=1e-6)


def gated(layer, x):
    for _ in range(8):
        x = x * jnp.tanh(layer(x)) + x
    return x


def gated_by_the_input(layer, x):
    is_open = x > 0
    for _ in range(8):
        x = jnp.where(is_open, jnp.tanh(layer(x)), x)
    return x


def gated_by_what_the_loop_made(layer, start):
    """The last gate is read after the loop, so its block cannot be in it."""
    x = jnp.tanh(layer(jnp.sin(start)))
    for _ in range(7):
        gate = start > 0.3
        x = jnp.where(gate, jnp.tanh(layer(x)), x)
    return jnp.where(gate, 2 * x, x)


def alternating_powers(layer, x):
    for index in range(8):
        x = x + jnp.tanh(layer(x)) ** (2 + index % 2)
    return x


def growing_thresholds(layer, x):
    for index in range(8):
        x = jnp.where(x * x > index / 8 * jnp.arange(5.0)[None], jnp.tanh(layer(x)), x)
    return x


def through_whole_numbers(layer, x):
    for _ in range(8):
        x = (jnp.tanh(layer(x)) * 3).astype(jnp.int32) + 2**24 + 1
        x = (x % 5).astype(jnp.float32)
    return x


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        (gated, True),
        (gated_by_the_input, True),
        (gated_by_what_the_loop_made, True),
        (alternating_powers, True),
        (growing_thresholds, False),
        (through_whole_numbers, None),
    ],
)
def test_blocks_without_a_gain_give_what_the_model_gives(body, loops):
    params = random_params(0, (5,) * 9 + (3,))
    net = jb.trace(lambda p, x: run(body, p, x), params, X)
    assert loops in (None, max(block.repeats for block in blocks(net._graph)) > 1)
    logits, own = run(body, params, jnp.asarray(X)), np.eye(3, dtype=bool)[Y]
    expected = logits[own] - np.where(own, -np.inf, logits).max(1)
    np.testing.assert_allclose(jb.observe(net, params, X, Y).check().margins, expected, rtol=1e-4, atol=1e-4)


STEPS = [
    lambda layer, a, b, copy: jnp.tanh(layer(a)),
    lambda layer, a, b, copy: layer(jnp.sin(a)) / 2 + b,
    lambda layer, a, b, copy: jnp.tanh(a) * jnp.cos(b),
    lambda layer, a, b, copy: jnp.where(a > 0.1, b, -b),
    lambda layer, a, b, copy: jnp.sin(a + copy // 5 * b),
]


@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 5)] * 2), max_size=2), *[st.integers(0, 5)] * 3)
def test_copies_that_read_any_earlier_values_give_what_the_model_gives(steps, first, other, last):
    def body(layer, start):
        shared = [start, jnp.cos(start), jnp.tanh(layer(jnp.sin(start)))]
        x = shared[first % 3]
        for copy in range(6):
            values = [*shared, x]
            for step, a, b in steps:
                values.append(step(layer, values[-1 - a % len(values)], values[-1 - b % len(values)], copy))
            x = STEPS[1](layer, values[-1], values[-1 - other % len(values)], copy)
        return x + jnp.sin(values[-1 - last % len(values)]) if last else x

    params = random_params(0, (5,) * 22)
    net = jb.trace(lambda p, x: run(body, p, x), params, X)
    logits, own = run(body, params, jnp.asarray(X)), np.eye(5, dtype=bool)[Y]
    expected = logits[own] - np.where(own, -np.inf, logits).max(1)
    np.testing.assert_allclose(jb.observe(net, params, X, Y).check().margins, expected, rtol=1e-3, atol=1e-3)


def test_transformer_blocks_are_one_loop_with_the_model_s_own_gains(monkeypatch):
    model = jb.models.Transformer(4, 5, 2, vocabulary=3, length=3)
    x = RNG.integers(3, size=(4, 3), dtype="i4"), np.tri(4, 3, dtype="i4")
    kinds, y = jax.eval_shape(model.init, jax.random.key(0), *x), x[0][::-1]
    params = jax.tree.map(lambda kind: RNG.standard_normal(kind.shape, np.float32) / 2, kinds)
    net = jb.trace(model, params, x, trust_labels=True)
    assert max(block.repeats for block in blocks(net._graph, True)) >= 4

    def margins(probes):
        def interceptor(method, args, kwargs, context):
            output = method(*args, **kwargs)
            return output + probes[context.module.name] if context.module.name in probes else output

        with nn.intercept_methods(interceptor), lenient():
            logits, own = model.apply(params, *x), np.eye(3, dtype=bool)[y]
        each = jnp.where(own, logits, 0).sum(2) - jnp.where(own, -jnp.inf, logits).max(2)
        return each.mean(1).sum(), each

    looped = jb.observe(net, params, x, y, gains=True).check()
    probes = {f"block_{index}.mlp_out": np.zeros((4, 3, 4), np.float32) for index in range(5)}
    gradients, expected = jax.jit(jax.grad(margins, has_aux=True))(probes)
    np.testing.assert_allclose(looped.margins, expected, atol=1e-4)
    for name, gradient in gradients.items():
        logs = jb.extend.measured_gains(looped).gradients[:, net.layer_names.index(name)]
        np.testing.assert_allclose(np.exp(logs), np.linalg.norm(gradient, axis=(1, 2)), rtol=1e-3)

    monkeypatch.setattr("jaxbounds.network._walk.blocks", lambda graph, _: [Block(range(1, len(graph.nodes)), 1)])
    # Another chunk size makes another program.
    unrolled = jb.observe(net, params, x, y, gains=True, batch_size=5)
    found = [
        (sample.margins, jax.tree.map(jnp.exp, jb.extend.measured_gains(sample)[:2])) for sample in (looped, unrolled)
    ]
    chex.assert_trees_all_close(*found, rtol=1e-3, atol=1e-4)


REFUSED = ["spectral_log_covering_number", "bounds.spectral_margin_original"]
REFUSED += ["unit_capacities", "unit_impacts", "rates.unit_wise", "bounds.unit_wise", "bounds.convex_net"]


def test_depth_adds_no_arithmetic_to_any_program():
    def arithmetic(depth):
        params = random_params(0, (5,) + (10,) * depth + (3,))
        net = jb.trace(mlp, params, X)

        def columns(params):
            results = everything.of_a_network(net, params, X, Y, refused=REFUSED)
            del results["disagreement"]  # which calls the model's own code
            return [result.log_value for result in results.values() if isinstance(result, jb.Measure | jb.Bound)]

        text = jax.jit(columns).lower(params).as_text()
        return [text.count(f"stablehlo.{name}") for name in ("reduce", "dot_general", "log", "multiply", "while")]

    # Only the model's own code grows, which `observe` runs to check the graph.
    assert np.subtract(arithmetic(30), arithmetic(6)).tolist() == [0, 24, 0, 0, 0]
