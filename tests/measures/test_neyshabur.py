import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxbounds as jb
from tests.nets import mlp, random_params, worked_example


@pytest.mark.parametrize(("biases", "paths"), [(False, (21, 9.11043)), (True, (25.75, 9.47695))])
def test_worked_example(biases, paths):
    net, params, *_ = worked_example(biases)
    assert jb.measures.group_norm_product(net, params).value == pytest.approx(14.4914, rel=1e-5)
    assert jb.measures.group_norm_product(net, params, p=1, q=math.inf).value == pytest.approx(16, rel=1e-5)
    assert jb.measures.group_norm(net, params).value == pytest.approx(math.sqrt(14 + 15), rel=1e-5)
    assert [jb.measures.path_norm(net, params, p=p).value for p in (1, 2)] == pytest.approx(paths, rel=1e-5)


def test_unit_capacities_and_impacts():
    net, params, reference, *_ = worked_example(True)
    np.testing.assert_allclose(jb.unit_capacities(net, params, reference=reference), [2, 2, 8**0.5], rtol=1e-5)
    np.testing.assert_allclose(jb.unit_impacts(net, params), [10**0.5, 1, 2], rtol=1e-5)
    broken = [{**params[0], "b": params[0]["b"] * np.nan}, params[1]]
    assert np.isnan(jb.unit_impacts(net, broken)).all()
    assert np.isnan(jb.unit_capacities(net, params, reference=broken)).all()


def convolve(x, kernel, groups=1):
    return lax.conv_general_dilated(
        x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=groups
    )


def branching(params, x):
    hidden = jax.nn.relu(convolve(x / 2 - 0.25, params["conv"], 2) + params["bias"])
    hidden = hidden + jnp.tanh(hidden @ params["mix"]) * params["scale"]
    largest = lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "VALID").reshape(len(x), -1)
    return jnp.concatenate([largest, jnp.pad(hidden.mean(1), ((0, 0), (0, 1))), x[:, 0]], 1) @ params["head"]


def branching_paths(params):
    """The weight of every path, listed one by one: each value is the list of the paths that reach it."""
    conv, bias, mix, scale, head = (params[key].astype(float) for key in ("conv", "bias", "mix", "scale", "head"))
    units = range(4)
    first = [
        [
            [start * conv[tap, 0, c] for tap in range(3) if 0 <= t + tap - 1 < 4 for start in (0.5, 0.25)] + [bias[c]]
            for c in units
        ]
        for t in range(4)
    ]
    second = [[at[c] + [w * mix[d, c] * scale[c] for d in units for w in at[d]] for c in units] for at in first]
    features = [[w for at in second[t : t + 3] for w in at[c]] for t in range(2) for c in units]
    features += [[w / 4 for at in second for w in at[c]] for c in units] + [[], [1], [1]]
    return np.array([w * edge for paths, row in zip(features, head, strict=True) for w in paths for edge in row])


SHAPES = {"conv": (3, 1, 4), "bias": (4,), "mix": (4, 4), "scale": (4,), "head": (15, 2)}


@functools.cache
def branching_net():
    return jb.trace(branching, {key: np.ones(shape, np.float32) for key, shape in SHAPES.items()}, np.ones((1, 4, 2)))


@given(st.integers(0, 10**6), st.sampled_from([1, 2.5]))
def test_path_norm_equals_enumeration_on_a_graph(seed, p):
    rng = np.random.default_rng(seed)
    params = {key: np.float32(rng.normal(size=shape) * (rng.random(shape) < 0.8)) for key, shape in SHAPES.items()}
    expected = np.linalg.norm(branching_paths(params), p)
    assert jb.measures.path_norm(branching_net(), params, p=p).value == pytest.approx(expected, rel=2e-5)


def test_path_norm_of_max_pooling_and_batch_norm():
    def pooled(w, x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID").reshape(len(x), 1) @ w

    def normalized(params, x):
        return (x @ params["w"] - params["mean"]) * lax.rsqrt(params["var"])

    one = np.ones((1, 1), np.float32)
    assert jb.measures.path_norm(jb.trace(pooled, one, np.ones((1, 2, 2, 1))), one, p=1).value == pytest.approx(4)
    params = {"w": one, "mean": 2 * one[0], "var": one[0]}
    assert jb.measures.path_norm(jb.trace(normalized, params, one), params, p=1).value == pytest.approx(3)


def test_norms_pass_the_float_range_and_keep_zero():
    params = [{"w": np.float32(1e20) * np.eye(2, dtype=np.float32)} for _ in range(4)]
    net = jb.trace(mlp, params, np.ones((1, 2)))
    assert jb.measures.path_norm(net, params).log_value == pytest.approx(math.log(2**0.5 * 1e80))
    assert jb.measures.group_norm_product(net, params).log_value == pytest.approx(math.log(4e80))
    params[2]["w"] *= 0
    assert jb.measures.path_norm(net, params).log_value == -np.inf
    assert jb.measures.group_norm_product(net, params).log_value == -np.inf


@given(st.lists(st.floats(-30, 30), min_size=3, max_size=3))
def test_path_norm_ignores_any_rescaling_of_units(exponents):
    net, (first, second), *_ = worked_example(True)
    factors = np.float32(10.0 ** np.array(exponents))
    params = [{"w": first["w"] * factors, "b": first["b"] * factors}, {**second, "w": second["w"] / factors[:, None]}]
    assert jb.measures.path_norm(net, params).value == pytest.approx(9.47695, rel=1e-4)


@given(st.integers(0, 10**6), st.floats(-6, 6))
def test_orderings_and_layer_rescaling(seed, exponent):
    net, params = worked_example(False).net, random_params(seed, (2, 3, 2), bias=False)
    product = float(jb.measures.group_norm_product(net, params).value)
    assert jb.measures.path_norm(net, params).value <= product * 1.00001
    assert jb.measures.group_norm(net, params).value >= (2 * product) ** 0.5 / 1.00001
    scaled = [
        {"w": layer["w"] * np.float32(10 ** (sign * exponent))} for layer, sign in zip(params, (1, -1), strict=True)
    ]
    assert jb.measures.group_norm_product(net, scaled).value == pytest.approx(product, rel=1e-5)


def test_gradient_of_the_path_norm_by_hand():
    net, params, *_ = worked_example(False)
    gradient = jax.grad(lambda params: jb.measures.path_norm(net, params).value ** 2)(params)
    u, v = (layer["w"] for layer in params)
    np.testing.assert_allclose(gradient[0]["w"], 2 * u * (v**2).sum(1), rtol=1e-5)
    np.testing.assert_allclose(gradient[1]["w"], 2 * v * (u**2).sum(0)[:, None], rtol=1e-5)


@pytest.mark.parametrize(
    ("p", "q", "depth", "expected"),
    [
        (2, 2, 2, (True, True)),
        (2, 2, 3, (True, False)),
        (2, 4, 3, (False, True)),
        (1, math.inf, 9, (True, True)),
        (1, 1, 2, (True, False)),
        (1.2, 6, 2, (True, True)),
        (3, 2, 5, (False, False)),
        (1, 1, 1, (True, True)),
    ],
)
def test_regimes(p, q, depth, expected):
    assert jb.group_norm_regime(p, q, depth) == expected


def test_bad_options_and_unknown_operations():
    net, params, *_ = worked_example(False)
    for p in (0.5, math.nan, math.inf, "2"):
        with pytest.raises(ValueError, match="p must be"):
            jb.measures.path_norm(net, params, p=p)
    with pytest.raises(ValueError, match="p must be a Python number"):
        jax.jit(lambda p: jb.measures.path_norm(net, params, p=p))(2.0)
    with pytest.raises(ValueError, match="q must be at least 1"):
        jb.measures.group_norm(net, params, q=0)
    with pytest.raises(ValueError, match="depth"):
        jb.group_norm_regime(2, 2, 0)
    opaque = jb.trace(lambda params, x: mlp(params, x, jnp.exp), params, np.ones((1, 2)))
    with pytest.raises(jb.UnsupportedError, match="exp after layer '0'"):
        jb.measures.path_norm(opaque, params)
