import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from optax.contrib import MuonDimensionNumbers as Axes

import jaxbounds as jb
from tests.spectra import convolve, with_spectrum

pytestmark = pytest.mark.never_low
RNG = np.random.default_rng(0)
SHAPE = (96, 64)


def values(w):
    return np.linalg.svdvals(np.float64(w))


@functools.cache
def stepper(dtype):
    cap = jb.training.spectral_projection(jb.matrices(np.zeros(SHAPE, dtype)), 1.0)
    return jax.jit(lambda w, update: optax.apply_updates(w, cap.update(update, cap.init(w), w)[0]))


@given(st.integers(0, 99), st.floats(-0.2, 3), st.integers(1, 40), st.sampled_from([0, 1e-3, 0.3]))
def test_the_cap_holds_and_spares_small_values(seed, exponent, count, spread):
    spectrum = np.r_[10**exponent * (1 - spread * np.linspace(0, 1, count)), np.linspace(0.499, 0.3, 64 - count)]
    moved = with_spectrum(seed, SHAPE, spectrum)
    found = values(stepper(np.float32)(np.zeros(SHAPE, np.float32), moved))
    assert min(0.98, 10**exponent - 1e-5) <= found[0] <= 1
    small = values(moved) < 0.5
    assert_allclose(found[small], values(moved)[small], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_every_value_presses_on_it_at_every_step(dtype):
    direction = with_spectrum(0, SHAPE, np.ones(64))
    w = (0.9 * direction).astype(dtype)
    for _ in range(30):
        w = stepper(dtype)(w, (0.02 * direction + RNG.normal(0, 3e-4, SHAPE)).astype(dtype))
        assert values(w)[0] <= 1 and w.dtype == dtype
    assert values(w)[-1] > 0.96


@pytest.mark.parametrize(("old", "update"), [(0.01, 1e6), (0.01, 1e30), (1e3, 0), (0, 0)])
@pytest.mark.parametrize("structure", [RNG.standard_normal(SHAPE), np.ones(SHAPE)], ids=["random", "rank 1"])
def test_huge_updates_and_weights_that_start_far_above(old, update, structure):
    found = values(stepper(np.float32)(*(np.float32(scale * structure) for scale in (old, update))))[0]
    assert (0.9 if old else 0) <= found <= 1


def test_within_its_limit_an_update_is_untouched_and_a_nan_ends_at_once():
    w, update = with_spectrum(0, SHAPE, np.linspace(0.98, 0, 64)), np.float32(RNG.normal(0, 1e-4, SHAPE))
    assert np.array_equal(stepper(np.float32)(w, update), w + update)
    assert np.isnan(stepper(np.float32)(w, update * np.nan)).all()


def test_patterns_and_layers_choose_what_is_capped():
    params = {"blocks": {name: np.float32(RNG.normal(size=(2, 9, 3, 4))) for name in ("up", "down")}}
    params |= {"head": np.float32(RNG.normal(size=(12, 5))), "scale": np.full((2, 9), 7, np.float32)}
    stored = jb.matrices(params, {"blocks": Axes(1, (2, 3)), "head": Axes(0, 1)})
    limits = {"blocks/up[1]": None, "*": 1.0, "*/down": 2.0}
    cap = jb.training.spectral_projection(stored, limits, layers="blocks/*")
    new = optax.apply_updates(params, cap.update(jax.tree.map(np.zeros_like, params), cap.init(params), params)[0])
    found = [values(new["blocks"][name][i].reshape(9, 12))[0] for name, i in [("down", 0), ("down", 1), ("up", 0)]]
    assert_allclose(found, [1.995, 1.995, 0.9975], rtol=2.5e-3)
    assert np.array_equal(new["blocks"]["up"][1], params["blocks"]["up"][1])
    assert all(np.array_equal(new[name], params[name]) for name in ("head", "scale"))
    with pytest.raises(ValueError, match="limit names 'block'"):
        jb.training.spectral_projection(stored, {"block": 1.0})


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_traced_net_with_a_convolution_a_scaled_layer_and_a_tied_one(dtype):
    def model(p, x):
        x = jnp.tanh(convolve(x.astype(np.float32), p["conv"].astype(np.float32), "SAME")).mean((1, 2))
        scaled, tied = (p[name].astype(np.float32) for name in ("scaled", "tied"))
        return jnp.tanh(jnp.tanh(x @ (4 * scaled)) @ tied) @ tied.T

    shapes = {"conv": (3, 3, 2, 6), "scaled": (6, 7), "tied": (7, 9)}
    params, updates = ({name: RNG.normal(size=shape).astype(dtype) for name, shape in shapes.items()} for _ in "ab")
    cap = jb.training.spectral_projection(jb.trace(model, params, np.ones((1, 10, 10, 2), np.float32)), 1.0)
    new = jax.jit(lambda p, u: optax.apply_updates(p, cap.update(u, cap.init(p), p)[0]))(params, updates)
    unrolled = convolve(np.eye(200, dtype=np.float32).reshape(-1, 10, 10, 2), np.float32(new["conv"]), "SAME")
    found = [values(unrolled.reshape(200, -1))[0], 4 * values(new["scaled"])[0], values(new["tied"])[0]]
    assert min(found) > 0.8 and max(found) <= 1
