import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import jaxbounds as jb
from jaxbounds.compression import compress, decode, encode

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 12)).astype(np.float32)
PARAMS = {"w": RNG.normal(size=(12, 3)).astype(np.float32), "b": np.array([0.3, -0.6, 0], np.float32)}
Y = (X @ PARAMS["w"] + PARAMS["b"]).argmax(1)


def linear(p, x):
    return x @ p["w"] + p["b"][None]


@pytest.fixture(scope="module")
def net():
    return jb.trace(linear, PARAMS, X)


def test_decoding_gives_the_rounded_difference_from_the_reference(net):
    reference = {"w": np.full((12, 3), 0.1, np.float32), "b": np.ones(3, np.float32)}
    steps = {"w": 0.25, "b": 0.5}
    decoded = decode(net, encode(net, PARAMS, step=steps, reference=reference), reference=reference)
    for name, step in steps.items():
        expected = reference[name] + step * np.rint((PARAMS[name] - reference[name]) / step)
        np.testing.assert_array_equal(decoded[name], expected)


def test_factors_approach_the_truncated_svd(net):
    u, s, vt = np.linalg.svd(PARAMS["w"].astype(np.float64), full_matrices=False)
    decoded = decode(net, encode(net, PARAMS, step=1e-6, rank={"w": 2}))
    np.testing.assert_allclose(decoded["w"], u[:, :2] * s[:2] @ vt[:2], atol=5e-3)


def test_bound_charges_every_byte_and_the_candidates(net):
    data = encode(net, PARAMS, step=0.5)
    bound = jb.bounds.compression(net, data, X, Y, delta=0.01, candidates=2**70 + 1)
    logits = linear({name: np.rint(2 * leaf.astype(np.float64)) / 2 for name, leaf in PARAMS.items()}, X)
    errors, bits = int((logits.argmax(1) != Y).sum()), 8 * len(data) + 71
    assert (bound.terms["errors"], bound.terms["bits"]) == (errors, bits)
    log_tail = stats.binom.logcdf(errors, len(X), float(bound.value) * np.array([1, 1 - 3e-7]))
    assert log_tail[0] <= math.log(0.01) - bits * math.log(2) < log_tail[1]
    assert not bound.vacuous
    assert "bounds.compression = 0." in str(bound)


def test_ties_are_errors_and_bad_labels_are_flagged(net):
    zeros = encode(net, PARAMS, step=100)
    tied = jb.bounds.compression(net, zeros, X, 0 * Y)
    assert (tied.terms["errors"], tied.value, tied.vacuous) == (len(X), 1, True)
    flagged = jb.bounds.compression(net, zeros, X, Y + 1)
    assert (flagged.status, bool(np.isnan(flagged.value)), flagged.vacuous) == (jb.Status.BAD_LABEL, True, True)


def test_search_is_as_good_as_any_one_step(net):
    data, decoded, bound = compress(net, PARAMS, X, Y)
    assert bound.terms["errors"] == (np.asarray(linear(decoded, X)).argmax(1) != Y).sum()
    assert bound.terms["bits"] == 8 * len(data)
    plain = [jb.bounds.compression(net, encode(net, PARAMS, step=2.0**-k), X, Y).value for k in range(6)]
    assert bound.value <= min(plain) + 0.003  # the search does not see how the last byte is filled


def test_a_search_shows_its_progress_and_prints_without_its_weights(net, capsys):
    found = compress(net, PARAMS, X, Y, trials=3)
    assert "3/3" in capsys.readouterr().err
    assert repr(found).splitlines()[1:] == repr(found.bound).splitlines()
    assert compress(net, PARAMS, X, Y, trials=3, progress=False).data == found.data
    assert not capsys.readouterr().err


def test_search_finds_a_low_rank_and_keeps_an_exact_grid():
    rng = np.random.default_rng(1)
    params = {"w": (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))).astype(np.float32)}
    x = rng.normal(size=(3000, 40)).astype(np.float32)
    net = jb.trace(lambda p, x: x @ p["w"], params, x)
    found = compress(net, params, x, (x @ params["w"]).argmax(1))
    assert np.linalg.matrix_rank(found.params["w"], 1e-4) == 2
    assert found.bound.value < 0.4

    ternary = {"w": 0.375 * rng.integers(-1, 2, (40, 30)).astype(np.float32)}
    found = compress(net, ternary, x, (x @ ternary["w"]).argmax(1), trials=1)
    np.testing.assert_array_equal(found.params["w"], ternary["w"])


class Normed(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense, self.drop = nnx.Linear(12, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs, deterministic=True)
        self.norm = nnx.BatchNorm(3, rngs=rngs, use_running_average=True)

    def __call__(self, x):
        return self.drop(self.norm(self.dense(x)))


def test_batch_statistics_are_in_the_bytes_or_refused():
    model = Normed()
    state = jax.tree.map(lambda leaf: leaf + 1 if leaf.dtype == jnp.float32 else leaf, nnx.state(model))
    net = jb.trace(model, state, X)
    decoded = decode(net, encode(net, state, step=0.25))
    assert nnx.to_pure_dict(decoded)["norm"]["var"].tolist() == [2, 2, 2]
    np.testing.assert_allclose(nnx.merge(nnx.graphdef(model), decoded)(X[:4]), net.apply(decoded, X[:4]), atol=1e-5)

    linen = nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=True)])
    variables = linen.init(jax.random.key(0), X[:1])
    partial = [
        (model, nnx.state(model, nnx.Param)),
        (model, nnx.state(model, nnx.Not(nnx.PathContains("bias")))),
        (lambda p, x: linen.apply({**variables, "params": p}, x), variables["params"]),
    ]
    for function, params in partial:
        net = jb.trace(function, params, X)
        with pytest.raises(jb.UnsupportedError, match="module state"):
            jb.bounds.compression(net, encode(net, params, step=1), X, Y, trust_constants=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda p, x: linear(p, jnp.tanh(x @ X[:12])),
        lambda p, x: x @ (p["w"] + PARAMS["w"]) + p["b"],
        lambda p, x: linear(p, x) + PARAMS["b"],
        lambda p, x: linear(p, x - X[0]),
        lambda p, x: linear(p, x * X[0]),
        lambda p, x: x @ jnp.where(PARAMS["w"] > 0, p["w"], 0) + p["b"],
        lambda p, x: linear(p, jnp.maximum(x, X[0])),
    ],
)
def test_closed_over_arrays_need_the_users_word(function):
    net = jb.trace(function, PARAMS, X)
    with pytest.raises(jb.UnsupportedError, match="trust_constants=True"):
        compress(net, PARAMS, X, Y)


def test_unread_leaves_carry_nothing():
    params = {**PARAMS, "spare": np.ones(5, np.float32)}
    net = jb.trace(linear, params, X)
    assert decode(net, encode(net, params, step=1))["spare"].tolist() == [0] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: encode(net, PARAMS, step=0), "positive number"),
        (lambda net: encode(net, PARAMS, step={"w": 1}), "for 'b' it is None"),
        (lambda net: encode(net, PARAMS, step=1, rank={"v": 1}), "rank names v"),
        (lambda net: encode(net, PARAMS, step=1, rank=0), "rank must"),
        (lambda net: encode(net, PARAMS, step=1e-9), "too fine"),
        (lambda net: encode(net, {**PARAMS, "b": np.full(3, np.nan)}, step=1), "NaN or infinity"),
        (lambda net: encode(net, PARAMS, step=1, reference="identity"), "parameter tree"),
        (lambda net: jax.jit(lambda p: encode(net, p, step=1))(PARAMS), "outside jit"),
        (lambda net: jb.bounds.compression(net, PARAMS, X, Y), "must be the bytes"),
        (lambda net: jb.bounds.compression(net, b"", X, Y), "cut off"),
        (lambda net: jb.bounds.compression(net, b"", X, Y, delta=1), "delta"),
        (lambda net: jb.bounds.compression(net, b"", X, Y, candidates=0.5), "candidates"),
        (lambda net: compress(net, PARAMS, X, Y, trials=0), "trials"),
    ],
)
def test_mistakes_are_named(net, call, message):
    with pytest.raises(ValueError, match=message):
        call(net)


def test_chunks_of_host_data_count_each_example_once(net):
    data, wrong = encode(net, PARAMS, step=2.0**-12), (Y + 1) % 3
    for x in (X, jnp.asarray(X)):
        assert jb.bounds.compression(net, data, x, wrong, batch_size=430).terms["errors"] == len(X)
    spoiled = np.concatenate([X[:-1], np.full((1, 12), np.nan, np.float32)])
    assert jb.bounds.compression(net, data, spoiled, Y, batch_size=430).status == jb.Status.NONFINITE_OUTPUTS
