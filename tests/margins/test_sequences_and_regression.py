import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxbounds as jb

RNG = np.random.default_rng(0)
W = np.eye(3, dtype=np.float32)
# 500 sequences with 1 error of 2 counted, 500 with none of 4, and 7 with nothing counted.
TOKENS = np.tile([0, 1, 2, 0], (1007, 1))
LABELS = np.repeat([[0, 2, -100, -100], [0, 1, 2, 0], [-100] * 4], [500, 500, 7], 0)
RIGHT, WRONG = math.log(1 + 2 / math.e), math.log(2 + math.e)


def language_model():
    return jb.trace(lambda w, tokens: w[tokens], W, TOKENS)


def test_the_sequence_is_the_draw():
    sample = jb.observe(language_model(), W, TOKENS, LABELS).check()
    assert (sample.draws, sample.margins.shape) == (1000, (1007, 4))
    assert sample.error == pytest.approx(0.25)
    assert sample.loss == pytest.approx(0.75 * RIGHT + 0.25 * WRONG)
    assert 0.284471 <= jb.bounds.holdout(language_model(), W, sample).value <= 0.28452
    line = jb.plot.margin_distributions(sample, cumulative=True, ax=Figure().subplots()).lines[0]
    assert len(line.get_xdata()) == 3001


def test_sequences_in_a_table():
    batches = [{"input_ids": TOKENS[rows], "labels": LABELS[rows]} for rows in (slice(600), slice(600, None))]
    row = jb.evaluate(language_model(), [W], train=(TOKENS, LABELS), test=batches, progress=False).iloc[0]
    assert (row.status, row.train_error, row.test_error) == ("ok", 0.25, 0.25)
    assert row.test_loss == pytest.approx(0.75 * RIGHT + 0.25 * WRONG)
    assert row["bounds.holdout"] == pytest.approx(0.284471, abs=1e-6)


def test_a_compressed_language_model():
    found = jb.compression.compress(language_model(), W, TOKENS, LABELS)
    bound = jb.bounds.compression(language_model(), found.data, TOKENS, LABELS)
    assert bound.empirical_risk == pytest.approx(0.25)
    assert bound.value >= jb.bounds.kl_upper(0.25, (8 * len(found.data) * math.log(2) + math.log(20)) / 1000)


@pytest.mark.parametrize("label", [-100, 3, -1])
def test_nothing_counted_or_no_class(label):
    assert jb.observe(language_model(), W, TOKENS, np.full_like(LABELS, label)).status == jb.Status.BAD_LABEL


def test_labels_of_another_length():
    with pytest.raises(ValueError, match="labels have shape"):
        jb.observe(language_model(), W, TOKENS, LABELS[:, 1:])


def test_a_margin_bound_refuses_sequences():
    x = W[TOKENS]
    net = jb.trace(lambda w, x: x @ w, W, x)
    with pytest.raises(jb.UnsupportedError, match="sequences"):
        jb.bounds.spectral_margin(net, W, jb.observe(net, W, x, LABELS))


X = RNG.uniform(-1, 1, (400, 3)).astype(np.float32)
V = np.float32([[1], [2], [-2]])
TARGETS = (X @ V + RNG.uniform(-1, 1, (400, 1))).astype(np.float32)[:, 0]


def absolute(outputs, targets):
    return jnp.abs(outputs[:, 0] - targets)


def regressor():
    return jb.trace(lambda v, x: x @ v, V, X)


def test_regression():
    net, losses = regressor(), np.abs(np.float64(X) @ V[:, 0] - TARGETS)
    sample = jb.observe(net, V, X, TARGETS, loss=absolute, gains=True).check()
    assert_allclose(sample.losses, losses, atol=1e-6)
    rate = np.linalg.norm(X) * 3 / 400
    assert jb.rates.spectral_margin(net, V, sample, margin=1).value == pytest.approx(rate, rel=1e-4)
    assert jb.rates.spectral_margin(net, V, sample, measured=True).value == pytest.approx(rate, rel=1e-4)
    limit = 12 * jb.bounds.kl_upper(losses.mean() / 12, math.log(20) / 400)
    assert limit <= jb.bounds.holdout(net, V, sample, loss_range=(0, 12)).value <= limit * 1.001
    assert jb.bounds.holdout(net, V, sample, loss_range=(0, 0.5)).status == jb.Status.BAD_OPTION
    with pytest.raises(jb.UnsupportedError, match="loss_range"):
        jb.bounds.holdout(net, V, sample)


def test_a_loss_that_broadcasts_is_refused():
    with pytest.raises(ValueError, match="one number for each example"):
        jb.observe(regressor(), V, X, TARGETS, loss=lambda outputs, targets: (outputs - targets) ** 2)


def test_a_loss_that_mixes_examples_is_refused():
    with pytest.raises(ValueError, match="others in its batch"):
        jb.observe(
            regressor(), V, X, TARGETS, loss=lambda outputs, targets: absolute(outputs, targets) / targets.mean()
        )


def test_a_loss_whose_variable_has_changed():
    weight = 1.0

    def weighted(outputs, targets):
        return weight * absolute(outputs, targets)

    before = float(jb.observe(regressor(), V, X, TARGETS, loss=weighted).loss)
    weight = 10.0
    assert jb.observe(regressor(), V, X, TARGETS, loss=weighted).loss == pytest.approx(10 * before)


def test_one_logit_at_each_position_is_ambiguous():
    with pytest.raises(ValueError, match="two logits each"):
        jb.observe(jb.trace(lambda v, tokens: v[tokens], V, TOKENS), V, TOKENS, TOKENS == 1)


def test_regression_is_ranked_by_the_gap_in_loss():
    checkpoints = [scale * V for scale in (2, 3, 4, 5)]
    options = {"train": (X / 2, TARGETS / 2), "test": (X, TARGETS), "loss": absolute, "progress": False}
    table = jb.evaluate(regressor(), checkpoints, **options)
    assert set(table.status) == {"ok"}
    assert_allclose(table.test_loss, [np.abs(X @ v[:, 0] - TARGETS).mean() for v in checkpoints], rtol=1e-5)
    scores = jb.rank_measures(table)
    assert scores.tau["measures.lipschitz"] == 1
    assert "test_loss" not in scores.index


def test_the_gap_of_a_classifier_may_be_that_in_loss():
    table = pd.DataFrame(
        {"train_error": 0, "test_error": [0.1, 0.2], "train_loss": 0, "test_loss": [2, 1], "a": [1, 2]}
    )
    assert [jb.rank_measures(table, gap=gap).tau["a"] for gap in (None, "loss")] == [1, -1]


def test_measures_need_no_data():
    table = jb.evaluate(regressor(), [V], progress=False)
    assert (table.status[0], table["measures.lipschitz"][0]) == ("ok", pytest.approx(3))
    assert "train=" in table.attrs["skipped"]["rates.spectral_margin"]
