"""Measured gains, and the rates and distances that are made from them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests import zoo
from tests.nets import lenient, mlp, random_params, worked_example

RNG = np.random.default_rng(0)
RATES = (jb.rates.spectral_margin, jb.rates.pac_bayes_spectral, jb.rates.rank_sparse, jb.rates.low_rank_layers)


def test_the_worked_example():
    net, params, _, x, y, _ = worked_example(False)
    sample = jb.observe(net, params, x, y, gains=True)
    gradients = np.exp(jb.extend.measured_gains(sample).gradients[:4])
    assert_allclose(gradients**2, [[8, 2], [8, 2], [1, 2], [8, 2]], rtol=1e-5)
    assert_allclose(jb.input_margins(net, params, sample)[:4], [0.6, 0.8, 1, 1], rtol=1e-5)
    assert_allclose(jb.all_layer_margins(net, params, sample)[:4], [1.41421, 1.63299, 0.57735, 1.73136], rtol=1e-5)
    found = [rate(net, params, sample, margin=2, measured=True) for rate in RATES[:2]]
    found.append(jb.rates.all_layer_margin(net, params, sample))
    assert_allclose([rate.value for rate in found], [0.184201, 0.271772, 0.259808], rtol=1e-5)
    assert all("never a bound" in str(rate) for rate in found)


def test_measured_rates_are_at_most_the_worst_case_ones():
    params, x = random_params(0, (5, *[6] * 6, 3), bias=False), RNG.standard_normal((200, 5), np.float32)
    net = jb.trace(mlp, params, x)
    sample = jb.observe(net, params, x, RNG.integers(3, size=200), gains=True, batch_size=64)
    for rate in RATES:
        assert 0 < rate(net, params, sample, margin=1, measured=True).value < rate(net, params, sample, margin=1).value


class Probed(nn.Module):
    @nn.compact
    def __call__(self, x):
        def layer(name, module, h):
            self.sow("intermediates", name, h)
            return self.perturb(name, module(h))

        h = layer("a", nn.Dense(4, name="first"), x)
        h = h + jax.nn.softmax(h @ h.swapaxes(1, 2)) @ h
        return layer("b", nn.Dense(3, name="second"), jnp.tanh(h))


@pytest.mark.parametrize("sequences", [False, True])
def test_gains_through_attention_against_flax_s_own_probes(sequences):
    x, y = RNG.standard_normal((6, 5, 4), np.float32), RNG.integers(3, size=(6, 5))
    counted = np.tri(6, 5, dtype=bool) if sequences else np.arange(5) == np.zeros((6, 1))
    with lenient():
        variables = Probed().init(jax.random.key(0), x)
        params = {"params": variables["params"]}

        def margins(probes):
            logits, state = Probed().apply({**params, "perturbations": probes}, x, mutable="intermediates")
            own = jax.nn.one_hot(y, 3, dtype=bool)
            each = jnp.where(own, logits, 0).sum(2) - jnp.where(own, -jnp.inf, logits).max(2)
            return ((each * counted).sum(1) / counted.sum(1)).sum(), state["intermediates"]

        gradients, reads = jax.grad(margins, has_aux=True)(variables["perturbations"])
    net = jb.trace(lambda p, x: Probed().apply(p, x)[:, slice(None) if sequences else 0], params, x)
    sample = jb.observe(net, params, x, np.where(counted, y, -100) if sequences else y[:, 0], gains=True).check()
    found = jb.extend.measured_gains(sample)
    for logs, arrays in ((found.gradients, gradients), (found.reads, reads)):
        assert_allclose(np.exp(logs).T, [np.linalg.norm(a, axis=(1, 2)) for a in jax.tree.leaves(arrays)], rtol=1e-4)


def test_dead_units_and_errors():
    params = [{"w": np.float32([[1]])}, {"w": np.float32([[1]]), "b": np.float32([1])}]
    x = np.float32([[-1], [-1], [2]])
    net = jb.trace(mlp, params, x)
    sample = jb.observe(net, params, x, [1, 0, 1], gains=True)
    assert_allclose(jb.input_margins(net, params, sample), [np.inf, 0, 3], rtol=1e-6)
    assert_allclose(jb.all_layer_margins(net, params, sample), [np.inf, 0, 3 / 8**0.5], rtol=1e-6)


def test_a_sample_without_gains_says_how_to_get_them():
    net, params, *_, sample = worked_example(False)
    with pytest.raises(ValueError, match="gains=True"):
        jb.rates.spectral_margin(net, params, sample, measured=True)


def test_a_transformer_fills_fifteen_columns_and_its_plot():
    case = zoo.build("linen_transformer")
    net, y = jb.trace(case.model, case.params, case.x), case.run(case.x).argmax(1)
    table = jb.evaluate(net, [case.params], train=(case.x, y), test=(case.x[:, ::-1], y), progress=False)
    assert table.status[0] == "ok"
    assert np.isfinite(table.filter(regex=r"^(measures|rates|bounds)\.").iloc[0]).sum() >= 15
    assert "measured=True" in table.attrs["skipped"]["rates.spectral_margin"]
    sample = jb.observe(net, case.params, case.x, y, gains=True)
    rate = jb.rates.spectral_margin(net, case.params, sample, measured=True)
    assert table["rates.measured_spectral_margin"][0] == pytest.approx(float(rate.value), rel=1e-4)
    widths = [bar.get_width() for bar in jb.plot.layer_shares(rate, most=3, ax=Figure().subplots()).patches]
    parts = np.sort(np.exp(np.float64(rate.terms["log_contribution"])) ** (2 / 3))[::-1]
    assert_allclose(widths, np.append(parts[:3], parts[3:].sum()) / parts.sum(), rtol=1e-4)


def test_under_jit_vmap_and_grad():
    net, params, _, x, y, _ = worked_example(False)

    def rate(scale):
        scaled = [{"w": scale * params[0]["w"]}, params[1]]
        sample = jb.observe(net, scaled, x[:4], y[:4], gains=True)
        return jb.rates.spectral_margin(net, scaled, sample, margin=2, measured=True).value

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(rate)))(jnp.array([1.0, 2.0]))
    assert_allclose(values, np.array([1, 2]) * 0.184201 * 50, rtol=1e-4)
    assert_allclose(slopes, 0.184201 * 50, rtol=1e-3)


@pytest.mark.parametrize(("shape", "tile"), [((4, 6, 2), (2, 2)), ((7, 5, 1), (3, 2))])
def test_gradients_through_tied_maxima_are_the_models_own(shape, tile):
    def model(w, x):
        return nn.max_pool(x, tile, tile).reshape(len(x), -1)[:, :4] @ w

    rng = np.random.default_rng(0)
    x, w = rng.integers(3, size=(8, *shape)).astype(np.float32), rng.normal(size=(4, 2)).astype(np.float32)
    net = jb.trace(model, w, x)
    found = jax.grad(lambda x: (jb.activations(net, w, x)[0].output ** 2).sum())(x)
    assert_allclose(found, jax.grad(lambda x: (model(w, x) ** 2).sum())(x), rtol=1e-5)
