"""Models whose graph could differ from the model itself. Each is read rightly, refused or flagged."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export, lax
from numpy.testing import assert_allclose

import jaxbounds as jb
from jaxbounds.network import Activation
from tests.nets import lenient
from tests.zoo import random_variables

W = np.eye(4, dtype=np.float32)
X = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
Y = X.argmax(1)


def bound(model, w=W):
    return jb.measures.lipschitz(jb.trace(model, w, X), w, upper=True)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(
    "model",
    [
        lambda w, x: x @ w * jnp.sqrt(len(x)),
        lambda w, x: x @ (w * len(x)),
        lambda w, x: x @ w if len(x) == 1 else 10 * x @ w,
        lambda w, x: x @ w if len(x) < 50 else jnp.tanh(x @ w),
        lambda w, x: x @ w / jnp.sqrt(x.shape[0]) + w[0],
        lambda w, x: x @ w + jnp.ones(len(x)).sum(),
        lambda w, x: x @ jnp.linalg.matrix_power(w, min(len(x), 2)),
        lambda w, x: (x @ w) * (1 + jnp.arange(len(x)))[:, None],
        lambda w, x: (x @ w) * (1 + np.arange(len(x), dtype=np.float32))[:, None],
        lambda w, x: (x @ w).at[0].multiply(2),
        lambda w, x: jnp.where((jnp.arange(len(x)) < 40)[:, None], x @ w, 0),
        lambda w, x: lax.fori_loop(0, len(x).bit_length(), lambda _, h: h @ w, x),
    ],
)
def test_the_size_of_the_batch_or_the_place_in_it(model, rows):
    with pytest.raises(ValueError, match="batch"):
        jb.trace(model, W, X[:rows])


@pytest.mark.parametrize(
    "model",
    [
        lambda w, x: jnp.zeros((len(x), 4)).at[:, :].add(x @ w).at[:, 0].add(0),
        lambda w, x: x.reshape(len(x), 2, 2).reshape(len(x), -1) @ w + jnp.zeros((len(x), 4)),
        lambda w, x: jnp.einsum("bi,bij->bj", x, jnp.tile(w, (len(x), 1, 1))),
        lambda w, x: jnp.concatenate([x, jnp.ones((len(x), 1))], 1)[:, :4] @ w,
    ],
)
def test_a_harmless_use_of_the_size(model):
    assert jb.observe(jb.trace(model, W, X), W, X, Y).check().error == 0


def test_an_option_that_may_be_one_example_s():
    with pytest.raises(ValueError, match="part of the inputs"):
        jb.trace(lambda w, x, mask: (x * mask) @ w, W, X[:1], call_kwargs={"mask": np.ones((1, 4), np.float32)})


def with_ref(w, x):
    ref = jax.new_ref(w)
    ref[...] *= 10
    return x @ ref[...]


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_an_effect_is_refused():
    with pytest.raises(jb.UnsupportedError, match="side effect"):
        bound(with_ref)


def test_a_print_changes_nothing():
    def model(w, x):
        jax.debug.print("{}", x.sum(1))
        return x @ w

    assert bound(model).value == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "w", "norm"),
    [
        (lambda w, x: x @ w.astype(jnp.float8_e4m3fn).astype(jnp.float32), 0 * W + 1.1e-3, 2**-7),
        (lambda w, x: x @ w @ (1.005 * jnp.eye(4)).astype(jnp.bfloat16), W, 1 + 2**-7),
        (lambda w, x: x @ w.astype(jnp.float16), 4e-8 * W, 2**-24),
        (lambda w, x: x @ (w.astype(jnp.bfloat16) * 1.005), W, 1 + 2**-7),
        (lambda w, x: x @ (w * 3.9).astype(jnp.int8), W, 3),
    ],
)
def test_a_cast_is_the_model_s(model, w, norm):
    assert norm <= bound(model, w).value <= 1.001 * norm


def test_a_folded_scale_that_underflows_is_flagged():
    result = bound(lambda w, x: (x * 1e30) @ w * 1e-20, 1e-25 * W)
    assert result.status or result.value >= 1e-15


def test_products_in_branches_and_loops_are_exact():
    def model(w, x):
        x = lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: -x @ w)
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1] @ w

    net = jb.trace(model, W, X)
    text = export.export(jax.jit(lambda w: jb.observe(net, w, X, Y).error), platforms=["tpu"])(W).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) >= 4
    assert all(line.count("HIGHEST") == 2 for line in products)


@pytest.mark.parametrize("ending", [jax.nn.softmax, jax.nn.log_softmax])
def test_a_final_softmax_is_dropped_and_named(ending):
    net = jb.trace(lambda w, x: ending(3 * x @ w), W, X)
    assert "logits, before the model's final" in str(result := jb.measures.lipschitz(net, W))
    assert result.value == pytest.approx(3)
    assert_allclose(jb.observe(net, W, X, Y).check().margins, 3 * np.diff(np.sort(X))[:, -1], atol=1e-5)


def test_a_misreading_of_any_cause_is_flagged():
    wrong = Activation("relu", jnp.abs, 1.0, 0.0)
    with mock.patch.dict(
        "jaxbounds.tracing._rules.ARITHMETIC", activation=lambda builder, _, flows: builder.add(wrong, flows, (1, 4))
    ):
        net = jb.trace(lambda w, x: jax.nn.relu(x @ w) * 1.25, W, X)
    sample = jb.observe(net, W, X, Y)
    assert sample.status == jb.Status.MISREAD
    assert np.isnan(jb.bounds.holdout(net, W, sample).value)
    assert jb.extend.count_errors(net, W, X, Y).status == jb.Status.MISREAD
    row = jb.evaluate(net, [W], train=(X, Y), test=(-X, Y), columns="bounds.holdout", progress=False).iloc[0]
    assert row.status != "ok"
    assert np.isnan([row.train_error, row.test_error, row["bounds.holdout"]]).all()


def test_mixed_precision_is_no_misreading():
    model = nn.Sequential([part for _ in range(6) for part in (nn.Dense(4, dtype=jnp.bfloat16), nn.gelu)])
    params = random_variables(model, X)
    assert jb.observe(jb.trace(model, params, X), params, X, Y).status == 0


def shard_mapped(w, x):
    mesh, whole = jax.sharding.Mesh(np.array(jax.devices()[:1]), "a"), jax.sharding.PartitionSpec()
    return jax.shard_map(jnp.tanh, mesh=mesh, in_specs=whole, out_specs=whole)(x @ w)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def called_back(w, x):
    return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x @ w)


@pytest.mark.parametrize(
    "model",
    [
        shard_mapped,
        called_back,
        lambda w, x: lax.ragged_dot(x @ w, w[None], jnp.array([len(x)])),
        lambda w, x: lax.reduce_window(x @ w, 0.0, lax.add, (1, 5), (1, 1), "VALID"),
        lambda w, x: (x @ w)[:, 2:2].sum(1, keepdims=True) + x,
        lambda w, x: jnp.fft.fft(x @ w).real,
    ],
)
def test_an_unusual_step_works_or_is_refused(model):
    try:
        net = jb.trace(model, W, X)
    except ValueError:
        return
    assert_allclose(net.apply(W, X), lenient()(model)(W, X), atol=1e-5)
    assert jb.observe(net, W, X, Y).status == 0


@pytest.mark.parametrize(
    "inner", [jax.checkpoint(lambda h: 2 * h), doubled, lax.composite(lambda h: 2 * h, name="my.double")]
)
def test_calls_of_every_kind_are_opened(inner):
    assert bound(lambda w, x: inner(x @ w)).value == pytest.approx(2, rel=1e-3)


def test_a_convolution_over_no_axes():
    model = nn.Conv(3, ())
    params = random_variables(model, X)
    norm = np.linalg.norm(np.float64(params["params"]["kernel"]), 2)
    assert jb.measures.lipschitz(jb.trace(model, params, X), params).value == pytest.approx(norm, rel=1e-4)


def group_sort(h):
    return jnp.sort(h.reshape(len(h), -1, 2)).reshape(h.shape)


def test_sorting_has_a_gain_of_one_and_needs_no_declaration():
    assert bound(lambda w, x: group_sort(x @ w) @ (3 * w)).value == pytest.approx(3, rel=1e-3)
    with pytest.raises(ValueError, match="elementwise"):
        jb.trace(lambda w, x: group_sort(x @ w), W, X, activations={group_sort: 1.0})


def test_classes_that_are_ruled_out():
    net = jb.trace(lambda w, x: jnp.where(np.array([True, True, False, True]), x @ w, -jnp.inf), W, X)
    allowed = X[:, [0, 1, 3]]
    sample = jb.observe(net, W, X, np.array([0, 1, 3])[allowed.argmax(1)]).check()
    assert_allclose(sample.margins, np.diff(np.sort(allowed))[:, -1], atol=1e-6)
    assert jb.observe(net, W, X, np.full(100, 2)).check().error == 1


def test_complex_weights_are_refused_by_that_name():
    with pytest.raises(jb.UnsupportedError, match="complex"):
        jb.trace(lambda w, x: jnp.abs(x @ w), W.astype(np.complex64), X)


@pytest.mark.skipif(not hasattr(nnx, "vars_as"), reason="this Flax has no such variables")
def test_nnx_variables_that_are_references():
    model = nnx.vars_as(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), ref=True)
    try:
        net = jb.trace(model, nnx.state(model), X)
    except ValueError:
        return
    assert_allclose(net.apply(nnx.state(model), X), lenient()(model)(X), atol=1e-5)


def test_bounds_hold_where_the_logarithm_is_as_inexact_as_a_tpu_s():
    kernel, exact = np.random.default_rng(0).normal(size=(3, 3, 2, 2)).astype(np.float32), (jnp.log, jnp.log1p)

    def results():
        net = jb.trace(lambda w, x: x @ w, W, X)

        @jax.jit
        def bounds(w):
            sample = jb.observe(net, w, X, np.where(np.arange(100) < 10, 0, Y))
            return jb.bounds.holdout(net, w, sample), jb.bounds.spectral_margin(net, w, sample, margin=1)

        found = bounds(50 * W)
        return np.array([*(b.log_gap for b in found), np.log(jb.linalg.conv_norm_upper(50 * kernel, (8, 8)))])

    def inexact(off):
        jax.clear_caches()
        with mock.patch.multiple(jnp, log=lambda x: exact[0](x) * off, log1p=lambda x: exact[1](x) * off):
            return results()

    truth, found = results(), np.stack([inexact(1 + sign * 4030 * 2.0**-23) for sign in (-1, 1)])
    jax.clear_caches()
    assert (found >= truth).all()
    assert (found <= truth + 0.5).all()
