"""`pac_bayes` and `disagreement`, on a rule whose true error is known in closed form."""

import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import serialization
from scipy.optimize import brentq
from scipy.special import rel_entr
from scipy.stats import beta, norm

import jaxbounds as jb
from tests.nets import lenient

RNG = np.random.default_rng(0)
DIMENSION = 40
ZERO = np.zeros((DIMENSION, 1), np.float32)


@pytest.fixture(scope="module")
def net():
    return jb.trace(lambda w, x: x @ w, ZERO, ZERO.T)


def draw(n):
    """An input is a basis vector, and its label is 1 with probability 0.8."""
    return np.eye(DIMENSION, dtype=np.float32)[RNG.integers(DIMENSION, size=n)], RNG.random(n) < 0.8


def true_error(chance_of_one):
    return np.mean(0.8 * (1 - chance_of_one) + 0.2 * chance_of_one)


def kl_upper(q, c):
    return brentq(lambda p: rel_entr(q, p) + rel_entr(1 - q, 1 - p) - c, q, 1 - 1e-12, xtol=1e-14)


def test_every_term_by_hand(net):
    (x, y), posterior = draw(5000), {"mean": ZERO + 1, "scale": ZERO + 0.5}
    bound = jb.bounds.pac_bayes(net, posterior, x, y, prior_scale=2, candidates=4, attempts=3, draws=4000)
    kl = DIMENSION * (math.log(4) + 1.25 / 8 - 0.5)
    assert bound.terms["kl"] == pytest.approx(kl, rel=1e-6)
    assert bound.empirical_risk == pytest.approx(np.where(y, norm.cdf(-2), norm.cdf(2)).mean(), abs=0.006)
    training = kl_upper(float(bound.empirical_risk), math.log(6 / 0.05) / 4000)
    assert bound.value == pytest.approx(kl_upper(training, (kl + math.log(8 * 4 * 5000**0.5 / 0.05)) / 5000), rel=1e-5)
    chosen = jb.bounds.pac_bayes(net, posterior, x, y, draws=4000)
    assert chosen.terms["kl"] == pytest.approx(DIMENSION * (math.log(2) + 1.25 / 2 - 0.5), rel=1e-6)
    assert chosen.terms["choices"] == pytest.approx(math.log(2 * 1.5 * 1 * 2))


def test_coverage(net):
    held = naive = 0
    for _ in range(40):
        x, y = draw(200)
        mean = np.float32(np.sign(x.T @ (2.0 * y - 1)))[:, None]
        bound = jb.bounds.pac_bayes(net, {"mean": mean, "scale": ZERO + 0.4}, x, y, draws=4000)
        truth = true_error(norm.cdf(mean / 0.4))
        held += truth <= float(bound.value) < 0.8
        naive += truth <= float(bound.terms["training_error_limit"])
    assert held == 40
    assert naive < 30, "without the divergence's term the simulation must see failures"


def test_a_posterior_that_cannot_be_certified(net):
    x, y = draw(100)
    with pytest.raises(ValueError, match="divergence infinite"):
        jb.bounds.pac_bayes(net, {"mean": ZERO + 1, "scale": ZERO}, x, y)
    with pytest.raises(ValueError, match="at least 1e-30"):
        jb.bounds.pac_bayes(net, {"mean": ZERO, "scale": ZERO + 1e-37}, x, y)
    assert jb.bounds.pac_bayes(net, {"mean": ZERO, "scale": ZERO + np.nan}, x, y).status == jb.Status.NONFINITE_WEIGHTS
    assert jb.bounds.pac_bayes(net, {"mean": ZERO, "scale": ZERO + 1}, x, y + 2).status == jb.Status.BAD_LABEL


def test_a_trained_posterior_is_saved_and_checked_again(tmp_path):
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(True), nn.relu, nn.Dense(2)])
    x = RNG.standard_normal((4000, 3), np.float32)
    y, start = x[:, 0] > 0, lenient()(model.init)(jax.random.key(0), x)
    net = jb.trace(model, start, x)
    posterior = jb.training.train_posterior(net, start, x, y, steps=600, progress=False)
    bound = jb.bounds.pac_bayes(net, posterior, x, y, reference=start, draws=2000)
    assert bound.value < 0.2
    (tmp_path / "posterior.msgpack").write_bytes(serialization.to_bytes(posterior))
    again = jb.checkpoints.load(tmp_path / "posterior.msgpack", like={"mean": start, "scale": start})
    assert jb.bounds.pac_bayes(net, again, x, y, reference=start, draws=2000).value == bound.value


def holdout(net, w, n, delta=0.025):
    return jb.bounds.holdout(net, w, jb.observe(net, w, *draw(n)), delta=delta)


def test_disagreement_by_hand(net):
    surrogate, own, (x, _) = ZERO + 1, np.float32(np.arange(DIMENSION) - 3)[:, None], draw(1000)
    certificate, differences = holdout(net, surrogate, 1000), int(x[:, :4].sum())
    bound = jb.bounds.disagreement(net, own, surrogate, certificate, x, candidates=5)
    assert bound.value == pytest.approx(float(certificate.value) + beta.isf(0.005, differences + 1, 1000 - differences))
    with pytest.raises(ValueError, match=r"delta=0\.025"):
        jb.bounds.disagreement(net, own, surrogate, holdout(net, surrogate, 1000, 0.05), x)


def test_disagreement_covers_a_net_that_is_wrong_wherever_they_differ():
    eye, own = np.eye(DIMENSION, dtype=np.float32), np.float32(np.arange(DIMENSION) - 7.5)[:, None]
    net = jb.trace(lambda w, x: x @ w, own, eye)
    sample = jb.observe(net, ZERO + 1, np.tile(eye, (500, 1)), np.ones(20_000, int))
    certificate = jb.bounds.holdout(net, ZERO + 1, sample, delta=0.001)
    bounds = [jb.bounds.disagreement(net, own, ZERO + 1, certificate, draw(200)[0]) for _ in range(100)]
    assert sum(float(bound.value) < 0.2 for bound in bounds) <= 10
    assert sum(float(bound.empirical_risk) < 0.2 for bound in bounds) > 25


def test_a_stochastic_surrogate_draws_for_each_input(net):
    posterior = {"mean": ZERO + 1, "scale": ZERO + 1}
    certificate, (x, _) = jb.bounds.pac_bayes(net, posterior, *draw(1000), delta=0.025, draws=4000), draw(4000)
    bound = jb.bounds.disagreement(net, ZERO + 1, posterior, certificate, x)
    assert bound.terms["differences"] == pytest.approx(norm.cdf(-1), abs=0.02)
    with pytest.raises(ValueError, match="about the posterior"):
        jb.bounds.disagreement(net, ZERO + 1, posterior["mean"], certificate, x)


def test_sequences_differ_anywhere_or_by_their_share():
    eye, tokens = np.eye(2, dtype=np.float32), np.tile([0, 0, 0, 1], (300, 1))
    net = jb.trace(lambda w, tokens: w[tokens], eye, tokens, trust_labels=True)
    certificate = jb.bounds.holdout(net, eye, jb.observe(net, eye, tokens, tokens), delta=0.025)
    arguments = net, eye[[0, 0]], eye, certificate, tokens
    assert jb.bounds.disagreement(*arguments).terms["differences"] == 1
    found = jb.bounds.disagreement(*arguments, mask=np.tile([0, 0, 1, 1], (300, 1))).value - certificate.value
    assert found == pytest.approx(kl_upper(0.5, math.log(40) / 300), rel=1e-5)


def test_a_certificate_of_other_weights_or_a_sigmoid_is_refused(net):
    certificate, (x, _) = holdout(net, ZERO + 1, 1000), draw(100)
    with pytest.raises(ValueError, match="about other weights"):
        jb.bounds.disagreement(net, ZERO - 1, ZERO - 1, certificate, x)
    squashed = jb.trace(lambda w, x: jax.nn.sigmoid(x @ w), ZERO, x)
    with pytest.raises(ValueError, match="sign says nothing"):
        jb.bounds.disagreement(squashed, ZERO - 1, ZERO + 1, certificate, x, surrogate_net=net)
