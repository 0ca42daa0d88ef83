"""The rates and bounds that need a dense chain: group norm, path norm, unit-wise and Bartlett's original."""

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
from tests.nets import each_way, mlp, random_params, worked_example

INF = math.inf
RATES = (jb.rates.group_norm, jb.rates.path_norm, jb.rates.unit_wise)
BOUNDS = (jb.bounds.group_norm, jb.bounds.path_norm, jb.bounds.unit_wise)
ORIGINAL = jb.bounds.spectral_margin_original


def assert_just_above(bound, expected, excess=0.05):
    assert expected * (1 - 5e-6) <= bound.check().value <= expected * (1 + excess)


@pytest.mark.parametrize("biases", [False, True])
def test_worked_example(biases):
    net, params, reference, _, _, sample = worked_example(biases)

    def run(function, **options):
        return function(net, params, sample, margin=2, **options)

    assert run(jb.rates.group_norm).value == pytest.approx(0.144914, rel=1e-4)
    assert run(jb.rates.group_norm, p=3, q=3).value == pytest.approx(0.15876, rel=1e-4)
    assert run(jb.rates.path_norm).value == pytest.approx((0.21, 0.2575)[biases], rel=1e-4)
    assert run(jb.rates.unit_wise, reference=reference).value == pytest.approx((0.11979, 0.150582)[biases], rel=1e-4)
    assert_just_above(run(jb.bounds.group_norm), (1.15361, 1.76692)[biases])
    assert_just_above(run(jb.bounds.group_norm, p=1, q=INF), (1.93647, 3.7324)[biases])
    assert_just_above(run(jb.bounds.path_norm), (1.40198, 2.38546)[biases])
    assert_just_above(run(jb.bounds.unit_wise, reference=reference), (0.873845, 1.50031)[biases])


def test_original_lemma_and_covering_number():
    net, params, _, _, _, sample = worked_example(False)
    assert_just_above(ORIGINAL(net, params, sample, margin=2), 847.625, 0.005)
    assert ORIGINAL(net, params, sample, margin=1e6).margin == sample.size
    cover = jb.spectral_log_covering_number(net, params, sample, radius=jnp.float32(10))
    assert cover.value == pytest.approx(100 * 56.8283**2 * math.log(18), rel=3e-4)
    traced = jax.jit(lambda radius: jb.spectral_log_covering_number(net, params, sample, radius=radius))
    assert traced(0.0).status == jb.Status.BAD_OPTION
    with pytest.raises(ValueError, match="radius must be positive"):
        jb.spectral_log_covering_number(net, params, sample, radius=-1)


def test_unit_wise_needs_the_samples_reference_only_where_it_reads_it():
    net, params, reference, _, _, sample = worked_example(True)
    other = jax.tree.map(lambda leaf: 2 * leaf, reference)
    for function in (jb.rates.unit_wise, jb.bounds.unit_wise):
        assert function(net, params, sample, margin=2, reference=other).status == jb.Status.WRONG_SAMPLE
    assert jb.rates.unit_wise(net, params, sample, margin=2).value == pytest.approx(0.11979, rel=1e-4)
    table = jb.rates.unit_wise(net, params, sample, margin=2, reference=other, spectral=True)
    assert table.value == pytest.approx(30**0.5 * (22**0.5 + 2) / 200 + 3**0.5 / 100, rel=1e-4)


# Independent float64 versions, for f(x) = V·σ(U·x/4 + a)/3 + b.
def scaled(params, x, activation=jax.nn.leaky_relu):
    return mlp(params, x / 4, lambda hidden: activation(hidden) / 3)


@functools.cache
def scaled_net():
    return jb.trace(scaled, random_params(0, (3, 8, 1)), np.ones((1, 3), np.float32))


def scaled_case(seed):
    rng = np.random.default_rng(seed)
    params, reference = (random_params(seed + i, (3, 8, 1)) for i in (0, 1))
    x, y = np.float32(8 * rng.normal(size=(50, 3))), rng.integers(2, size=50)
    return params, reference, x, jb.observe(scaled_net(), params, x, y, reference=reference)


def widened(params):
    first, last = jax.tree.map(np.float64, params)
    return np.block([[first["w"].T, first["b"][:, None]], [np.eye(4)[3:]]]), np.c_[last["w"].T / 3, last["b"]]


def in_float64(sample, gamma, delta, measured, capacity, cost=0.0):
    powers = np.ceil(np.log(measured) / math.log(1.01))
    cost += np.log(1.5 * (abs(powers) + 1) * (abs(powers) + 2)).sum()
    risk = np.clip(1 - np.float64(sample.margins) / gamma, 0, 1).mean()
    return risk + capacity(*1.01**powers) + 3 * math.sqrt((cost - math.log(delta)) / (2 * sample.size))


def linear_complexity(x, p):
    columns = np.linalg.norm(x, axis=0)
    if p == 1:
        return math.sqrt(2 * math.log(2 * len(columns))) * columns.max() / len(x)
    dual = 1 / (1 - 1 / p)
    if p <= 2:
        return math.sqrt(dual - 1) * np.linalg.norm(np.linalg.norm(x, dual, 1)) / len(x)
    return np.linalg.norm(columns, dual) / len(x)


CASES = (st.integers(0, 10**6), st.floats(0.01, 100), st.floats(1e-9, 0.9))


@pytest.mark.parametrize(("p", "q", "excess"), [(2, 2, 0.012), (1.7, 5, 0.15), (INF, 1.5, 0.012)])
@pytest.mark.never_low
@each_way
@given(*CASES)
def test_group_norm_never_below_float64(way, p, q, excess, seed, gamma, delta):
    params, _, x, sample = scaled_case(seed)
    u, v = widened(params)
    g = np.linalg.norm(np.linalg.norm(u, p, 1), q) * np.linalg.norm(v[0], p) / gamma
    rest = 2 * 2 * 9 ** max(0, 1 - 1 / p - 1 / q) * linear_complexity(np.c_[x / 4, np.ones(50)], p)
    bound = way(jb.bounds.group_norm, scaled_net(), params, sample, margin=gamma, delta=delta, p=p, q=q)
    assert_just_above(bound, in_float64(sample, gamma, delta, [g], lambda g: g * rest) * (1 - 1e-4), excess)
    assert np.exp(bound.terms["log_capacity_term"]) >= g * rest


@pytest.mark.never_low
@each_way
@given(*CASES)
def test_path_norm_never_below_float64(way, seed, gamma, delta):
    params, _, x, sample = scaled_case(seed)
    u, v = widened(params)
    paths, rest = (abs(v) @ abs(u)).sum(), 4 * linear_complexity(np.c_[x / 4, np.ones(50)], 1)
    bound = way(jb.bounds.path_norm, scaled_net(), params, sample, margin=gamma, delta=delta)
    assert_just_above(bound, in_float64(sample, gamma, delta, [paths / gamma], lambda g: g * rest) * (1 - 1e-4), 0.012)
    rate = jb.rates.path_norm(scaled_net(), params, sample, margin=gamma)
    assert rate.value == pytest.approx(2 * paths * abs(x / 4).max() / (gamma * 50**0.5), rel=1e-4)


@pytest.mark.parametrize(("options", "p", "mu"), [({"p": 3, "mu": 0.5}, 3, 0.5), ({"wide": True}, math.log(9), 8)])
@pytest.mark.never_low
@each_way
@given(*CASES)
def test_unit_wise_never_below_float64(way, options, p, mu, seed, gamma, delta):
    params, reference, x, sample = scaled_case(seed)
    (u, v), (start, _), x = widened(params), widened(reference), np.c_[x / 4, np.ones(50)]
    hidden = np.linalg.norm(np.maximum(x @ start.T, 0.01 * x @ start.T))
    measured = [np.linalg.norm(v[0], p) / gamma, np.linalg.norm(np.linalg.norm(u - start, axis=1), p)]
    kappa, boxes = 9 ** (1 / 2 - 1 / p) * (1 + mu) ** (1 / p), math.comb(math.ceil(9 / mu) + 8, 8)

    def capacity(a, b):
        return 4 / 50 * kappa * a * (2**0.5 * kappa * b * np.linalg.norm(x) + hidden)

    bound = way(
        jb.bounds.unit_wise, scaled_net(), params, sample, margin=gamma, delta=delta, reference=reference, **options
    )
    expected = in_float64(sample, gamma, delta, measured, capacity, 2 * math.log(boxes))
    assert_just_above(bound, expected * (1 - 1e-4), 0.022)


def test_odd_activations_and_fixed_factors_without_biases():
    params, x = random_params(0, (3, 4, 2), bias=False), np.float32(np.random.default_rng(0).normal(size=(50, 3)))
    net = jb.trace(functools.partial(scaled, activation=jax.scipy.special.erf), params, x)
    sample, slope = jb.observe(net, params, x, np.zeros(50, int)), 2 / math.sqrt(math.pi)
    first, last = (np.abs(layer["w"]).sum(0).max() for layer in params)
    linear = linear_complexity(x / 4, 1)
    rate = jb.rates.group_norm(net, params, sample, margin=0.5, p=1, q=INF)
    assert rate.value == pytest.approx(first * last / 3 * slope * linear / 0.5, rel=1e-4)
    expected = in_float64(sample, 0.5, 0.05, [first, last / 3 / 0.5], lambda a, b: 8 * a * b * slope * linear)
    assert_just_above(jb.bounds.group_norm(net, params, sample, margin=0.5, p=1, q=INF), expected, 0.022)

    s, b = (np.array([0.5 + f(layer["w"]) for layer in params]) for f in (spectral, norm_21))
    expected = 144 * math.log(50) * math.log(8) / 25 * slope / 3 * (1 + np.linalg.norm(x / 4))
    expected *= ((b * s[::-1]) ** (2 / 3)).sum() ** 1.5
    capacity = np.exp(ORIGINAL(net, params, sample, margin=0.5).terms["log_capacity_term"])
    assert expected <= capacity <= 1.005 * expected


def spectral(kernel):
    return np.linalg.norm(kernel, 2)


def norm_21(kernel):
    return np.linalg.norm(kernel, axis=0).sum()


@pytest.mark.parametrize("bound", [*BOUNDS, ORIGINAL])
def test_monotony_and_rescaling(bound):
    net, params, _, x, y, sample = worked_example(False)

    def log_gap(first, last, count=None, delta=0.05):
        changed = [{"w": layer["w"] * factor} for layer, factor in zip(params, (first, last), strict=True)]
        observed = jb.observe(net, changed, x[:count], y[:count])
        return bound(net, changed, observed, margin=2, delta=delta).check().log_gap

    plain = float(bound(net, params, sample, margin=2).log_gap)
    assert min(log_gap(1.1, 1), log_gap(1, 1.1), log_gap(1, 1, 400), log_gap(1, 1, delta=1e-6)) > plain
    if bound is not ORIGINAL:
        # The unit-wise bound rounds two numbers, so it moves by a step or two.
        assert log_gap(64, 1 / 64) == pytest.approx(plain, abs=0.05 if bound is jb.bounds.unit_wise else 1e-5)


def test_jit_vmap_and_grad_with_dead_units_and_bad_weights():
    net, params, _, x, y, _ = worked_example(False)
    dead = [{"w": params[0]["w"] * np.float32([1, 0, 1])}, params[1]]
    zero, broken = (jax.tree.map(lambda leaf, factor=factor: leaf * factor, params) for factor in (0, np.nan))
    stacked = jb.stack([params, dead, zero, broken])
    samples = jax.vmap(lambda params: jb.observe(net, params, x[:400], y[:400]))(stacked)

    def total(params, sample):
        results = [function(net, params, sample, margin=2) for function in (*RATES, *BOUNDS, ORIGINAL)]
        return sum(result.value for result in results), jnp.stack([result.status for result in results])

    (values, statuses), gradients = jax.jit(jax.vmap(jax.value_and_grad(total, has_aux=True)))(stacked, samples)
    assert not statuses[:3].any()
    assert (statuses[3] & jb.Status.NONFINITE_WEIGHTS).all()
    assert values[0] > values[1] > values[2]
    assert np.isnan(values[3])
    for leaf in jax.tree.leaves(gradients):
        assert np.isfinite(leaf[:3]).all()
        assert leaf[0].any()


def convolutional(params, x):
    hidden = lax.conv_general_dilated(x[:, None], params[0]["w"][None], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
    return jax.nn.relu(hidden[:, 0]) @ params[1]["w"]


def refusal(function, model, sizes=(3, 3, 3), bias=False, **options):
    """The message with which a function refuses a model. Nothing is compiled."""
    params, x = random_params(0, sizes, bias=bias), np.ones((4, sizes[0]), np.float32)
    net = jb.trace(model, params, x)
    sample = jax.eval_shape(lambda: jb.observe(net, params, x, np.zeros(4, int)))
    messages = []
    for each in function if isinstance(function, tuple) else (function,):
        with pytest.raises(jb.UnsupportedError) as caught:
            jax.eval_shape(functools.partial(each, net, params, **options), sample)
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda p, x: x + mlp(p, x), "a chain of layers, but branches meet (add) after layer '1'"),
        (convolutional, "dense layers, but layer '0' is a conv layer"),
        (lambda p, x: mlp(p, x - 0.5), "'+ constant' before layer '0'. If this is preprocessing"),
        (lambda p, x: mlp(p, x, jax.nn.sigmoid), "there is sigmoid after layer '0'"),
        (lambda p, x: mlp(p, x, jnp.exp), "no Lipschitz constant is known for exp after layer '0'"),
    ],
)
def test_all_refuse(model, message):
    chains_only = (jb.rates.group_norm, jb.rates.unit_wise, *BOUNDS, ORIGINAL, jb.spectral_log_covering_number)
    for found in refusal(chains_only, model):
        assert message in found


@pytest.mark.parametrize(("activation", "message"), [(jax.nn.sigmoid, "sigmoid after"), (jnp.exp, "exp after")])
def test_the_path_norm_rate_refuses_other_activations(activation, message):
    assert message in refusal(jb.rates.path_norm, lambda p, x: mlp(p, x, activation))[0]


TANH = functools.partial(mlp, activation=jnp.tanh)


@pytest.mark.parametrize(
    ("function", "model", "options", "message"),
    [
        (jb.bounds.group_norm, TANH, {}, "take p=1, q=math.inf"),
        (jb.bounds.group_norm, TANH, {"p": 1, "q": INF, "bias": True}, "without biases when the activations are odd"),
        (jb.bounds.path_norm, TANH, {}, "positively homogeneous"),
        (BOUNDS, lambda p, x: mlp(p, x, lambda h: jax.nn.leaky_relu(h, 2.0)), {}, "of slope 1"),
        (BOUNDS, lambda p, x: jax.nn.relu(mlp(p, x)), {}, "there is relu after layer '1'"),
        (jb.bounds.unit_wise, mlp, {"sizes": (3, 3, 3, 3)}, "exactly two layers, but the net has 3"),
        (jb.bounds.unit_wise, mlp, {"wide": True}, "at least 8 hidden units"),
        ((ORIGINAL, jb.spectral_log_covering_number), mlp, {"bias": True}, "without biases, but layer '0' has one"),
        (ORIGINAL, mlp, {"sizes": (2, 2, 2)}, "a width of at least 3"),
    ],
)
def test_refusals_name_the_hypothesis(function, model, options, message):
    for found in refusal(function, model, **options):
        assert message in found


@pytest.mark.parametrize("options", [{"p": 1.5}, {"mu": 0}, {"mu": INF}, {"wide": True, "p": 3}])
def test_bad_unit_wise_options(options):
    net, params, _, _, _, sample = worked_example(False)
    with pytest.raises(ValueError, match=next(iter(options))):
        jb.bounds.unit_wise(net, params, sample, **options)
