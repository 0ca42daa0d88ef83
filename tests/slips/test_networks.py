"""Readings of a model that would give the numbers of another network."""

import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbounds as jb
from tests.nets import each_way, lenient

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=(20, 3))), np.arange(20) % 2


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def top_by_differences(logits, trained):
    """The largest eigenvalue of the cross-entropy's Hessian in one float64 vector."""

    def loss(w):
        z = logits(w)
        return np.mean(np.logaddexp(z[:, 0], z[:, 1]) - z[np.arange(len(Y)), Y])

    steps = 1e-4 * np.eye(len(trained))
    ends = [
        [sum(s * t * loss(trained + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps] for b in steps
    ]
    return np.linalg.eigvalsh(np.array(ends) / 4e-8)[-1]


class Table(nnx.Variable):
    pass


class Fourier(nnx.Module):
    def __init__(self, t, a):
        self.t, self.a = Table(jnp.asarray(t)), nnx.Param(jnp.asarray(a))

    def __call__(self, x):
        return jnp.sin(4 * x @ self.t[...]) @ self.a[...]


class LinenFourier(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.sin(4 * x @ self.get_variable("tables", "t")) @ self.get_variable("params", "a")


@pytest.mark.parametrize("way", ["nnx", "nnx function", "linen", "stopped weight", "stopped activation"])
def test_what_does_not_train_is_not_in_the_curvature(way):
    t, a, stop = normal(3, 4), normal(4, 2), jax.lax.stop_gradient
    definition, state = nnx.split(module := Fourier(t, a))
    model, params = {
        "nnx": (module, state),
        "nnx function": (lambda state, x: nnx.merge(definition, state)(x), state),
        "linen": (LinenFourier(), {"tables": {"t": t}, "params": {"a": a}}),
        "stopped weight": (lambda p, x: jnp.sin(4 * x @ stop(p["t"])) @ p["a"], {"t": t, "a": a}),
        "stopped activation": (lambda p, x: jax.jit(stop)(jnp.sin(4 * x @ p["t"])) @ p["a"], {"t": t, "a": a}),
    }[way]
    expected = top_by_differences(lambda w: np.sin(4 * np.float64(X) @ t) @ w.reshape(4, 2), np.float64(a).ravel())
    assert jb.curvature.top_eigenvalue(jb.trace(model, params, X), params, X, Y).value == pytest.approx(
        expected, rel=3e-3
    )


def test_equinox_keeps_what_does_not_train_in_its_state():
    class Normed(eqx.Module):
        norm: eqx.nn.BatchNorm
        w: jax.Array

        def __init__(self):
            self.norm = eqx.nn.BatchNorm(3, "batch", channelwise_affine=False, mode="batch")
            self.w = jnp.asarray(normal(3, 2))

        def __call__(self, x, state):
            x, state = self.norm(x, state)
            return x @ self.w, state

    def run(model, state, x):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    with lenient():
        model, state = eqx.nn.make_with_state(Normed)()
        for _ in range(3):
            state = run(model, state, X)[1]
    params = eqx.nn.inference_mode(model), state
    net = jb.trace(lambda pair, x: run(*pair, x)[0], params, X)
    with lenient():
        normed = np.float64(jax.vmap(lambda x: params[0].norm(x, state)[0])(X))
    expected = top_by_differences(lambda w: normed @ w.reshape(3, 2), np.float64(model.w).ravel())
    assert jb.curvature.top_eigenvalue(net, params, X, Y).value == pytest.approx(expected, rel=3e-3)


def test_fisher_rao_takes_a_loss_with_its_own_backward_pass():
    squared = jax.custom_vjp(lambda out, y: (out[:, 0] - y) ** 2 / 2)
    squared.defvjp(lambda out, y: (squared(out, y), out[:, 0] - y), lambda gap, g: ((gap * g)[:, None], -gap * g))
    params, y = {"w": normal(3, 1)}, normal(20)
    outputs = (np.float64(X) @ params["w"])[:, 0]
    found = jb.curvature.fisher_rao(jb.trace(lambda p, x: x @ p["w"], params, X), params, X, y, loss=squared)
    assert found.value == pytest.approx(np.sqrt(np.mean(((outputs - y) * outputs) ** 2)), rel=1e-5)


def test_keras_paths_that_repeat_or_do_not_match_are_refused():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    def block():
        start = keras.Input((3,))
        return keras.Model(start, keras.layers.Dense(3, activation="relu", name="fc")(start))

    def plain():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)], name="net")

    with lenient():
        start = keras.Input((3,))
        nested, first, second = keras.Model(start, block()(block()(start))), plain(), plain()
        expected = nested(X)
    with pytest.raises(ValueError, match="more than one"):
        jb.trace(nested, {v.path: v.value for v in nested.weights}, X)
    np.testing.assert_allclose(jb.trace(nested, nested.get_weights(), X).apply(nested.get_weights(), X), expected, 1e-5)
    with pytest.raises(ValueError, match="has no variable"):
        jb.trace(second, {v.path: v.value for v in (*first.weights[2:], *second.weights[:2])}, X)


@pytest.mark.parametrize("guided", [False, True])
def test_each_expert_is_cut_by_itself(guided):
    params, x = {"down": normal(3, 6, 4)}, normal(50, 3, 6)
    net = jb.trace(lambda p, h: jnp.einsum("bef,efc->bec", h, p["down"]).reshape(len(h), -1), params, x)
    inputs = x if guided else None
    np.testing.assert_allclose(jb.truncate(net, params, rank=4, inputs=inputs)["down"], params["down"], atol=1e-6)
    down = np.float64(params["down"])
    best = np.linalg.svd(np.einsum("bef,efc->ebc", x, down) if guided else down)[2][:, :2]
    np.testing.assert_allclose(
        jb.truncate(net, params, rank=2, inputs=inputs)["down"], down @ best.mT @ best, atol=2e-4
    )
    (parts,) = jb.split_layers(net, params, budget=3 * 2 * (6 + 4), inputs=inputs).values()
    assert parts.rank.tolist() == [2, 2, 2]
    if guided:
        # With inputs, a budget follows the loss, and a rank gives the least change of the outputs.
        assert np.linalg.matrix_rank(parts.left @ parts.right, tol=1e-4).tolist() == [2, 2, 2]
        (parts,) = jb.split_layers(net, params, rank=2, inputs=inputs).values()
    np.testing.assert_allclose(parts.left @ parts.right, down @ best.mT @ best, atol=2e-4)


@each_way
@pytest.mark.parametrize("huge", [1e4, 1e5])
def test_a_guided_cut_survives_one_huge_channel(way, huge):
    params, x = {"w": normal(32, 24)}, normal(200, 32) * np.float32([huge] + [1] * 31)
    net = jb.trace(lambda p, x: x @ p["w"], params, x)
    least = np.linalg.norm(np.linalg.svdvals(np.float64(x) @ params["w"])[8:])
    cut = np.float64(way(jb.truncate, net, params, rank=8, inputs=x)["w"])
    assert np.linalg.norm(x @ (cut - params["w"])) == pytest.approx(least, rel=2e-3)


def test_a_limit_on_a_query_means_the_same_in_linen_and_nnx():
    x, linen = normal(1, 5, 8), nn.MultiHeadDotProductAttention(2)
    module = nnx.MultiHeadAttention(2, 8, decode=False, deterministic=True, rngs=nnx.Rngs(0))
    with lenient():
        trees = [(linen, linen.init(jax.random.key(0), x)), (module, nnx.state(module))]
    for model, params in trees:
        params = jax.tree.map(lambda w: 5 * w, params)
        limited = jb.training.limit_spectral_norms(jb.trace(model, params, x), params, {"query": 1.0})
        kernel = jax.tree.leaves(limited.get("params", limited)["query"]["kernel"])[0]
        assert np.linalg.norm(np.float64(kernel).reshape(8, 8), 2) == pytest.approx(0.998, abs=1e-4)


def test_a_map_over_the_batch_is_read_and_ragged_dot_is_named():
    params = {"w": normal(3, 4), "v": normal(4, 2), "experts": normal(2, 3, 2)}
    net = jb.trace(lambda p, x: jax.lax.map(lambda row: jnp.tanh(row @ p["w"]) @ p["v"], x), params, X)
    assert net.layer_names == ("w", "v") and jb.observe(net, params, X, Y).status == 0
    np.testing.assert_allclose(net.apply(params, X), np.tanh(X @ params["w"]) @ params["v"], atol=1e-5)

    def routed(p, x):
        order = jnp.argsort(choice := (x[:, 0] > 0).astype(jnp.int32))
        return jax.lax.ragged_dot(x[order], p["experts"], jnp.bincount(choice, length=2))[jnp.argsort(order)]

    with pytest.raises(jb.UnsupportedError, match="ragged_dot"):
        jb.trace(routed, params, X)
