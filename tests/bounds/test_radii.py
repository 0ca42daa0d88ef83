import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbounds as jb
from tests.nets import mlp, random_params
from tests.spectra import convolve

pytestmark = pytest.mark.never_low
RNG = np.random.default_rng(0)


def logits_of(params, x):
    for layer in params[:-1]:
        x = np.maximum(x @ np.float64(layer["w"]) + layer["b"], 0)
    return x @ np.float64(params[-1]["w"]) + params[-1]["b"]


@pytest.mark.parametrize("size", [5, 784])
def test_a_linear_model_gets_the_exact_distance(size):
    params, x = jax.tree.map(np.asarray, random_params(0, (size, 7))), RNG.standard_normal((300, size), np.float32)
    net, logits, w = jb.trace(mlp, params, x), logits_of(params, np.float64(x)), np.float64(params[0]["w"]).T
    y = np.where(np.arange(300) < 20, logits.argmin(1), logits.argmax(1))
    with np.errstate(invalid="ignore"):
        each = (logits[np.arange(300), y][:, None] - logits) / np.linalg.norm(w[y][:, None] - w, axis=2)
    exact = np.maximum(np.nanmin(each, 1), 0)
    radii = np.asarray(jb.certified_radii(net, params, x, y))
    assert (radii <= exact).all() and (radii >= 0.99 * exact).all() and not radii[:20].any()
    traced = np.asarray(jax.jit(jb.certified_radii)(net, params, x, y))
    assert (traced <= exact).all() and np.allclose(traced, radii, rtol=1e-2, atol=1e-5 * size)


TINY = jb.trace(mlp, random_params(0, (2, 5, 4, 3)), np.ones((1, 2), np.float32))


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_no_point_within_the_radius_is_wrong(seed):
    params = jax.tree.map(np.asarray, random_params(seed, (2, 5, 4, 3)))
    x = np.random.default_rng(seed).standard_normal((20, 2), np.float32)
    y = logits_of(params, np.float64(x)).argmax(1)
    radii = np.asarray(jb.certified_radii(TINY, params, x, y))
    disc = np.outer(np.linspace(0, 1, 30), np.exp(2j * np.pi * np.arange(360) / 360)).ravel()
    points = x[:, None] + radii[:, None, None] * np.c_[disc.real, disc.imag]
    assert (logits_of(params, points).argmax(2) == y[:, None]).all() and (radii > 0).mean() > 0.9


@pytest.mark.parametrize("ending", ["dense", "one logit", "pooled"])
def test_projected_gradient_descent_finds_no_error_within_it(ending):
    def model(p, x):
        x = x / 2 + jnp.tanh(convolve(x / 2, p["first"], "SAME"))
        x = convolve(x, p["second"], "SAME")
        return x.mean((1, 2)) if ending == "pooled" else jax.nn.relu(x).reshape(len(x), -1) @ p["head"]

    shapes = {"first": (3, 3, 2, 2), "second": (3, 3, 2, 3), "head": (48, 1 if ending == "one logit" else 3)}
    params = {name: RNG.standard_normal(shape, np.float32) / 6 for name, shape in shapes.items()}
    x = RNG.standard_normal((40, 4, 4, 2), np.float32)
    logits = np.asarray(jax.jit(model)(params, x))
    y = (logits[:, 0] > 0).astype(int) if ending == "one logit" else logits.argmax(1)
    radii = np.asarray(jb.certified_radii(jb.trace(model, params, x), params, x, y))[:, None, None, None]

    def length(move):
        return jnp.sqrt(jnp.square(move).sum((1, 2, 3), keepdims=True)) + 1e-20

    @jax.jit
    def least_margins(reach):
        def step(_, move):
            slope = jax.grad(lambda move: jb.margin(model(params, x + move), y).sum())(move)
            move -= reach / 5 * slope / length(slope)
            return move * jnp.minimum(1, reach / length(move))

        return jb.margin(model(params, x + jax.lax.fori_loop(0, 40, step, 0 * x)), y)

    assert (least_margins(radii) > 0).all() and (least_margins(30 * radii) < 0).mean() > 0.9


def test_bad_weights_and_unknown_gains_certify_nothing():
    params, x = random_params(0, (2, 5, 4, 3)), np.ones((3, 2), np.float32)
    bad = jax.tree.map(lambda leaf: leaf * np.nan, params)
    assert not jax.jit(jb.certified_radii)(TINY, bad, x, np.arange(3)).any()
    with pytest.raises(ValueError, match="NaN"):
        jb.certified_radii(TINY, bad, x, np.arange(3))
    with pytest.raises(jb.UnsupportedError, match="Lipschitz"):
        jb.certified_radii(jb.trace(lambda w, x: jnp.exp(x @ w) @ w, x[:2], x), x[:2], x, [0, 1, 0])
