import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import jaxbounds as jb
from jaxbounds.bounds._binomial import log_binomial_gap


def log_tail(errors, n, q):
    with mpmath.workdps(50):
        q = mpmath.mpf(q)
        term = total = (1 - q) ** n
        for k in range(errors):
            term *= q * (n - k) / ((k + 1) * (1 - q))
            total += term
        return mpmath.log(total)


def kl(p, q):
    with mpmath.workdps(60):
        p, q = mpmath.mpf(p), mpmath.mpf(q)
        return (p * mpmath.log(p / q) if p else 0) + (1 - p) * mpmath.log((1 - p) / (1 - q))


@pytest.mark.parametrize("delta", [1e-12, 0.05, 0.5, 0.95])
@pytest.mark.parametrize(
    ("errors", "n"), [(0, 1), (0, 10_000), (1, 2), (7, 50), (49, 50), (900, 10_000), (10**6, 10**8)]
)
def test_binomial_upper_is_the_beta_quantile(errors, n, delta):
    expected = stats.beta.isf(delta, errors + 1, n - errors)
    assert expected * (1 - 1e-14) <= jb.bounds.binomial_upper(errors, n, delta) <= expected * (1 + 1e-7)


@pytest.mark.parametrize(("errors", "n", "log_delta"), [(0, 60_000, -3e3), (8_000, 60_000, -2e3), (3, 40, -3.0)])
def test_binomial_upper_is_just_above_the_root(errors, n, log_delta):
    q = jb.bounds.binomial_upper(errors, n, log_delta=log_delta)
    assert log_tail(errors, n, q) <= log_delta < log_tail(errors, n, q * (1 - 1e-10))
    assert q <= jb.bounds.kl_upper(errors / n, -log_delta / n) * (1 + 1e-12)


@pytest.mark.parametrize("c", [1e-12, 1e-3, 0.5])
@pytest.mark.parametrize("q_hat", [0, 1e-320, 1e-9, 0.15, 0.9])
def test_kl_upper_is_just_above_the_root(q_hat, c):
    q = jb.bounds.kl_upper(q_hat, c)
    assert kl(q_hat, q) >= c > kl(q_hat, q * (1 - 1e-12))


def test_limits_at_the_edges():
    assert jb.bounds.binomial_upper(5, 5, 0.05) == jb.bounds.binomial_upper(1, 5, log_delta=-1e6) == 1
    assert jb.bounds.kl_upper(1, 0.1) == jb.bounds.kl_upper(0.2, math.inf) == 1
    assert jb.bounds.kl_upper(0.2, 0) == 0.2


@pytest.mark.parametrize("arguments", [(6, 5, 0.05), (0.1, 5, 0.05), (-1, 5, 0.05), (0, 0, 0.05), (1, 5, 0), (1, 5)])
def test_binomial_upper_refuses(arguments):
    with pytest.raises(ValueError, match=r"errors|n must|delta"):
        jb.bounds.binomial_upper(*arguments)


@pytest.mark.parametrize("arguments", [(1.5, 1), (0.5, -1), (math.nan, 1), (0.5, math.nan)])
def test_kl_upper_refuses(arguments):
    with pytest.raises(ValueError, match=r"(q_hat|c) must"):
        jb.bounds.kl_upper(*arguments)


@pytest.mark.parametrize("n", [1, 30, 10_000, 50_000_001])
@pytest.mark.never_low
def test_float32_limit_is_never_low_and_close(n):
    spread = np.geomspace(1, n, 25).astype(int)
    errors, delta = (a.ravel() for a in np.meshgrid(np.unique([*spread - 1, *n - spread]), [1e-30, 1e-4, 0.05, 0.45]))
    log_gap = jax.jit(jax.vmap(lambda k, d: log_binomial_gap(k, n, jnp.log(d))))(errors, delta.astype(np.float32))
    value = np.asarray(errors.astype(np.float32) / np.float32(n) + jnp.exp(log_gap), np.float64)
    expected = np.nan_to_num(stats.beta.isf(delta, errors + 1, n - errors), nan=1)
    assert (value >= expected).all()
    assert (value <= expected * (1 + 1e-6) + 1e-3 * (expected - errors / n)).all()


@pytest.mark.parametrize("delta", [1e-30, 0.05, 0.3])
@pytest.mark.parametrize("errors", [0, 1, 37, 100])
def test_the_hosts_limit_is_never_low_and_closer(errors, delta):
    x, params = np.float32([[0, 1]] * errors + [[1, 0]] * (100 - errors)), np.eye(2, dtype=np.float32)
    net = jb.trace(lambda w, x: x @ w, params, x)
    value = float(jb.bounds.holdout(net, params, jb.observe(net, params, x, np.zeros(100, int)), delta=delta).value)
    expected = stats.beta.isf(delta, errors + 1, 100 - errors) if errors < 100 else 1
    assert expected <= value <= expected * (1 + 1e-6)


def test_holdout_counts_ties_shares_delta_and_flags_each_checkpoint():
    x = np.array([[1, 0]] * 90 + [[0, 1]] * 7 + [[1, 1]] * 3, np.float32)
    y, params = np.zeros(100, int), {"w": jnp.eye(2)}
    net = jb.trace(lambda p, x: x @ p["w"], params, x)
    stacked = {"w": jnp.stack([jnp.eye(2), jnp.zeros((2, 2)), jnp.full((2, 2), jnp.nan)])}
    bound = jax.jit(jax.vmap(lambda p: jb.bounds.holdout(net, p, jb.observe(net, p, x, y), candidates=3)))(stacked)
    np.testing.assert_allclose(bound.value, [stats.beta.isf(0.05 / 3, 11, 90), 1, np.nan], rtol=1e-4)
    assert bound.vacuous.tolist() == [False, True, True]

    sample = jb.observe(net, params, x, y)
    assert jb.bounds.holdout(net, {"w": 2 * jnp.eye(2)}, sample).status == jb.Status.WRONG_SAMPLE
    with pytest.raises(ValueError, match=r"candidates must be a whole number"):
        jb.bounds.holdout(net, params, sample, candidates=0)
