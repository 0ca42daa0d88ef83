"""Ordinary slips that would give a false certificate, and the honest uses that look like them."""

import functools
import warnings

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from scipy.stats import beta

import jaxbounds as jb
from jaxbounds import bounds, compression, training
from tests.nets import each_way, known, lenient, mlp, random_params

N = 400
SEEN = "reference equals the weights"


def linear(params, x):
    return x @ params["w"]


@functools.cache
def memorized(seed=0):
    """Least squares fits 400 random labels in 500 dimensions exactly. The true error is 0.5."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(N, 500)).astype(np.float32) / 22, rng.integers(2, size=N)
    params = {"w": np.linalg.lstsq(x, 100 * np.eye(2)[y])[0].astype(np.float32)}
    return jb.trace(linear, params, x), params, x, y


def fresh(n, seed=100):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 500)).astype(np.float32) / 22, rng.integers(2, size=n)


def table_of(net, checkpoints, columns=("bounds.holdout",), **options):
    return jb.evaluate(net, checkpoints, columns=list(columns), progress=False, **options)


def posterior_at(params):
    return {"mean": params, "scale": jax.tree.map(lambda w: np.full_like(w, 1e-2), params)}


@pytest.mark.parametrize("part", [slice(None), slice(50), slice(None, None, -3), "mixed", "float64", "float16"])
def test_test_data_that_was_trained_on_gives_no_held_out_bound(part):
    net, params, x, y = memorized()
    others = {"mixed": [np.concatenate(p) for p in zip((x[:30], y[:30]), fresh(300), strict=True)]}
    others["float64"] = x.astype(np.float64), y
    others["float16"] = x.astype(np.float16), y
    test = tuple(others[part]) if isinstance(part, str) else (x[part], y[part])
    with pytest.warns(UserWarning, match="test inputs are training inputs too"):
        table = table_of(net, params, train=(x, y), test=test)
    assert "bounds.holdout" not in table and "training inputs too" in table.attrs["skipped"]["bounds.holdout"]


def test_repeats_in_the_training_set_hide_no_shared_inputs():
    marks = np.arange(1, 801, 2, dtype=np.uint32)
    resampled = np.random.default_rng(0).choice(marks, N)
    assert jb.margins.shared_examples(np.tile(marks, 2), marks[:100]) == 100
    assert jb.margins.shared_examples(resampled, resampled[:40]) == 40


@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(0, 2**16), st.sampled_from([30, 400, 2000]))
def test_discrete_data_may_repeat_between_the_sets(bits, seed, examples):
    rng, params = np.random.default_rng(seed), {"w": np.float32([[0, 1]] + [[0, 0]] * 11)}
    x = np.float32(np.where(rng.random((N + examples, 12)) < 0.3, 1, -1) * (np.arange(12) < bits))
    marks = jb.margins.marks_of(x)
    assert len(set(marks)) == len(np.unique(x, axis=0))
    assert jb.margins.shared_examples(marks[:N], marks[N:]) == 0
    assert jb.margins.shared_examples(marks[:N], marks[:N]) == N
    if seed % 8 == 0:
        y = (x[:, 0] > 0).astype(int)
        with warnings.catch_warnings(action="ignore"):
            table = table_of(jb.trace(linear, params, x), params, train=(x[:N], y[:N]), test=(x[N:], y[N:]))
        assert table["bounds.holdout"][0] == pytest.approx(beta.ppf(0.95, 1, examples))


def test_disagreement_needs_inputs_that_are_new():
    net, params, x, y = memorized()
    data = compression.encode(net, params, step=8.0)
    certificate, decoded = bounds.compression(net, data, x, y, delta=0.025), compression.decode(net, data)
    by_norms = jax.jit(lambda p: bounds.spectral_margin(net, p, jb.observe(net, p, x, y), delta=0.025))(decoded)
    for each in (certificate, by_norms):
        with pytest.raises(ValueError, match="on which the surrogate was certified"):
            bounds.disagreement(net, params, decoded, each, x[::4])
        assert bounds.disagreement(net, params, decoded, each, fresh(100)[0]).status == 0
    with pytest.warns(UserWarning, match="unlabelled inputs are training inputs"):
        assert "measures.disagreement" not in table_of(net, [params] * 2, ["measures"], train=(x, y), unlabelled=x)


def _certificates(net, params, x, y, reference, **trust):
    sample = jb.observe(net, params, x, y)
    zeros = compression.encode(net, reference, step=1.0, reference=reference)
    return [
        lambda: bounds.spectral_margin(net, params, sample, reference=reference, **trust),
        lambda: bounds.rank_sparse(net, params, sample, reference=reference, **trust),
        lambda: bounds.compression(net, zeros, x, y, reference=reference, **trust),
        lambda: compression.compress(net, params, x, y, reference=reference, trials=2, progress=False, **trust).bound,
        lambda: bounds.pac_bayes(net, posterior_at(params), x, y, reference=reference, draws=200, **trust),
    ]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_weights_that_know_the_labels_are_their_own_reference_only_if_vouched_for(dtype):
    net, params, x, y = memorized()
    copy = {"w": params["w"].astype(dtype)}
    for certificate in _certificates(net, params, x, y, copy):
        with pytest.raises(ValueError, match=SEEN):
            certificate()
    assert all(
        certificate().status == 0 for certificate in _certificates(net, params, x, y, copy, trust_reference=True)
    )


def test_rare_labels_and_a_column_with_its_own_reference():
    net, _, x, _ = memorized()
    y = (np.arange(N) < 18).astype(int)
    params = {"w": np.linalg.lstsq(x, 100 * np.eye(2)[y])[0].astype(np.float32)}
    for certificate in _certificates(net, params, x, y, params):
        with pytest.raises(ValueError, match=SEEN):
            certificate()
    column = {"bounds.own": functools.partial(bounds.spectral_margin, reference=params)}
    row = table_of(net, params, [column], train=(x, y)).iloc[0]
    assert SEEN in row["status"] and np.isnan(row["bounds.own"])


def test_a_frozen_layer_is_its_own_reference():
    _, trained, x, y = memorized()
    params, start = {"scale": np.float32([[1.0, 1e-9], [1e-9, 1.0]])}, {"scale": np.eye(2, dtype=np.float32) - 1e-6}
    net = jb.trace(lambda p, x: jax.nn.relu(x @ trained["w"]) @ p["scale"], params, x)
    x, y = np.tile(x, (10, 1)), np.tile(y, 10)
    arguments = net, params, jb.observe(net, params, x, y)
    with pytest.raises(ValueError, match="frozen layers"):
        bounds.spectral_margin(*arguments, reference=start)
    assert bounds.spectral_margin(*arguments, reference=start, trust_reference=True).value < 0.5


def test_untrained_weights_may_be_their_own_reference():
    net, _, x, y = memorized()
    params = {"w": np.random.default_rng(5).normal(size=(500, 2)).astype(np.float32)}
    assert all(certificate().value > 0.5 for certificate in _certificates(net, params, x, y, params))


@each_way
def test_a_bound_of_ones_own_has_the_same_door(way):
    @jb.extend.formula
    def own(weights, sample: jb.Sample, *, delta: jb.extend.Delta = 0.05, start: jb.extend.Reference = None):
        return jb.extend.bound(sample.error, weights.minus(start).log_norms_21.sum())

    net, params, x, y = memorized()
    sample = jb.observe(net, params, x, y)
    assert way(own, net, params, sample, start=params, trust_reference=True).status == 0
    if way is known:
        with pytest.raises(ValueError, match=SEEN):
            own(net, params, sample, start=params)
    else:
        found = way(own, net, params, sample, start=params)
        assert found.status == jb.Status.SEEN_REFERENCE and np.isnan(found.value)


def test_a_copy_of_an_nnx_view_is_known_by_its_values():
    _, params, x, y = memorized()
    model = nnx.Linear(500, 2, use_bias=False, rngs=nnx.Rngs(0))
    net, initial = jb.trace(model, nnx.state(model), x), nnx.state(model)
    assert bounds.spectral_margin(net, initial, jb.observe(net, initial, x, y), reference=initial).vacuous
    model.kernel[...] = jnp.asarray(params["w"])
    trained = nnx.state(model)
    with pytest.raises(ValueError, match=SEEN):
        bounds.spectral_margin(net, trained, jb.observe(net, trained, x, y), reference=jax.tree.map(jnp.copy, initial))


def test_a_regression_net_is_not_its_own_reference_either():
    _, params, x, _ = memorized()
    params = {"w": params["w"][:, :1] / 100}
    net, y = jb.trace(linear, params, x), (x @ params["w"])[:, 0]
    options = {"loss": lambda out, t: jnp.minimum(abs(out[:, 0] - t), 1), "loss_range": (0, 1), "reference": params}
    zeros = compression.encode(net, params, step=1.0, reference=params)
    with pytest.raises(ValueError, match=SEEN):
        bounds.compression(net, zeros, x, y, **options)
    assert bounds.compression(net, zeros, x, y[::-1], **options).value > 0.4


def test_a_table_empties_every_row_that_rests_on_such_a_reference(tmp_path):
    net, params, x, y = memorized()
    near, start = {"w": params["w"] + np.float32(1e-2)}, {"w": np.random.default_rng(5).normal(size=(500, 2))}
    for run, steps in {"honest": [start, params], "slip": [params, near]}.items():
        (tmp_path / run).mkdir()
        for step, tree in enumerate(steps):
            np.savez(tmp_path / run / f"step_{step}.npz", **tree)
    options = {"train": (x, y), "columns": ["bounds.spectral_margin", "measures.distance"]}
    for _ in ("computed", "resumed"):
        with pytest.warns(UserWarning, match="for 2 of the 4 checkpoints"):
            table = table_of(net, tmp_path, reference="initial", output=tmp_path / "table.csv", **options)
        assert table["bounds.spectral_margin"].isna().tolist() == [False, False, True, True]
        assert (table["status"] == "ok").all() and table.equals(jb.read_table(tmp_path / "table.csv"))
    with pytest.warns(UserWarning, match=SEEN):
        table = table_of(net, [near, params], reference=params, **options)
    assert "bounds.spectral_margin" not in table and SEEN in table.attrs["skipped"]["bounds.spectral_margin"]
    assert table_of(net, [params], reference=params, trust_reference=True, **options)["bounds.spectral_margin"][0] < 1


def test_a_prior_that_was_learned_on_other_examples_needs_no_option():
    (x, y), model = jb.datasets.digits().train, jb.models.MLP(())
    prior = training.train(model, optax.adam(1e-2), x[:650], y[:650], steps=100).params
    net = jb.trace(model, prior, x)
    posterior = training.train_posterior(net, prior, x[650:], y[650:], steps=50, progress=False)
    assert bounds.pac_bayes(net, posterior, x[650:], y[650:], reference=prior, draws=500).value < 0.5


@settings(max_examples=8)
@given(st.integers(1, 2**16), st.integers(20, N))
def test_no_array_in_two_roles_certifies_random_labels(seed, part):
    net, params, x, y = memorized(seed)
    # Half-way to a fit, the training error is well above 0.
    params = {"w": x.T @ np.eye(2, dtype=np.float32)[y] * 50} if seed % 2 else params
    zeros, surrogate = compression.encode(net, params, step=1.0, reference=params), {"w": params["w"] + 0}
    vouched = bounds.compression(net, zeros, x, y, reference=params, delta=0.025, trust_reference=True)
    values = []
    for call in [
        *_certificates(net, params, x, y, params),
        lambda: bounds.disagreement(net, params, surrogate, vouched, x[:part]),
    ]:
        try:
            values.append(float(call()))
        except ValueError as error:
            assert SEEN in str(error) or "was certified" in str(error)
    with pytest.warns(UserWarning):
        table = table_of(net, params, ["bounds"], train=(x, y), test=(x[:part], y[:part]), reference=params)
    assert not (np.array([*values, *table.filter(like="bounds.").iloc[0]], float) < 0.5).any()


def test_copied_rows_are_warned_of():
    net, _, x, y = memorized()
    params, tiled = (
        {"w": x[:20].T @ np.eye(2, dtype=np.float32)[y[:20]]},
        (np.tile(x[:20], (200, 1)), np.tile(y[:20], 200)),
    )
    for certificate in (
        lambda: bounds.compression(net, compression.encode(net, params, step=0.25), *tiled),
        lambda: bounds.holdout(net, params, jb.observe(net, params, *tiled)),
        lambda: table_of(net, params, test=tiled),
    ):
        with pytest.warns(UserWarning, match="4,000 examples hold only 20 different inputs"):
            certificate()
    with warnings.catch_warnings(action="error"):
        bounds.holdout(net, params, jb.observe(net, params, *fresh(200)))


def test_bounds_rest_on_the_proved_norms():
    params, x = random_params(0, (300, 200, 3)), np.ones((1, 300), np.float32)
    net, proved = jb.trace(mlp, params, x), jb.linalg.spectral_norm_upper(params[0]["w"], proved=True)
    assert jax.jit(lambda p: jb.spectral_norms(net, p, upper=True))(params)[0] == pytest.approx(float(proved), rel=1e-6)
    truth = np.linalg.norm(np.float64(params[0]["w"]), 2)
    assert truth <= jb.spectral_norms(net, params, upper=True)[0] <= truth * (1 + 2e-4)


@pytest.mark.parametrize("held", ["closed over", "behind stop_gradient"])
def test_a_frozen_encoder_with_batch_norm_is_certified_for_its_head_alone(held):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1000)
    x = np.float32(rng.normal(size=(1000, 6)) + 2 * y[:, None])
    encoder = {"w": np.float32(rng.normal(size=(6, 40))), "mean": np.float32(rng.normal(size=(1, 40)))}
    encoder["var"] = np.float32(5 + rng.random((1, 40)))

    def model(params, x):
        own = params.get("encoder", encoder)
        features = jax.nn.relu((x @ own["w"] - own["mean"]) * jax.lax.rsqrt(own["var"] + 1e-5))
        return jax.lax.stop_gradient(features) @ params["head"]

    initial = {"head": np.float32(rng.normal(size=(40, 2)) / 6)} | (
        {} if held == "closed over" else {"encoder": encoder}
    )
    with pytest.raises(jb.UnsupportedError, match="trust_constants=True"):
        training.certify(model, x, y, initial=initial, steps=5, progress=False)
    found = training.certify(model, x, y, initial=initial, steps=400, trust_constants=True, progress=False)
    with lenient():
        errors = int((model(found.params, x).argmax(1) != y).sum())
    assert found.bound.terms["errors"] == errors and found.bound.terms["bits"] < 200 and found.bound.value < 0.3
