"""Every leaf that a model reads is in a layer, or is named as left out."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests.nets import lenient
from tests.zoo import random_variables

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(50, size=(20, 5))
X = RNG.normal(size=(20, 5)).astype(np.float32)
SEQUENCES = RNG.normal(size=(6, 3, 4)).astype(np.float32)


def normal(**shapes):
    return {name: RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def traced(model, x):
    params = random_variables(model, x)
    return jb.trace(model, params, x), params


def test_an_embedding_is_a_layer():
    first = {"e": np.ones((50, 8), np.float32), **normal(w=(8, 3))}
    net = jb.trace(lambda p, tokens: p["e"][tokens].mean(1) @ p["w"], first, TOKENS)
    assert jb.measures.distance(net, {**first, "e": 100 * first["e"]}, reference=first).value == pytest.approx(1980)
    params = normal(e=(50, 8), w=(8, 3))
    table = jb.layers(net, params)[0]
    assert (table.name, table.kind, table.positions, net.left_out) == ("e", "embedding", 5, ())
    assert_allclose(table.kernel, params["e"].T)
    assert_allclose(jb.singular_values(net, params)[0], np.linalg.svdvals(params["e"]), rtol=1e-5)
    assert np.linalg.matrix_rank(jb.truncate(net, params, rank=2)["e"], 1e-4) == 2
    sample = jb.observe(net, params, TOKENS, TOKENS[:, 0] % 3).check()
    assert sample.activation_norms[0] == pytest.approx(10)


def test_a_table_that_is_also_the_head_is_two_layers():
    params = normal(e=(50, 8))
    net = jb.trace(lambda p, tokens: jnp.take(p["e"], tokens, axis=0) @ p["e"].T, params, TOKENS)
    assert [layer.kind for layer in jb.layers(net, params)] == ["embedding", "dense"]
    assert np.linalg.matrix_rank(jb.truncate(net, params, rank=3)["e"], 1e-4) == 3


@pytest.mark.parametrize(
    "experts",
    [
        lambda up, x, scores: jnp.einsum("bi,bio->bo", x, up[scores.argmax(1)]),
        lambda up, x, scores: jax.vmap(jnp.dot)(x, up[scores.argmax(1)]),
        lambda up, x, scores: jnp.einsum("be,beo->bo", jax.nn.softmax(scores), jnp.einsum("bi,eio->beo", x, up)),
        lambda up, x, scores: jnp.einsum("be,bi,eio->bo", jax.nn.softmax(scores), x, up),
        lambda up, x, scores: (jnp.tanh(jnp.einsum("bi,eio->beo", x, up)) * jax.nn.softmax(scores)[..., None]).sum(1),
    ],
)
def test_each_expert_is_a_layer(experts):
    def model(p, x):
        return experts(p["up"], x, x @ p["router"])

    params = normal(up=(3, 5, 6), router=(5, 3))
    net = jb.trace(model, params, X)
    norms = dict(zip(net.layer_names, jb.spectral_norms(net, params), strict=True))
    assert_allclose([norms[f"up[{e}]"] for e in range(3)], np.linalg.norm(params["up"], 2, (1, 2)), rtol=1e-4)
    assert_allclose(net.apply(params, X), lenient()(jax.jit(model))(params, X), atol=1e-4)
    assert np.linalg.matrix_rank(jb.truncate(net, params, rank=1)["up"], 1e-4).tolist() == [1, 1, 1]


def test_both_matrices_of_gated_experts_are_layers():
    def model(p, x):
        each = jax.vmap(lambda up, down: jax.nn.gelu(x @ up) @ down)(p["up"], p["down"])
        return jnp.einsum("bte,ebtd->bd", jax.nn.softmax(x @ p["router"]), each)

    params = normal(router=(4, 2), up=(2, 4, 6), down=(2, 6, 4))
    net = jb.trace(model, params, SEQUENCES)
    assert set(net.layer_names) == {"router", "up[0]", "up[1]", "down[0]", "down[1]"}
    assert_allclose(net.apply(params, SEQUENCES), jax.jit(model)(params, SEQUENCES), atol=1e-4)


def test_queries_that_share_one_key_are_not_experts():
    def model(p, x):
        scores = jnp.einsum("bqhd,bkd->bhqk", jnp.einsum("btc,chd->bthd", x, p["q"]), x @ p["k"])
        return jnp.einsum("bhqk,bkc->bc", jax.nn.softmax(scores), x)

    assert jb.trace(model, normal(q=(4, 2, 5), k=(4, 5)), SEQUENCES).layer_names == ("q", "k")


def test_attention_heads_are_not_experts():
    net, _ = traced(nn.MultiHeadDotProductAttention(num_heads=2, normalize_qk=True), SEQUENCES)
    assert sorted(net.layer_names) == ["key", "key_ln", "out", "query", "query_ln", "value"]


@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(2)])
def test_a_normalization_is_one_diagonal_layer(norm):
    net, params = traced(nn.Sequential([norm]), SEQUENCES)
    ((layer,), own) = jb.layers(net, params), params["params"]["layers_0"]
    assert (layer.name, layer.kind, net.left_out) == ("layers_0", "diagonal", ())
    assert_allclose(layer.kernel, own["scale"])
    assert layer.bias is None if "bias" not in own else np.allclose(layer.bias, own["bias"])


def test_a_class_token_and_positions_have_no_spectrum():
    def model(p, x):
        x = jnp.concatenate([jnp.broadcast_to(p["cls"], (len(x), 1, 4)), x @ p["w"]], 1) + p["pos"]
        return jax.nn.relu(x).mean(1) @ p["head"]

    params = normal(cls=(1, 1, 4), pos=(4, 4), w=(4, 4), head=(4, 3))
    net = jb.trace(model, params, SEQUENCES)
    assert (net.layer_names, net.left_out) == (("w", "head"), ("cls", "pos"))
    assert "cls, pos" in str(jb.measures.distance(net, params))
    sample = jb.observe(net, params, SEQUENCES, np.zeros(6, int)).check()
    moved = {**params, "pos": 100 * params["pos"]}
    far = jb.bounds.spectral_margin(net, moved, jb.observe(net, moved, SEQUENCES, np.zeros(6, int)), margin=1)
    assert far.value > 5 * jb.bounds.spectral_margin(net, params, sample, margin=1).value


def test_a_learned_threshold_is_named_as_left_out():
    params = normal(w=(5, 3), cap=(3,))
    net = jb.trace(lambda p, x: jnp.minimum(x @ p["w"], p["cap"]), params, X)
    assert net.left_out == ("cap",)
    assert jb.evaluate(net, [params], progress=False).attrs["left_out"] == list(net.left_out)


def test_a_patch_extractor_is_no_weight():
    net, params = traced(nn.ConvLocal(2, (2,)), SEQUENCES)
    assert jb.measures.distance(net, jax.tree.map(jnp.zeros_like, params)).value == 0


@pytest.mark.parametrize("closed_over", [False, True])
def test_batch_norm_at_its_own_reference_is_at_no_distance(closed_over):
    net, params = traced(nn.Sequential([nn.Dense(40), nn.BatchNorm(True), nn.relu, nn.Dense(2)]), X)
    params = jax.tree.map(lambda leaf: RNG.uniform(0.5, 2, leaf.shape).astype(np.float32), params)

    def distance(tree):
        return jb.measures.distance(net, tree, reference=params).value

    assert (jax.jit(distance) if closed_over else distance)(params) == 0


@pytest.mark.parametrize("name", ["shift", "mean"])
def test_no_leaf_is_known_by_its_name(name):
    params, x = {name: np.zeros(2, np.float32), "w": np.float32([[10], [10]])}, np.float32([[3, 4]])
    net = jb.trace(lambda p, x: (x - p[name]) @ p["w"], params, x)
    assert jb.stability.gradient_bound(net, params, x).value == pytest.approx(15)


def test_linen_variables_with_statistics_alone():
    net, params = traced(nn.BatchNorm(True, use_bias=False, use_scale=False), X)
    assert list(params) == ["batch_stats"]
    steepest = float(np.min(params["batch_stats"]["var"])) ** -0.5
    assert jb.measures.lipschitz(net, params).value == pytest.approx(steepest, rel=1e-4)
