"""The correlated posterior, against draws of the whole weight matrix."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import rel_entr

import jaxbounds as jb
from tests.nets import lenient

OPTIONS = {"method": "pac_bayes", "progress": False}


@pytest.fixture(autouse=True)
def _usual_promotion():
    with lenient():
        yield


def blobs(n, classes, size, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=n)
    return (np.eye(classes, size)[labels] + noise * rng.normal(size=(n, size)) + 0.2).astype(np.float32), labels


def whole_covariance(posterior):
    classes = posterior["mean"].shape[1]
    turn, factor = np.kron(np.eye(classes), np.float64(posterior["directions"])), np.float64(posterior["factor"])
    return np.eye(len(turn)) + turn @ (factor @ factor.T - np.eye(len(factor))) @ turn.T


def drawn_error(posterior, x, y):
    x, mean = np.c_[x, np.full(len(x), 2.0 ** posterior["constant"])], posterior["mean"].T
    weights = np.random.default_rng(1).multivariate_normal(mean.ravel(), whole_covariance(posterior), 2000)
    return np.mean([((x @ each.reshape(mean.shape).T).argmax(1) != y).mean() for each in weights])


def inverted(q, nats):
    return brentq(lambda p: rel_entr(q, p) + rel_entr(1 - q, 1 - p) - nats, q, 1 - 1e-12)


@pytest.mark.parametrize(("logits", "correlated"), [(10, 90), (3, 4500), (1, 4500)])
def test_the_certificate_is_that_of_the_whole_gaussian(monkeypatch, tmp_path, logits, correlated):
    monkeypatch.setattr("jaxbounds.training._readout._MOST_CORRELATED", correlated)
    x, y = blobs(1500, max(2, logits), 14)
    found = jb.training.certify(nn.Dense(logits), x, y, candidates=4, **OPTIONS)
    posterior, bound, covariance = found.posterior, found.bound.check(), whole_covariance(found.posterior)
    kl = (
        (posterior["mean"] ** 2).sum() + np.trace(covariance) - len(covariance) - np.linalg.slogdet(covariance)[1]
    ) / 2
    assert bound.terms["kl"] == pytest.approx(kl, rel=1e-3)
    assert bound.empirical_risk == pytest.approx(drawn_error(posterior, x, y), abs=0.004)
    power = abs(posterior["constant"])
    nats = kl + math.log(4 * 1.5 * (power + 1) * (power + 2) * 4 * math.sqrt(1500) / 0.05)
    training = inverted(float(bound.empirical_risk), math.log(2048 / 0.05) / (1500 * 400))
    assert bound.value == pytest.approx(inverted(training, nats / 1500), rel=1e-3)
    assert drawn_error(posterior, *blobs(2000, max(2, logits), 14, seed=3)) < bound.value < 0.4
    assert (jb.margin(nn.Dense(logits).apply(found.params, x), y) <= 0).mean() < bound.empirical_risk + 0.005

    np.savez(tmp_path / "posterior.npz", **posterior)
    saved = jb.checkpoints.load(tmp_path / "posterior.npz")
    assert jb.bounds.pac_bayes(found.net, saved, x, y, candidates=4).value == bound.value
    kept = jb.training.certify(nn.Dense(logits), x, y, initial=found.params, steps=0, candidates=4, **OPTIONS)
    assert kept.bound.value == pytest.approx(float(bound.value), abs=0.02)


def test_many_classes_and_more_features_than_examples(monkeypatch):
    monkeypatch.setattr("jaxbounds.training._readout._MOST_CORRELATED", 400)
    assert jb.training.certify(nn.Dense(40), *blobs(2000, 40, 40, noise=0.05), **OPTIONS).bound.value < 0.6
    x, y = blobs(100, 2, 300, noise=0.02)
    assert jb.training.certify(nn.Dense(2), 1e4 * (x - 0.2), y, **OPTIONS).bound.value < 0.3


def test_random_labels_are_not_certified():
    x, y = blobs(200, 2, 250)
    assert jb.training.certify(nn.Dense(2), x, np.random.default_rng(5).permutation(y), **OPTIONS).bound.value > 0.5


@pytest.mark.parametrize("options", [OPTIONS, {"steps": 300, "progress": False}])
def test_a_head_on_a_frozen_encoder(options):
    model, (x, y) = nn.Sequential([nn.Dense(12), nn.tanh, nn.Dense(3)]), blobs(800, 3, 6, noise=0.1)
    initial = model.init(jax.random.key(1), x)
    with pytest.raises(jb.UnsupportedError, match="trust_constants"):
        jb.training.certify(model, x, y, initial=initial, layers="layers_2", **options)
    found = jb.training.certify(model, x, y, initial=initial, layers="layers_2", trust_constants=True, **options)
    jax.tree.map(np.testing.assert_array_equal, found.params["params"]["layers_0"], initial["params"]["layers_0"])
    assert (model.apply(found.params, x).argmax(1) != y).mean() < found.bound.value < 0.4
    with pytest.raises(jb.UnsupportedError, match="last dense layer alone"):
        jb.training.certify(model, x, y, layers="layers_0", trust_constants=True, **OPTIONS)
