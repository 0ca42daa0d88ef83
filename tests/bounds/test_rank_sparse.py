import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbounds as jb
from jaxbounds.bounds._ledent import layer_sizes
from jaxbounds.extend import log_cover_sizes
from tests.nets import each_way, mlp, worked_example
from tests.spectra import call, cnn, conv_norm, convolve, halving_net, svd, with_size


def rounded(t, direction=math.ceil):
    power = max(direction(math.log(t, 1.01)), -5000) if t else -5000
    return 1.01**power, math.log(1.5 * (abs(power) + 1) * (abs(power) + 2))


def exact_gap(layers, n, gamma, paid):
    """In float64. A layer is (matrix, positions, width, radius, gain after); `paid` is the cost of the norms."""
    gamma, cost = rounded(gamma, math.floor)

    def cover(epsilon, matrix, positions, width, c, gain):
        (d, m), values, e = matrix.shape, svd(matrix), epsilon * gamma / (2 * len(layers) * gain)
        values = values + max(m, d) * 2.0**-23 * values[0]
        (top, top_cost), reach, options = rounded(values[0]), c * positions**0.5 / e, []
        for r in range(len(values) + 1):
            ends = [rounded(values[r]), rounded(np.linalg.norm(values[r:]))] if r < len(values) else [(0, 0)] * 2
            (tau, tail), costs = zip(*ends, strict=True)
            steps = 0 if tau * reach <= 0.5 else math.floor(4 * width * (tail * c / e) ** 2)
            split = (m + d) * r * math.log1p(8 * top * reach) + steps * math.log(2 * n * positions * m + 1)
            options.append((min(split, m * d * math.log1p(2 * top * reach)), r, sum(costs)))
        return min(options)[0], min(options)[2] + top_cost + math.log(len(values) + 1)

    def gap(epsilon):
        entropy, costs = np.sum([cover(epsilon, *layer) for layer in layers], 0)
        return 2 * epsilon + (2 * entropy**0.5 + 3 * (math.log(20) + paid + cost + costs) ** 0.5) / (2 * n) ** 0.5

    return min(gap(2.0**-k) for k in range(1, 31))


def assert_just_above(bound, gap):
    assert gap <= np.exp(bound.log_gap) <= 1.02 * gap


def test_covers_with_nothing_rounded():
    net, params, *_ = halving_net()
    entropies = []
    for layer, sizes in zip(params, np.float32(layer_sizes(jb.layers(net, params), 10**6)).T, strict=True):
        values = svd(layer["w"])
        tails = np.cumsum(values[::-1] ** 2)[::-1] ** 0.5
        logs = np.log(2), np.log(values), np.log(tails), np.log(2 * 3 * 4 * 64)
        entropies.append(np.minimum(*log_cover_sizes(sizes, np.arange(len(values)), *logs)))
    assert_allclose([h.min() for h in entropies], [21553.6, 16822.3, 5583.0], rtol=1e-5)
    assert [h.argmin() for h in entropies[:2]] == [13, 13]


def test_low_rank_layers_against_float64():
    net, params, *_, sample = halving_net()
    s, cost = rounded(2)
    layers = [(layer["w"], 1, [64, 64, 1][i], s**i, s ** (2 - i)) for i, layer in enumerate(params)]
    bound = jb.bounds.rank_sparse(net, params, sample, margin=1.0)
    assert_just_above(bound, exact_gap(layers, 10**6, 1.0, 3 * cost))
    assert np.all(bound.terms["head_rank"] < 20)
    assert not bound.vacuous
    assert jb.bounds.rank_sparse(net, params, sample, margin=1.0, delta=1e-3).value > bound.value
    assert jb.bounds.rank_sparse(net, params, sample, margin=0.1).value > bound.value


@pytest.mark.never_low
@each_way
def test_biases_and_a_reference_against_float64(way):
    net, params, reference, _, _, sample = worked_example(True)
    (s1, s2, a1, _), costs = zip(*(rounded(svd(p[k])[0]) for k in "wb" for p in params), strict=True)
    first, second = (np.vstack([p["w"] - m["w"], p["b"]]) for p, m in zip(params, reference, strict=True))
    layers = [(first, 1, 3, 2**0.5, s2), (second, 1, 1, math.hypot(s1 + a1, 1), 1)]
    bound = way(jb.bounds.rank_sparse, net, params, sample, margin=2.0, reference=reference)
    assert_just_above(bound, exact_gap(layers, 10_000, 2.0, sum(costs)))
    assert_allclose(bound.empirical_risk, (1 - 0.25 / bound.margin) / 4, rtol=1e-5)


def test_convolution_against_float64():
    net, params, _, x, _, sample = cnn()
    (s1, s2), costs = zip(rounded(conv_norm(params["conv"])), rounded(2), strict=True)
    c = np.linalg.norm(x.reshape(50, -1), axis=1).max() / 4
    layers = [(params["conv"].reshape(18, 6), 16, 96, c, s2 / 4), (params["dense"], 1, 1, c * s1 / 4, 1)]
    bound = jb.bounds.rank_sparse(net, params, with_size(sample, 5000), margin=1.0)
    assert_just_above(bound, exact_gap(layers, 5000, 1.0, sum(costs)))


@pytest.mark.never_low
def test_never_below_a_known_risk():
    """The label is the sign of x₁, flipped one time in ten, and the net predicts that sign at every scale."""
    rng, n = np.random.default_rng(0), 50_000
    x = rng.choice(np.float32([-1, 1]), (n, 4))
    y = (x[:, 0] > 0) ^ (rng.random(n) < 0.1)
    first, second = np.outer([1, 0, 0, 0], [1, -1]).astype(np.float32), np.float32([[1], [-1]])
    net = jb.trace(mlp, [{"w": first}, {"w": second}], x[:1])

    def bound(scale, margin):
        params = [{"w": scale * first}, {"w": second}]
        return jb.bounds.rank_sparse(net, params, jb.observe(net, params, x, y), margin=margin).value

    scales, margins = jnp.array([1, 3, 1e30, 0, np.nan]), jnp.array([0.9, 0.9, 1e-6, 1, 1])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(bound)))(scales, margins)
    assert 0.1 < values[0] < values[1] < values[2] < 1 < values[3]
    assert np.isnan(values[4])
    assert np.all(gradients[:2] > 0)
    assert np.isfinite(gradients[:4]).all()


@pytest.mark.parametrize(
    ("model", "kernel", "message"),
    [
        (lambda p, x: convolve(x, p, groups=2), (1, 1, 1, 2), "2 groups"),
        (lambda p, x: x * p, (2,), "per-channel"),
        (
            lambda p, x: convolve(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"), p, "VALID"),
            (3, 3, 2, 2),
            "twice",
        ),
    ],
)
def test_refusals(model, kernel, message):
    with pytest.raises(jb.UnsupportedError, match=message):
        call(jb.bounds.rank_sparse, lambda p, x: model(p, x).reshape(len(x), -1), jnp.ones(kernel), (2, 2, 2))
