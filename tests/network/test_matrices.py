import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from optax.contrib import MuonDimensionNumbers as Axes

import jaxbounds as jb
from tests.nets import lenient
from tests.spectra import best_of_rank

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def norm(matrix):
    return np.linalg.norm(np.float64(matrix), 2)


PARAMS = {
    "blocks": {"query": {"kernel": normal(2, 12, 3, 4)}, "experts": normal(2, 3, 12, 20), "bias": normal(2, 12)},
    "head": {"kernel": normal(12, 5), "bias": normal(5)},
    "count": np.ones((2, 2), np.int32),
}
AXES = {"blocks": {"query": Axes(1, (2, 3)), "experts": Axes(-2, -1), "bias": None}, "head": Axes(0, 1)}
MATRICES = {f"blocks/experts[{i}]": PARAMS["blocks"]["experts"][i // 3, i % 3] for i in range(6)}
MATRICES |= {f"blocks/query[{i}]": PARAMS["blocks"]["query"]["kernel"][i].reshape(12, 12) for i in range(2)}
MATRICES["head"] = PARAMS["head"]["kernel"]
NORMS = list(map(norm, MATRICES.values()))
STORED = jb.matrices(PARAMS, AXES)


def test_every_way_to_give_axes_gives_one_net():
    by_pattern = {"*": Axes(-2, -1), "*/bias": None, "*query*": Axes(1, [2, 3])}
    assert STORED.layer_names == tuple(MATRICES) and "blocks/bias" in str(STORED)
    assert jb.matrices(jax.eval_shape(lambda: PARAMS), lambda _: AXES) == jb.matrices(PARAMS, by_pattern) == STORED
    assert jb.matrices({"params": PARAMS}, AXES).layer_names == STORED.layer_names


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (None, r"'blocks/experts' \(2, 3, 12, 20\).*MuonDimensionNumbers"),
        (Axes(1, 3), "'blocks/bias' has shape"),
        (Axes(0, 0), "axes of its own"),
        ({"block": Axes(0, 1)}, "'block', which matches no leaf"),
        ((0, 1), "axes holds 0"),
        ({"head": None}, "no matrix"),
    ],
)
def test_no_axes_are_guessed(axes, cause):
    with pytest.raises(ValueError, match=cause):
        jb.matrices(PARAMS, axes)


def test_what_needs_only_weights_takes_it():
    assert_allclose(jb.spectral_norms(STORED, PARAMS), NORMS, rtol=1e-4)
    assert (np.asarray(jb.spectral_norms(STORED, PARAMS, upper=True)) >= NORMS).all()
    swept = jb.sweep(lambda p: jb.stable_ranks(STORED, p), jb.stack([PARAMS] * 2))
    assert_allclose(swept[1], [np.square(w).sum() / norm(w) ** 2 for w in MATRICES.values()], rtol=1e-3)
    assert_allclose(jb.singular_values(STORED, PARAMS)[6], np.linalg.svdvals(MATRICES["blocks/query[0]"]), atol=1e-4)
    assert jb.measures.power_law_exponent(STORED, PARAMS).value > 1
    cut = jb.truncate(STORED, PARAMS, rank={"*experts": 2, "*experts[5]": None})
    assert_allclose(cut["blocks"]["experts"][1, 1], best_of_rank(MATRICES["blocks/experts[4]"], 2), atol=1e-4)
    assert np.array_equal(cut["blocks"]["experts"][1, 2], MATRICES["blocks/experts[5]"])
    nuclear = sum(np.linalg.norm(w, "nuc") for w in MATRICES.values())
    assert jb.training.schatten_penalty(STORED, 1.0)(PARAMS) == pytest.approx(nuclear, rel=1e-2)
    penalty = jb.training.spectral_penalty(STORED, 1.0)
    assert penalty.apply(PARAMS, penalty.init(PARAMS))[0] == pytest.approx(np.square(NORMS).sum(), rel=1e-2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jb.observe(STORED, PARAMS, x, [0]),
        lambda x: STORED.apply(PARAMS, x),
        lambda x: jb.measures.lipschitz(STORED, PARAMS),
        lambda x: jb.measures.path_norm(STORED, PARAMS),
        lambda x: jb.rebalance(STORED, PARAMS),
        lambda x: jb.truncate(STORED, PARAMS, rank=1, inputs=x),
        lambda x: jb.curvature.trace(STORED, PARAMS, x, [0]),
        lambda x: jb.evaluate(STORED, [PARAMS], train=(x, [0])),
        lambda x: jb.training.path_norm_penalty(STORED, 1.0),
    ],
)
def test_what_needs_a_graph_says_so(call):
    with pytest.raises(jb.UnsupportedError, match=r"trace\(model"):
        call(normal(1, 12))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x * (1 + self.param("scale", nn.initializers.zeros, (8,)))
        return x + nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, 8, name="embed")
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3, reverse=True)
        return embed.attend(blocks(name="blocks")(embed(tokens), None)[0])


def test_a_traced_net_knows_the_axes():
    tokens = np.zeros((1, 5), np.int32)
    with lenient():
        params = jax.jit(Scanned().init)(jax.random.key(0), tokens)
    net = jb.trace(Scanned(), params, tokens)
    stored, attention = jb.matrices(params["params"], net), params["params"]["blocks"]["attention"]
    # The scan runs backwards, and the tied head is the embedding.
    expected = {"embed[0]": norm(params["params"]["embed"]["embedding"])}
    expected |= {
        f"blocks/attention/{name}[{i}]": norm(attention[name]["kernel"][2 - i].reshape(8, 8))
        for i in range(3)
        for name in ("query", "key", "value", "out")
    }
    assert dict(zip(stored.layer_names, jb.spectral_norms(stored, params), strict=True)) == pytest.approx(
        expected, 1e-4
    )
    assert jb.monitor(net, params)["spectral_norm"] == pytest.approx(expected, 1e-3)
    assert set(map(float, jax.tree.leaves(jb.monitor(net, jax.tree.map(np.zeros_like, params))))) == {0}
    assert list(jb.monitor(net, params, layers="embedding")["stable_rank"]) == ["embed[0]"]


def test_leaves_behind_masks_joins_factors_and_groups():
    shapes = {"w": (6, 4), "a": (6, 2), "b": (2, 4), "q": (4, 3), "k": (4, 5), "heads": (2, 4, 3), "conv": (3, 2, 5)}
    params, mask = {name: normal(*shape) for name, shape in shapes.items()}, normal(6, 4) > 0

    def model(p, x):
        x = jnp.tanh(jnp.tanh(x @ (3 * p["w"] * np.float32(mask) + p["a"] @ p["b"])) @ jnp.hstack([p["q"], p["k"]]))
        x = jnp.tanh(jnp.einsum("bhi,hio->bho", x.reshape(-1, 2, 4), p["heads"]))
        return jax.lax.conv_general_dilated(x, p["conv"], (1,), "VALID", dimension_numbers=("NCH", "HIO", "NCH"))[
            ..., 0
        ]

    expected = {name: norm(w.reshape(-1, w.shape[-1])) for name, w in params.items() if name != "heads"}
    expected |= {f"heads[{i}]": norm(params["heads"][i]) for i in range(2)}
    found = jb.monitor(jb.trace(model, params, normal(1, 6)), params)
    assert found["spectral_norm"] == pytest.approx(expected, 1e-3)


def test_an_equinox_module_and_its_gradient():
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    stored = jb.matrices(model, jax.tree.map(lambda w: Axes(1, 0), eqx.filter(model, eqx.is_array)))
    found = jb.monitor(stored, eqx.filter_grad(lambda m: (m.layers[0].weight ** 2).sum())(model))["spectral_norm"]
    assert found == pytest.approx({"layers/0": 2 * norm(model.layers[0].weight), "layers/1": 0}, 1e-3)


WATCH = jax.jit(lambda tree: jb.monitor(STORED, tree))


@settings(max_examples=12)
@given(st.integers(-28, 28), st.sampled_from([np.float32, jnp.bfloat16]))
def test_monitor_at_any_scale_and_in_half_precision(exponent, dtype):
    tree = jax.tree.map(lambda w: (w * 10.0**exponent).astype(dtype), PARAMS)
    found, query = WATCH(tree), np.float64(tree["blocks"]["query"]["kernel"][1]).reshape(12, 12)
    figures = {name: float(by_layer["blocks/query[1]"]) for name, by_layer in found.items()}
    frobenius = np.linalg.norm(query)
    expected = {
        "spectral_norm": norm(query),
        "frobenius_norm": frobenius,
        "stable_rank": (frobenius / norm(query)) ** 2,
    }
    assert figures == pytest.approx(expected, rel=1e-3, abs=0)


def test_monitor_keeps_a_nan_to_its_layer_and_has_no_open_loop():
    tree = jax.tree.map(np.copy, PARAMS)
    tree["blocks"]["experts"][0, 1, 0, 0], tree["head"]["kernel"][0, 0] = np.nan, np.inf
    for by_layer in WATCH(tree).values():
        assert {name for name, value in by_layer.items() if np.isnan(value)} == {"blocks/experts[1]", "head"}
    assert "while" not in str(jax.make_jaxpr(WATCH)(PARAMS))
    with pytest.raises(ValueError, match="tree lacks blocks/experts"):
        jb.monitor(STORED, {"head": PARAMS["head"]})
    assert list(jb.monitor(STORED, {"head": PARAMS["head"]}, layers="head")["stable_rank"]) == ["head"]


def test_monitor_is_within_two_percent_on_gaussian_matrices():
    tree = {"w": normal(8, 600, 200)}
    found = np.array(list(jb.monitor(jb.matrices(tree, Axes(1, 2)), tree)["spectral_norm"].values()))
    shares = found / list(map(norm, tree["w"]))
    assert shares.min() > 0.98 and shares.max() < 1 + 1e-5
