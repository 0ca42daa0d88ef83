import functools
import math

import jax
import numpy as np
import pytest
from scipy.stats import norm

import jaxbounds as jb
from tests.nets import mlp, random_params, worked_example

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("biases", "size", "expected"), [(False, 13.7279, 0.737631), (True, 14.8047, 1.094998)])
def test_the_worked_examples(biases, size, expected):
    net, params, _, x, y, sample = worked_example(biases)
    bound = jb.bounds.convex_net(net, params, sample, margin=2)
    assert math.exp(bound.terms["log_convex_norm"]) == pytest.approx(size, rel=1e-5)
    assert expected - 1e-6 <= bound.value <= 1.02 * expected
    table = jb.evaluate(net, [params], train=(x, y), margin=2, columns="bounds.convex_net", progress=False)
    assert table["bounds.convex_net"][0] == pytest.approx(float(bound.value), rel=1e-4)


@pytest.mark.parametrize(
    ("activation", "weight", "scale"),
    [(jax.nn.relu, 0.5**0.5, 1), (jax.numpy.abs, 2**0.5, 3), (jax.nn.relu, 0.5**0.5, 1e-3)],
)
def test_one_logit_against_float64(activation, weight, scale):
    params, x = random_params(0, (6, 9, 1)), RNG.standard_normal((3000, 6), np.float32)
    net = jb.trace(lambda p, x: mlp(p, scale * x, activation), params, x)
    sample = jb.observe(net, params, x, x[:, 0] > 0, batch_size=700)
    data = np.column_stack([scale * np.float64(x), np.ones(3000)])
    units = np.linalg.norm(np.vstack([params[0]["w"], params[0]["b"]]), axis=0)
    size = units @ np.abs(params[1]["w"][:, 0]) + abs(params[1]["b"][0])
    expected = 2 * size * (np.linalg.norm(data) + weight * np.linalg.norm(data, 2)) / 3000
    found = math.exp(jb.bounds.convex_net(net, params, sample, margin=1).terms["log_capacity_term"])
    assert expected <= found <= 1.015 * expected
    assert jb.training.convex_net_penalty(net, params, x)(params) == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_inputs_whose_squares_leave_float32(scale):
    params, x = random_params(0, (2, 3, 1), bias=False), np.float32(scale) * np.ones((100, 2), np.float32)
    net = jb.trace(mlp, params, x)
    bound = jb.bounds.convex_net(net, params, jb.observe(net, params, x, np.ones(100, int)), margin=1)
    assert bound.terms["log_price"] >= math.log(2 * (1 + 0.5**0.5) * 200**0.5 * scale / 100) - 1e-4


@pytest.mark.never_low
@pytest.mark.parametrize("refined", [False, True])
def test_coverage_where_the_true_error_is_known(refined):
    """x = ±μ + noise, so that a linear rule, written with two ReLUs, errs with a normal tail's probability."""
    mean, n = np.eye(20)[0], 4000
    y = RNG.choice([-1, 1], (100, n))
    x = np.float32(y[..., None] * mean + RNG.standard_normal((100, n, 20)) / 2)
    directions = np.float32((y[..., None] * x).mean(1))
    params = [{"w": np.stack([directions, -directions], -1)}, {"w": np.tile(np.float32([[1], [-1]]), (100, 1, 1))}]
    net = jb.trace(mlp, jax.tree.map(lambda leaf: leaf[0], params), x[0])

    @functools.partial(jax.vmap, in_axes=(0, 0, 0, None))
    def bound(params, x, y, margin):
        return jb.bounds.convex_net(net, params, jb.observe(net, params, x, y), margin=margin, refined=refined)

    truth = norm.cdf(-2 * directions[:, 0] / np.linalg.norm(directions, axis=1))
    found = bound(params, x, y, 1.0).value
    assert (truth < found).all() and (found < 0.7).all()
    # With the gap removed, a small margin leaves about the training error, which the simulation must catch.
    assert np.mean(bound(params, x, y, 1e-3).empirical_risk < truth) > 0.3


@pytest.mark.parametrize(("classes", "length"), [(2, (2 / math.pi) ** 0.5), (3, (math.pi / 2) ** 0.5), (10, 2.917978)])
def test_the_refined_form_against_float64(classes, length):
    """`length` is the mean of the χ distribution with one degree of freedom less than there are classes."""
    params, x = random_params(0, (6, 9, classes), bias=False), RNG.standard_normal((3000, 6), np.float32)
    net = jb.trace(mlp, params, x)
    sample = jb.observe(net, params, x, np.zeros(3000, int))
    bound = jb.bounds.convex_net(net, params, sample, margin=20, refined=True)
    size = np.linalg.norm(params[0]["w"], axis=0) @ np.linalg.norm(params[1]["w"], axis=1) / 20
    least = 2 * math.pi**0.5 * size * (np.linalg.norm(x) + length * np.linalg.norm(np.float64(x), 2)) / 3000
    c = math.exp(bound.terms["log_capacity_term"])
    assert least <= c <= 1.015 * least
    s = math.sqrt((math.log(2 / 0.05) + bound.terms["union_cost"]) / 6000)
    assert bound.value - bound.empirical_risk == pytest.approx((s + math.sqrt(c + s**2)) ** 2 + s, rel=1e-3)
