"""Inputs that are pytrees, outputs that are records, and the models of Haiku and Keras."""

import collections
import os
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests.nets import lenient

RNG = np.random.default_rng(0)
PARAMS = {"e": RNG.standard_normal((9, 4), np.float32), "w": RNG.standard_normal((4, 3), np.float32)}
TOKENS, MASK, Y = RNG.integers(9, size=(30, 5)), np.tri(30, 5, dtype=np.int32), RNG.integers(3, size=30)
LOGITS = (PARAMS["e"][TOKENS] * MASK[..., None]).sum(1) @ PARAMS["w"]
ERROR = np.mean(LOGITS.argmax(1) != Y)
X = RNG.standard_normal((30, 4), np.float32)
Output = collections.namedtuple("Output", "hidden logits")


def pooled(p, input_ids, attention_mask):
    return (p["e"][input_ids] * attention_mask[..., None]).sum(1) @ p["w"]


BY_NAME = {"input_ids": TOKENS, "attention_mask": MASK}


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (pooled, (TOKENS, MASK)),
        (pooled, BY_NAME),
        (pooled, collections.UserDict(BY_NAME)),
        (lambda p, x: Output(x[0], pooled(p, *x)), (TOKENS, MASK)),
        (lambda p, x: {"logits": pooled(p, x["a"][0], x["b"]), "other": x["b"]}, {"a": (TOKENS,), "b": MASK > 0}),
        (lambda p, x: types.SimpleNamespace(logits=pooled(p, **x)), BY_NAME),
    ],
)
def test_any_pytree_of_inputs(model, x):
    net = jb.trace(model, PARAMS, x)
    assert_allclose(net.apply(PARAMS, x), LOGITS, atol=1e-5)
    assert jb.observe(net, PARAMS, x, Y, batch_size=8).error == pytest.approx(ERROR)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({**BY_NAME, "attention_mask": MASK[:29]}, "same number of examples"),
        ({"input_ids": TOKENS}, "attention_mask"),
        ({**BY_NAME, "attention_mask": MASK[:, :4]}, "attention_mask' has shape"),
        (TOKENS, "one array"),
    ],
)
def test_inputs_that_do_not_fit(x, message):
    with pytest.raises(ValueError, match=message):
        jb.observe(jb.trace(pooled, PARAMS, BY_NAME), PARAMS, x, Y)


def test_batches_as_loaders_make_them():
    parts = [slice(0, 16), slice(16, 30)]
    dicts = [{**{k: v[rows] for k, v in BY_NAME.items()}, "labels": Y[rows], "text": ["a"]} for rows in parts]
    triples = [(TOKENS[rows], MASK[rows], Y[rows]) for rows in parts]
    for x, batches in ((BY_NAME, dicts), ((TOKENS, MASK), triples)):
        net = jb.trace(pooled, PARAMS, x)
        row = jb.evaluate(net, [PARAMS], train=iter(batches), test=(x, Y), columns=[], progress=False).iloc[0]
        assert row.train_error == row.test_error == pytest.approx(ERROR)


def test_smoothed_labels_and_a_member_of_text():
    net, smoothed = jb.trace(lambda w, x: x @ w, PARAMS["w"], X), 0.9 * np.eye(3)[Y] + 0.1 / 3
    row = jb.evaluate(net, [PARAMS["w"]], train=[(X, smoothed, ["a.png"] * 30)], columns=[], progress=False).iloc[0]
    assert row.train_error == pytest.approx(np.mean((X @ PARAMS["w"]).argmax(1) != Y))


def test_repeated_blocks_are_printed_once():
    def block():
        return [nn.LayerNorm(), nn.MultiHeadDotProductAttention(2), nn.Dense(4), nn.gelu]

    model, x = nn.Sequential([part for _ in range(12) for part in block()]), X.reshape(6, 5, 4)
    text = str(jb.trace(model, lenient()(jax.eval_shape)(model.init, jax.random.key(0), x), x))
    assert "11 more times" in text
    assert len(text.splitlines()) < 25


def test_haiku():
    hk = pytest.importorskip("haiku", exc_type=(ImportError, AttributeError))

    def forward(x, is_training):
        h = hk.BatchNorm(True, True, 0.9)(hk.Linear(5, name="hidden")(x), is_training)
        return hk.Linear(3, name="head")(hk.LayerNorm(-1, True, True)(jax.nn.relu(h)))

    model = hk.transform_with_state(forward)
    with lenient():
        params, state = model.init(jax.random.key(0), X, True)
        state = model.apply(params, state, None, X, True)[1]
        logits = model.apply(params, state, None, X, False)[0]
    net = jb.trace(model, (params, state), X, call_kwargs={"is_training": False})
    assert net.layer_names == ("hidden", "layer_norm", "head")
    assert_allclose(net.apply((params, state), X), logits, atol=1e-4)
    plain = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([5, 3])(x)))
    assert jb.trace(plain, lenient()(plain.init)(jax.random.key(0), X), X).layer_names[0] == "mlp/~/linear_0"


def test_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    layers = keras.layers
    with lenient():
        parts = [layers.Dense(5, name="hidden"), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
        parts += [layers.LayerNormalization(name="norm"), layers.Dense(3, "softmax", name="head")]
        model = keras.Sequential([keras.Input((4,)), *parts])
        probabilities = model(X)
    for params in ({v.path: v.value for v in model.weights}, model.get_weights(), model.weights):
        net = jb.trace(model, params, X)
        assert (net.layer_names, net.left_out) == (("hidden", "norm", "head"), ())
        assert_allclose(jax.nn.softmax(jnp.asarray(net.apply(params, X))), probabilities, atol=1e-5)


def test_keras_normalizes_by_each_checkpoint_s_own_statistics():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    with lenient():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Normalization(), keras.layers.Dense(3)])
        mean, variance, count, kernel, bias = model.get_weights()
        net = jb.trace(model, model.get_weights(), X)
        assert_allclose(model(X), X @ kernel, atol=1e-5)
    assert_allclose(net.apply([mean + 1, variance / 100, count, kernel, bias], X), 10 * (X - 1) @ kernel, atol=1e-3)
