"""Values of the three matrix functions, against float64 NumPy and cases worked by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxbounds.linalg import host_norm, singular_values, spectral_norm, spectral_norm_upper
from jaxbounds.linalg._lanczos import _start_vector
from jaxbounds.linalg._spectral_norm import matrix_seed
from jaxbounds.linalg._spectral_norm_upper import eigenvalue_ceiling, rounding_allowance

FUNCTIONS = [spectral_norm, spectral_norm_upper, singular_values]
LARGE = np.random.default_rng(0).standard_normal((512, 514), np.float32)


def true_norms(w):
    return np.linalg.norm(np.asarray(w).astype(np.float64), ord=2, axis=(-2, -1))


def assert_norms(w, truth=None):
    truth = true_norms(w) if truth is None else np.asarray(truth)
    np.testing.assert_allclose(spectral_norm(w), truth, rtol=1e-4)
    upper = np.asarray(spectral_norm_upper(w), np.float64)
    np.testing.assert_allclose(upper, truth, rtol=1e-3)
    assert not np.any(upper < truth)


@functools.cache
def hard_matrices(rows, columns):
    rng = np.random.default_rng(0)
    side = min(rows, columns)
    left, right = (np.linalg.qr(rng.normal(size=(length, side)))[0] for length in (rows, columns))
    noise = rng.normal(size=(rows, columns))
    spectra = [
        np.ones(side),
        np.r_[1.0003, np.ones(side - 1)],
        np.r_[1.001, 1 - 1e-5 * rng.random(side // 2), rng.random(side - side // 2 - 1)],
        np.r_[1.0003, rng.uniform(0.99, 1, side - 1)],
        np.r_[rng.uniform(0.9, 1, side - 1), 0],
        np.cos(np.linspace(0, np.pi / 2, side)),
        0.5 ** np.arange(side),
    ]
    one_entry = np.zeros((rows, columns))
    one_entry[-1, -1] = -7
    return np.array(
        [
            noise,
            noise + 0.3,
            noise[:, :3] @ noise[:3],
            np.outer(noise[:, 0], noise[0]),
            noise - noise.mean(0) - noise.mean(1, keepdims=True),
            noise * np.logspace(0, -30, columns),
            np.eye(rows, columns),
            np.eye(rows, columns) - np.eye(rows, columns, 1),
            np.full((rows, columns), 0.1),
            0.1 * scipy.linalg.hadamard(256)[:rows, :columns],
            one_entry,
            0 * noise,
            *[(left * values) @ right.T for values in spectra],
        ],
        np.float32,
    )


@pytest.mark.never_low
@pytest.mark.parametrize("shape", [(32, 32), (200, 72)])
def test_hard_matrices(shape):
    assert_norms(hard_matrices(*shape))


@pytest.mark.never_low
def test_a_large_lone_matrix():
    assert_norms(LARGE)


@pytest.mark.parametrize("w", [hard_matrices(32, 32), hard_matrices(200, 72), LARGE], ids=["small", "tall", "large"])
def test_the_host_agrees_on_ordinary_matrices(w):
    for function, upper in [(spectral_norm, False), (spectral_norm_upper, True)]:
        on_host = [host_norm(one, upper=upper) for one in w.reshape(-1, *w.shape[-2:])[:6]]
        np.testing.assert_allclose(on_host, np.ravel(function(w))[:6], rtol=3e-6)


@pytest.mark.never_low
def test_long_sums_of_equal_terms_keep_their_accuracy():
    w = np.full((100_001, 66), 0.1, np.float32)
    assert_norms(w, float(w[0, 0]) * np.sqrt(w.size))


def test_a_top_direction_hidden_from_the_start_vector_is_found():
    """Each round hides the top direction from every start vector that has been used so far."""
    rng = np.random.default_rng(0)
    w = hard_matrices(32, 32)
    starts = [np.ones((len(w), 32))]
    start_vectors = jax.jit(lambda w: _start_vector(matrix_seed(w @ w.mT), 32, jnp.float32))
    for _ in range(5):
        starts.append(np.asarray(start_vectors(w)))
        free = rng.normal(size=(len(w), 32, 32 - len(starts)))
        basis = np.linalg.qr(np.concatenate([np.stack(starts, axis=-1), free], axis=-1))[0]
        w = ((basis * np.r_[np.ones(31), 1.01]) @ basis.mT).astype(np.float32)
        assert_norms(w)


@pytest.mark.never_low
def test_small_cases():
    cases = [
        ([[1e-5, 0, 0]], 1e-5),
        ([[3e-20, 4e-20, 0]], 5e-20),
        ([[1e20, 1, 1]], 1e20),
        ([[0, 0, 0]], 0),
        ([[3e-33, 0, 4e-33]], 5e-33),
        ([[1.8e38, -2.4e38, 0]], 3e38),
    ]
    w, truth = (np.array(column) for column in zip(*cases, strict=True))
    assert_norms(w.astype(np.float32), truth)
    np.testing.assert_allclose(singular_values(w.astype(np.float32))[:, 0], truth, rtol=1e-6)
    assert_norms(np.float32([[1e-5]]), 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_matrix_is_nan_alone(bad):
    w = hard_matrices(200, 72).copy()
    truth = np.linalg.svdvals(np.float64(w))
    w[1, 0, 0], truth[1] = bad, np.nan
    assert_norms(w, truth[:, 0])
    values = np.asarray(singular_values(w))
    np.testing.assert_allclose(values[:, 0], truth[:, 0], rtol=1e-5)
    np.testing.assert_array_equal(np.isnan(values), np.isnan(truth))


@pytest.mark.parametrize(("w", "truth"), [(np.eye(3, dtype=jnp.bfloat16), 1), (np.full((3, 3), 100, np.float16), 300)])
def test_narrow_types_are_computed_in_float32(w, truth):
    assert_norms(w, truth)
    assert singular_values(w)[0] == pytest.approx(truth, rel=1e-6)
    assert {function(w).dtype for function in FUNCTIONS} == {np.dtype(np.float32)}


@pytest.mark.never_low
@pytest.mark.parametrize(("value", "dtype"), [(1e-40, np.float32), (1.1e-38, np.float32), (1e-39, jnp.bfloat16)])
def test_the_upper_bound_counts_subnormal_entries(value, dtype):
    w = np.full((3, 3), value).astype(dtype)
    assert true_norms(w) <= float(spectral_norm_upper(w)) < 1e-36


def test_integers_do_not_overflow():
    assert spectral_norm(np.full((3, 3), -128, np.int8)) == pytest.approx(384)


def test_float64_stays_float64():
    w = hard_matrices(32, 32).astype(np.float64) * 1e200
    truth = true_norms(w)
    jax.config.update("jax_enable_x64", True)
    try:
        estimate, upper, values = (np.asarray(function(w)) for function in FUNCTIONS)
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_allclose(estimate, truth, rtol=1e-8)
    np.testing.assert_allclose(values[:, 0], truth, rtol=1e-13)
    np.testing.assert_allclose(upper, truth, rtol=1e-7)
    assert np.all(upper >= truth)


@pytest.mark.never_low
@given(arrays(np.float32, (2, 5, 4), elements=st.floats(-8, 8, width=32, allow_subnormal=False)), st.integers(-25, 25))
def test_any_matrix_at_any_scale(w, exponent):
    assert_norms(np.where(abs(w) < 1e-6, 0, w) * np.float32(10.0**exponent))


@pytest.mark.never_low
@pytest.mark.parametrize("factor", [np.nan, 0, 0.5, 0.999, 0.99975, 1])
def test_the_check_mends_any_low_estimate(factor):
    w = hard_matrices(200, 72)
    truth = true_norms(w) ** 2
    ceiling = jax.jit(eigenvalue_ceiling)(w.mT @ w, np.float32(factor * truth))
    upper = np.asarray(ceiling, np.float64) * (1 + rounding_allowance(200, 72, jnp.float32))
    assert np.all(upper >= truth)
    np.testing.assert_allclose(np.sqrt(upper), np.sqrt(truth), rtol=1e-3)


def test_singular_values_resolve_small_values():
    w = hard_matrices(200, 72)
    truth = np.linalg.svd(w.astype(np.float64), compute_uv=False)
    assert np.all(np.abs(singular_values(w) - truth) <= 1e-5 * truth[:, :1])


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (3, 0)])
def test_empty_input(shape):
    for function in (spectral_norm, spectral_norm_upper):
        np.testing.assert_array_equal(function(np.zeros(shape)), np.zeros(shape[:-2], np.float32), strict=True)
    assert singular_values(np.zeros(shape)).shape == (*shape[:-2], min(shape[-2:]))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_is_not_a_real_matrix_is_refused(function):
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        function(np.ones(3))
    with pytest.raises(ValueError, match="real matrices"):
        function(np.eye(2) * 1j)
