"""Cases in which rounding or a stale sample could leave a bound too low with no flag."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from tests.nets import each_way

pytestmark = pytest.mark.never_low

EYE = np.eye(2, dtype=np.float32)
X = np.tile(EYE, (500, 1))
Y = X.argmax(1)
LINEAR = jb.trace(lambda p, x: x @ p["w"], {"w": EYE}, X)


def test_a_sample_of_the_negated_weights_is_flagged():
    def status(w):
        return jb.bounds.group_norm(LINEAR, {"w": -w}, jb.observe(LINEAR, {"w": w}, X, Y)).status

    kernels = EYE + 0.1 * np.random.default_rng(0).normal(size=(50, 2, 2)).astype(np.float32)
    assert (jax.vmap(status)(kernels) == jb.Status.WRONG_SAMPLE).all()


def test_a_sample_of_another_key_is_flagged():
    params = {"key": jax.random.key(0), "w": EYE}
    net = jb.trace(lambda p, x: x @ jax.random.normal(p["key"], (2, 2)) @ p["w"], params, X)
    sample = jb.observe(net, params, X, Y)
    bound = jb.bounds.group_norm(net, {**params, "key": jax.random.key(1)}, sample, margin=1)
    assert bound.status == jb.Status.WRONG_SAMPLE


def test_many_chunks_lose_nothing_of_the_norms():
    x = jnp.tile(1e6 * EYE, (15_000, 1))
    sample = jax.jit(lambda x: jb.observe(LINEAR, {"w": EYE}, x, None, batch_size=1))(x)
    np.testing.assert_allclose([sample.input_norm, *sample.activation_norms], 1e6 * 30_000**0.5, rtol=1e-5)


def test_many_chunks_of_huge_inputs_lose_nothing_of_the_norms():
    sample = jb.observe(LINEAR, {"w": EYE}, np.tile(1e30 * EYE, (1_000, 1)), None, batch_size=1)
    assert sample.input_norm == pytest.approx(1e30 * 2_000**0.5, rel=2e-5)


def test_a_fixed_factor_does_not_flush_a_layer_to_zero():
    params = {"u": 1e20 * EYE, "v": 1e-20 * EYE}
    net = jb.trace(lambda p, x: (jax.nn.relu(x @ p["u"]) * 1e-20) @ p["v"], params, X)
    bound = jb.bounds.group_norm(net, params, jb.observe(net, params, X, Y)).check()
    # g = √2·1e20 · 1e-40/γ with γ = 1e-20, Ω = 2 and R_lin = 1/√n.
    assert np.exp(bound.terms["log_capacity_term"]) >= 8 * 2**0.5 * 2 / 1_000**0.5


@pytest.mark.parametrize("scale", [8e-20, 1.2e19])
def test_arrays_that_a_jitted_function_closes_over_keep_their_norms(scale):
    rng = np.random.default_rng(0)
    x, w = (np.float32(rng.choice([-1, 1], shape)) for shape in [(50, 300), (300, 200)])
    net = jb.trace(lambda p, x: x @ p["w"], {"w": w}, x)

    @jax.jit
    def logs():
        sample = jb.observe(net, {"w": w}, x * np.float32(scale), None)
        product = jb.measures.group_norm_product(net, {"w": w * np.float32(scale)}, p=2, q=2)
        return sample.log_input_norm, sample.log_activation_norms[0], product.log_value

    np.testing.assert_allclose(logs(), np.log(scale * np.sqrt([x.size, x.size, w.size])), rtol=1e-5)


def test_a_folded_scale_is_rounded_and_allowed_for_as_float32():
    rng = np.random.default_rng(0)
    trees = [{"w": rng.standard_normal((5, 1), np.float32), "s": rng.standard_normal(1, np.float32)} for _ in range(50)]
    net = jb.trace(lambda p, x: x @ p["w"] * p["s"], trees[0], np.ones((1, 5), np.float32))
    for tree in trees:
        assert float(jb.spectral_norms(net, tree, upper=True)[0]) >= np.linalg.norm(np.float64(tree["w"]) * tree["s"])


@each_way
def test_folded_scales_that_underflow_are_flagged(way):
    params = {"w": EYE, "s": np.full(2, 1e-25, np.float32), "t": np.full(2, 1e-25, np.float32)}
    net = jb.trace(lambda p, x: x @ p["w"] * p["s"] * p["t"], params, X)
    assert way(jb.measures.lipschitz, net, params, upper=True).status == jb.Status.NONFINITE_WEIGHTS


def test_two_changes_of_sign_in_a_wide_row_are_seen():
    params = {"w": np.random.default_rng(0).standard_normal((2, 512), np.float32)}
    net = jb.trace(lambda p, x: x @ p["w"], params, X)
    sample = jb.observe(net, params, X[:4], Y[:4])
    # These columns' multipliers agree in their low 17 bits.
    for row, pair in itertools.product(range(2), [[158, 103], [392, 10]]):
        edited = params["w"].copy()
        edited[row, pair] *= -1
        assert jb.rates.parameter_count(net, {"w": edited}, sample).status == jb.Status.WRONG_SAMPLE
