"""Real sizes and extreme values: the right answer or a flagged one, never a hang or a low upper bound."""

import functools

import jax
import numpy as np
import pytest

import jaxbounds as jb
from tests import everything
from tests.nets import each_way, mlp, random_params

RNG = np.random.default_rng(0)


@pytest.mark.timeout(280, method="thread")  # A signal cannot interrupt a hang inside XLA.
def test_everything_under_jit_and_vmap_over_32_checkpoints():
    checkpoints = [random_params(seed, (784, 256, 10), bias=False) for seed in range(32)]
    first, second = (layer["w"] for layer in checkpoints[0])
    for index, kernels in enumerate(
        [
            (first * 1e-20, second * 1e20),
            (first * 1e20, second * 1e-20),
            (np.outer(first[:, 0], first[0]), second),
            (0 * first, second),
            (first * 1e20, second * 1e20),
            (first * np.nan, second),
        ],
        1,
    ):
        checkpoints[index] = [{"w": kernel} for kernel in kernels]
    x, y = RNG.random((64, 784), np.float32), RNG.integers(10, size=64)
    net = jb.trace(mlp, checkpoints[0], x)
    results = jax.jit(jax.vmap(lambda p: everything.of_a_network(net, p, x, y)))(jb.stack(checkpoints))

    for index in range(6):
        norms = [np.linalg.norm(np.float64(layer["w"]), 2) for layer in checkpoints[index]]
        np.testing.assert_allclose(results["spectral_norms"][index], norms, rtol=1e-4)
        if index < 4:
            assert (results["bounds.spectral_margin"].terms["log_spectral_norm"][index] >= np.log(norms)).all()
    for name, result in results.items():
        if isinstance(result, jb.Measure | jb.Bound):
            status, log_value = np.asarray(result.status), np.asarray(result.log_value)
            assert (np.isnan(log_value) == (status != 0)).all(), name
            assert status[6] & jb.Status.NONFINITE_WEIGHTS, name
            assert not status[[0, 1, 2, 3, *range(7, 32)]].any(), name
    for name in ("measures.path_norm", "rates.spectral_margin", "rates.rank_sparse"):
        np.testing.assert_allclose(results[name].value[1:3], results[name].value[0], rtol=1e-3, err_msg=name)


def test_width_16384_and_1000_classes():
    left, right = RNG.standard_normal(16_384, np.float32), RNG.standard_normal(1000, np.float32)
    params = [random_params(0, (8, 16_384), bias=False)[0], {"w": np.outer(left, right)}]
    x, y = RNG.standard_normal((50, 8), np.float32), RNG.integers(1000, size=50)
    net = jb.trace(mlp, params, x)
    # Rounding the outer product to float32 moves its norm by less than 1e-7.
    truth = [np.linalg.norm(np.float64(params[0]["w"]), 2), np.linalg.norm(np.float64(left)) * np.linalg.norm(right)]
    excess = np.asarray(jb.spectral_norms(net, params, upper=True)) / truth - 1
    assert ((excess > 1e-7) & (excess < 1e-3)).all()
    logits, own = np.maximum(np.float64(x) @ params[0]["w"], 0) @ params[1]["w"], np.eye(1000, dtype=bool)[y]
    expected = logits[own] - np.where(own, -np.inf, logits).max(1)
    np.testing.assert_allclose(jb.observe(net, params, x, y).margins, expected, atol=1e-5 * np.abs(logits).max())


@pytest.mark.never_low
@each_way
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_200_layers_whose_product_leaves_float64(scale, way):
    params = jax.tree.map(lambda w: np.float32(scale) * w, random_params(0, (6,) * 200 + (3,), bias=False))
    net = jb.trace(functools.partial(mlp, activation=jax.numpy.tanh), params, np.ones((1, 6), np.float32))
    truth = sum(np.log(np.linalg.norm(np.float64(layer["w"]), 2)) for layer in params)
    assert abs(truth) > 1000
    assert way(jb.measures.lipschitz, net, params).log_value == pytest.approx(truth, abs=200e-4)
    assert truth <= way(jb.measures.lipschitz, net, params, upper=True).log_value <= truth + 200e-3
    x, y = RNG.standard_normal((20, 6), np.float32), RNG.integers(3, size=20)
    bound = way(jb.bounds.spectral_margin, net, params, jb.observe(net, params, x, y), margin=1.0)
    assert bound.status == 0
    assert bound.vacuous
    # The capacity term (24K/n)·(1 + max(0, ln(n/3K))), with nothing rounded. Each norm may be rounded up by 1.1%.
    kernels = [np.float64(layer["w"]) for layer in params]
    ratios = np.array([np.linalg.norm(w, axis=0).sum() / np.linalg.norm(w, 2) for w in kernels])
    log_k = np.log(2 * np.log(2 * 36) ** 0.5 * np.linalg.norm(x) * (ratios ** (2 / 3)).sum() ** 1.5) + truth
    least = np.log(24 / 20) + log_k + np.log1p(max(0, np.log(20 / 3) - log_k))
    assert least <= bound.terms["log_capacity_term"] <= least + 200 * 0.011


def test_a_million_examples():
    params = random_params(0, (8, 16, 3))
    x, y = RNG.standard_normal((1_000_000, 8), np.float32), RNG.integers(3, size=1_000_000)
    hidden = np.maximum(np.float64(x) @ params[0]["w"] + params[0]["b"], 0)
    sample = jb.observe(jb.trace(mlp, params, x), params, x, y)
    norms = [np.linalg.norm(np.float64(x)), np.linalg.norm(hidden)]
    np.testing.assert_allclose([sample.input_norm, *sample.activation_norms], [norms[0], *norms], rtol=1e-5)
    assert sample.error == pytest.approx(np.mean((hidden @ params[1]["w"] + params[1]["b"]).argmax(1) != y), abs=5e-6)
