"""A formula is one text. It must give one number on the host, under `jit`, from kernels on a device and in a table."""

import functools
import inspect
import warnings
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxbounds as jb
from jaxbounds import extend, linalg
from jaxbounds._base import _accuracy
from jaxbounds.network import _kernels, bind
from jaxbounds.sweeps._catalogue import BUILTIN
from tests.nets import each_way, lenient, mlp, random_params

FORMULAS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jb, jb.measures, jb.rates, jb.bounds)
    for name in module.__all__
    if hasattr(getattr(module, name), "accepts_weights")
}
OPTIONS = {
    "convex_net": [{"refined": True}],
    "group_norm": [{"p": 1.3, "q": 3}, {"p": 3}],
    "holdout": [{"loss_range": (0, 50), "candidates": 3}],
    "lipschitz": [{"upper": True}],
    "low_rank_layers": [{"rank_tolerance": 0.2}],
    "rank_sparse": [{"p": 1.0, "rank_tolerance": 0.1}, {"measured": True}],
    "spectral_margin": [{"measured": True}, {"unrolled": True}],
    "unit_wise": [{"spectral": True}],
}


class TwoLayers(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(2 * nn.relu(nn.Dense(12)(x / 3)))


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x)))
        return nn.Dense(3)(x.mean((1, 2)))


MODELS = {
    "two layers": (TwoLayers(), (11,)),
    "a deep chain": (jb.models.MLP((12,) * 5, num_classes=12, use_bias=False), (12,)),
    "a residual block": (Residual(), (4, 4, 4)),
}


@functools.cache
def case(name):
    (model, shape), rng = MODELS[name], np.random.default_rng(0)
    x, y = rng.standard_normal((60, *shape), np.float32), rng.integers(2, size=60)

    def drawn(kind):
        return rng.uniform(0.5, 1, kind.shape) if kind.ndim == 1 else rng.standard_normal(kind.shape) / 3

    with lenient():
        kinds = jax.eval_shape(model.init, jax.random.key(0), x)
    params, reference = (jax.tree.map(lambda kind: np.float32(drawn(kind)), kinds) for _ in range(2))
    net = jb.trace(model, params, x)
    # Four labels in five are right, so that there is a default margin.
    return net, params, reference, x, np.where(np.arange(60) % 5, np.argmax(net.apply(params, x), 1), y)


def every_formula(net, params, sample, reference):
    found = {}
    for name, function in FORMULAS.items():
        arguments = inspect.signature(function).parameters
        for options in [{}, *(each for each in OPTIONS.get(function.__name__, []) if each.keys() <= arguments.keys())]:
            given = options | ({"reference": reference} if "reference" in arguments else {})
            try:
                found[f"{name} {options}"] = function(net, params, *[sample] * ("sample" in arguments), **given)
            except jb.UnsupportedError:
                continue
    return found


def observed(name):
    net, params, reference, x, y = case(name)
    return jb.observe(net, params, x, y, reference=reference, gains=True, batch_size=25)


def assert_alike(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert jax.tree.structure(ours[name]) == jax.tree.structure(theirs[name]), name
        for one, other in zip(jax.tree.leaves(ours[name]), jax.tree.leaves(theirs[name]), strict=True):
            assert isinstance(one, jax.Array) and (one.shape, one.dtype) == (other.shape, other.dtype), name
            # A traced held-out bound is raised by 1e-4 of its gap, and a device's upper norms allow for its rounding.
            allowed = 3e-4 if "holdout" in name or "'upper'" in name else tolerance
            assert_allclose(np.float64(one), np.float64(other), rtol=allowed, atol=allowed, err_msg=name)


def test_every_formula_applies_to_some_model():
    reached = {name.split()[0] for m in MODELS for name in every_formula(*case(m)[:2], observed(m), case(m)[2])}
    assert reached == FORMULAS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_the_host_and_a_compiled_program_agree(name):
    net, params, reference, x, y = case(name)

    @jax.jit
    def compiled(params, reference):
        weights = extend.Weights(bind(net, params))
        sample = jb.observe(net, params, x, y, reference=reference, gains=True, batch_size=25)
        return every_formula(net, weights, sample, weights._bind(reference))

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_alike(every_formula(net, params, observed(name), reference), compiled(params, reference), 5e-5)


@pytest.mark.parametrize("name", ["two layers", "a deep chain"])
def test_formulas_compile_nothing(name, no_compilation):
    net, params, reference, _, _ = case(name)
    params, sample = jax.device_put(params), observed(name)
    jax.clear_caches()
    with no_compilation():
        results = every_formula(net, params, sample, reference)
        assert "nan" not in repr(sample) + repr(results["jaxbounds.bounds.spectral_margin {}"])
        assert (
            0 < float(sample.error) == float(jb.margin_error(sample.margins)) <= float(jb.ramp_risk(sample.margins, 1))
        )


def test_a_convolutions_norms_compile_nothing(no_compilation):
    net, params, reference, _, _ = case("a residual block")
    sample = observed("a residual block")
    jax.clear_caches()
    with no_compilation():
        assert int(jb.bounds.rank_sparse(net, params, sample, reference=reference).status) == 0
        assert int(jb.rates.spectral_margin(net, params, sample, reference=reference).status) == 0


def test_kernels_on_a_device_agree_and_serve_every_net(no_compilation):
    net, params, reference, x, _ = case("two layers")
    sample = observed("two layers")
    on_host = every_formula(net, params, sample, reference)
    with mock.patch.object(_kernels, "_suits_the_host", return_value=False):
        assert_alike(every_formula(net, params, sample, reference), on_host, 5e-5)
        other = random_params(0, (11, 12, 2))
        other_net = jb.trace(functools.partial(mlp, activation=jnp.tanh), other, x)
        jb.layers(other_net, other)
        with no_compilation():
            norms = jb.spectral_norms(other_net, other, upper=True)
    assert_allclose(norms, [np.linalg.norm(layer["w"], 2) for layer in other], rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_number_does_not_depend_on_how_it_was_asked_for(name):
    net, params, reference, x, y = case(name)
    options = {"train": (x, y), "test": (x[:40] + 1, y[:40]), "reference": reference, "progress": False}
    row, sample = jb.evaluate(net, [params], **options).iloc[0], jb.observe(net, params, x, y, reference=reference)
    columns = [BUILTIN[key] for key in row.index if key in BUILTIN]
    assert len(columns) >= 17
    for column in columns:
        own = jb.observe(net, params, x[:40] + 1, y[:40]) if column.name == "bounds.holdout" else sample
        given = {"reference": reference} if "reference" in column.named else {}
        direct = column.function(net, params, *[own] * bool(column.sample_argument), **given)
        alone = jb.evaluate(net, [params], columns=column.name, **options)[column.name][0]
        assert_allclose([alone, float(direct.value)], row[column.name], rtol=1e-5, err_msg=column.name)


def test_a_users_formula_is_handed_the_same_statistics():
    net, params, reference, x, y = case("two layers")

    @extend.formula
    def own(weights, sample: extend.Sample, *, reference: extend.Reference = None):
        bound = jb.bounds.spectral_margin(weights.net, weights, sample, reference=reference)
        return {"bound": bound, "moved": jnp.sum(weights.minus(reference).singular_values)}

    columns = ["bounds.spectral_margin", {"own": own}]
    with mock.patch.object(linalg, "host_norm", side_effect=linalg.host_norm) as norm:
        row = jb.evaluate(net, [params], train=(x, y), reference=reference, columns=columns, progress=False).iloc[0]
    assert sum(np.isfinite(call.args[0]).all() for call in norm.call_args_list) == 2
    assert row["own.bound"] == pytest.approx(row["bounds.spectral_margin"], rel=1e-5)
    direct = own(net, params, jb.observe(net, params, x, y), reference=reference)
    moved = [np.float64(a) - b for a, b in zip(jax.tree.leaves(params), jax.tree.leaves(reference), strict=True)]
    nuclear = np.linalg.norm(moved[1], "nuc") + np.linalg.norm(moved[3], "nuc")
    assert [row["own.moved"], direct["moved"]] == pytest.approx([nuclear] * 2, rel=1e-5)


def test_the_host_allows_for_a_device_with_inexact_functions():
    net, params, reference, _, _ = case("two layers")
    bound = functools.partial(jb.bounds.spectral_margin, net, params, observed("two layers"), reference=reference)
    exact = bound().log_gap
    with mock.patch.object(_accuracy, "_known_error", return_value=4096 * 2.0**-23):
        assert exact + 0.05 < bound().log_gap < exact + 1


def test_float64_weights_keep_their_digits_both_ways():
    rng = np.random.default_rng(0)
    params, x, y = [{"w": rng.normal(size=(5, 7))}, {"w": rng.normal(size=(7, 3))}], rng.normal(size=(40, 5)), [0] * 40
    first, second = (layer["w"] for layer in params)
    logits, norms = np.maximum(x @ first, 0) @ second, [np.linalg.norm(first, 2), np.linalg.norm(second, 2)]
    ratios = np.array([np.linalg.norm(w, axis=0).sum() for w in (first, second)]) / norms
    rate = np.linalg.norm(x) * np.prod(norms) * (ratios ** (2 / 3)).sum() ** 1.5 / (2 * 40)
    jax.config.update("jax_enable_x64", True)
    try:
        net = jb.trace(mlp, params, x)

        def numbers(params):
            sample = jb.observe(net, params, x, y)
            bound = jb.bounds.spectral_margin(net, params, sample, margin=2)
            return sample.margins, jb.rates.spectral_margin(net, params, sample, margin=2).value, bound.value

        with lenient():  # The margin and δ are float32.
            (margins, found, bound), compiled = numbers(params), jax.jit(numbers)(params)
        table = jb.evaluate(net, [params] * 2, train=(x, y), margin=2, columns="rates.spectral_margin", progress=False)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert {array.dtype for array in (margins, found, bound, *compiled)} == {np.dtype(np.float64)}
    assert_allclose([margins, compiled[0]], [logits[:, 0] - logits[:, 1:].max(1)] * 2, rtol=1e-12)
    assert_allclose([found, compiled[1], *table["rates.spectral_margin"]], rate, rtol=1e-7)
    assert_allclose(bound, compiled[2], rtol=1e-6)


EDITS = {
    "two signs": lambda w, i: w * np.where(np.isin(np.arange(16).reshape(4, 4), [i, (i + 1) % 16]), -1, 1),
    "a scale": lambda w, i: w * 2.0 ** (i + 1),
    "the last bit": lambda w, i: np.where(np.arange(16).reshape(4, 4) == i, np.nextafter(w, np.inf), w),
    "rolled rows": lambda w, i: np.roll(w, 1 + i % 3, 0),
    "rolled columns": lambda w, i: np.roll(w, 1 + i % 3, 1),
    "a transpose": lambda w, i: w.T,
}
SQUARES = random_params(0, (4, 4, 4))
SQUARES_NET = jb.trace(mlp, SQUARES, np.ones((1, 4), np.float32))
traced_fingerprint = jax.jit(lambda params: bind(SQUARES_NET, params).fingerprint)


@given(st.integers(0, 10**6), st.sampled_from(list(EDITS)), st.integers(0, 15))
def test_the_fingerprint_is_one_number_everywhere_and_sees_any_edit(seed, edit, place):
    params = random_params(seed, (4, 4, 4))
    edited = [params[0] | {"w": np.float32(EDITS[edit](params[0]["w"], place))}, params[1]]
    found = [int(bind(SQUARES_NET, tree).fingerprint) for tree in (params, edited, params[::-1])]
    assert len(set(found)) == 3
    assert int(traced_fingerprint(edited)) == found[1]


def test_one_column_cannot_change_the_statistics_of_another():
    net, params, _, x, y = case("a residual block")
    unrolled = functools.partial(jb.rates.spectral_margin, unrolled=True)
    columns = {"first": unrolled, "second": functools.partial(unrolled)}
    row = jb.evaluate(net, [params], train=(x, y), columns=columns, progress=False).iloc[0]
    assert row["first"] == row["second"] == pytest.approx(unrolled(net, params, jb.observe(net, params, x, y)).value)
    with pytest.raises(ValueError, match="read-only"):
        extend.Weights(bind(net, params)).norms[0] = 0


def test_results_share_no_memory_with_the_callers_arrays():
    # JAX uses a buffer in place only if it is aligned.
    buffer = np.ones(32, np.float32)
    bias = buffer[-buffer.ctypes.data % 64 // 4 :][:4]
    params = [SQUARES[0] | {"b": bias}, SQUARES[1]]
    layers = jax.block_until_ready(jb.layers(SQUARES_NET, params))
    bias *= 2
    assert layers[0].bias.tolist() == [1] * 4


def test_a_loss_may_close_over_a_traced_value():
    x = np.eye(4, dtype=np.float32)

    def loss(factor):
        return jb.observe(SQUARES_NET, SQUARES, x, x, loss=lambda out, y: factor * jnp.square(out - y).sum(1)).loss

    assert jax.grad(loss)(2.0) == pytest.approx(np.square(mlp(SQUARES, x) - x).sum(1).mean(), rel=1e-5)


@each_way
def test_a_loss_that_was_clipped_in_float32_is_within_its_range(way):
    x = np.eye(4, dtype=np.float32)
    sample = jb.observe(SQUARES_NET, SQUARES, x, x + 9, loss=lambda out, y: jnp.minimum(abs(out - y).sum(1), 0.1))
    bound = way(jb.bounds.holdout, SQUARES_NET, SQUARES, sample, loss_range=(0, 0.1))
    assert 0.1 <= float(bound.check().value) <= 0.10001


def test_a_users_formula_has_jax_arrays_with_jit_disabled():
    with jax.disable_jit():
        assert extend.formula(lambda weights: weights.norms.at[0].set(7.0))(SQUARES_NET, SQUARES)[0] == 7
