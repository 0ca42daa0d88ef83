import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbounds as jb
from tests.nets import each_way, mlp, random_params, worked_example


@pytest.mark.parametrize(("biases", "expected"), [(False, 22.243), (True, 31.4105)])
def test_worked_example(biases, expected):
    net, params, reference, _, _, sample = worked_example(biases)
    bound = jb.bounds.spectral_margin(net, params, sample, margin=2, reference=reference).check()
    assert expected * (1 - 3e-5) <= bound.value <= expected * 1.05
    assert bound.vacuous
    assert bound.value == pytest.approx(bound.empirical_risk + np.exp(bound.log_gap))
    assert "derived" in repr(bound)


def residual_sigmoid_net(params, x):
    first, second, third = params
    hidden = jax.nn.sigmoid((x + 1) @ first["w"] + first["b"])
    return (hidden + jax.nn.relu(hidden @ second["w"] + second["b"])) @ third["w"] + third["b"]


def in_float64(params, reference, x, margins, gamma, delta):
    n, costs = len(x), []

    def rounded(t, direction=math.ceil):
        j = direction(math.log(t, 1.01))
        costs.append(math.log(1.5 * (abs(j) + 1) * (abs(j) + 2)))
        return 1.01**j

    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
    offsets = jax.tree.map(np.subtract, params, reference)
    gamma = rounded(gamma, math.floor)
    s, a = ([rounded(np.linalg.norm(layer[key], 2)) for layer in params] for key in "wb")
    b = [rounded(np.linalg.norm(layer["w"], axis=0).sum()) for layer in offsets]
    moved = [rounded(np.abs(layer["b"]).sum()) for layer in offsets]
    c0 = np.linalg.norm(x) + math.sqrt(x.size)
    c1 = (s[0] * c0 + n**0.5 * a[0]) / 4 + 0.5 * math.sqrt(n * 5)
    c2 = c1 + s[1] * c1 + n**0.5 * a[1]
    z = np.array(b) * [c0, c1, c2] + n**0.5 * np.array(moved)
    q = np.array([(1 + s[1]) * s[2] / 4, s[2], 1])
    k = 2 / gamma * math.sqrt(math.log(2 * 30)) * ((q * z) ** (2 / 3)).sum() ** 1.5
    confidence = 3 * math.sqrt((math.log(1 / delta) + sum(costs)) / (2 * n))
    return np.clip(1 - margins / gamma, 0, 1).mean() + 24 * k / n * (1 + max(0, math.log(n / (3 * k)))) + confidence


@pytest.mark.never_low
@each_way
@given(st.integers(0, 10**6), st.floats(-2, 5), st.floats(-9, -0.1), st.sampled_from([1, 3]))
def test_never_below_float64_on_a_graph(way, seed, log_gamma, log_delta, logits):
    params, reference = (random_params(seed + i, (3, 5, 5, logits)) for i in (0, 1))
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(200, 3)).astype(np.float32), rng.integers(2, size=200)
    net = jb.trace(residual_sigmoid_net, params, x)
    sample, gamma, delta = jb.observe(net, params, x, y), 10**log_gamma, 10**log_delta
    bound = way(jb.bounds.spectral_margin, net, params, sample, margin=gamma, delta=delta, reference=reference)
    # At a power of 1.01 either neighbour is a valid margin, so follow the one taken.
    assert gamma / 1.0101 <= bound.margin <= gamma * 1.0001
    expected = in_float64(params, reference, x, np.float64(sample.margins), float(bound.margin) * 1.001, delta)
    assert expected <= bound.value <= 1.05 * expected


def test_below_one_with_enough_data():
    params, x = [{"w": np.ones((1, 1), np.float32)}], np.ones((10**6, 1), np.float32)
    net = jb.trace(mlp, params, x)
    bound = jb.bounds.spectral_margin(net, params, jb.observe(net, params, x, np.ones(10**6)))
    k = 2 * math.sqrt(math.log(2)) * 1000
    assert not bound.vacuous
    assert 1 < bound.value / (24 * k / 1e6 * (1 + math.log(1e6 / (3 * k)))) < 1.06


@pytest.mark.parametrize("options", [{"delta": 0}, {"delta": 1}, {"delta": np.nan}, {"margin": 0}, {"margin": np.inf}])
def test_options_out_of_range(options):
    net, params, *_, sample = worked_example(False)
    with pytest.raises(ValueError, match=next(iter(options))):
        jb.bounds.spectral_margin(net, params, sample, **options)
    traced = jb.sweep(bound_with_options, {key: np.float32([value]) for key, value in options.items()})
    assert traced.status[0] & jb.Status.BAD_OPTION
    assert np.isnan(traced.value[0])
    assert traced.vacuous[0]


def bound_with_options(options):
    net, params, *_, sample = worked_example(False)
    return jb.bounds.spectral_margin(net, params, sample, **options)


def test_sample_of_other_weights_or_another_net():
    net, params, *_, sample = worked_example(False)
    for other in (jax.tree.map(np.negative, params), [{"w": params[0]["w"][:, ::-1]}, params[1]]):
        bound = jb.bounds.spectral_margin(net, other, sample)
        assert bound.status == jb.Status.WRONG_SAMPLE
        assert np.isnan(bound.value)
        assert "observe again" in repr(bound)
    with pytest.raises(ValueError, match="another net"):
        jb.bounds.spectral_margin(net, params, worked_example(True).sample)


def test_gradient_is_finite_at_the_reference_and_follows_the_norms():
    net, params, reference, x, y, _ = worked_example(True)

    @jax.jit
    @jax.grad
    def gradient(p):
        return jb.bounds.spectral_margin(net, p, jb.observe(net, p, x[:8], y[:8]), margin=2, reference=reference).value

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(reference)))
    assert jnp.vdot(gradient(params)[0]["w"], params[0]["w"]) > 0
