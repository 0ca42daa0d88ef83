"""The NumPy functions for concrete matrices, against float64."""

import numpy as np
import pytest

from jaxbounds import linalg
from jaxbounds.linalg import _host, host_norm, host_power_law, host_singular_values
from tests.linalg.test_matrix_norms import hard_matrices, true_norms
from tests.measures.test_spectral_shape import exponent, heavy

pytestmark = pytest.mark.filterwarnings("error")


def assert_host(w, truth, tolerance=1e-4):
    assert host_norm(w) == pytest.approx(truth, rel=tolerance, abs=0)
    assert host_singular_values(w)[0] == pytest.approx(truth, rel=1e-9, abs=0)
    for proved in (False, True):
        assert truth <= host_norm(w, upper=True, proved=proved) <= truth * (1 + 10 * tolerance)


@pytest.mark.parametrize("shape", [(32, 32), (200, 72), (200, 256)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_hard_matrices(shape, scale):
    for w in hard_matrices(*shape) * np.float32(scale):
        assert_host(w, true_norms(w))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_keeps_its_accuracy(scale):
    for w in np.float64(hard_matrices(200, 256)):
        assert_host(w * scale, true_norms(w) * scale, 1e-8)


def test_long_sums_of_equal_terms_keep_their_accuracy():
    w = np.full((10_001, 130), 0.1, np.float32)
    assert_host(w, float(w[0, 0]) * np.sqrt(w.size))


def test_small_singular_values_are_resolved_better_than_in_float32():
    for w in hard_matrices(200, 256):
        truth = np.linalg.svdvals(np.float64(w))
        assert np.all(abs(host_singular_values(w) - truth) <= 1e-7 * truth[0])


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_the_check_mends_any_low_estimate(share, monkeypatch):
    monkeypatch.setattr(_host, "_top_of_gram", lambda matrix, _: share * np.linalg.eigvalsh(matrix)[-1])
    for w in hard_matrices(32, 32):
        assert true_norms(w) <= host_norm(w, upper=True) <= 1.001 * true_norms(w)


@pytest.mark.parametrize(("value", "dtype"), [(1e-44, np.float32), (1e-320, np.float64)])
def test_subnormal_entries_count(value, dtype):
    w = np.full((4, 4), value, dtype)
    assert host_norm(w) == pytest.approx(4 * float(w[0, 0]), rel=1e-3, abs=0)
    assert 4 * float(w[0, 0]) <= host_norm(w, upper=True) < 1e-36


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_matrix_is_nan(bad):
    w = np.float32([[1, bad, 0], [0, 1, 0]])
    np.testing.assert_array_equal([host_norm(w), host_norm(w, upper=True), *host_singular_values(w)], [np.nan] * 4)


def test_an_empty_matrix():
    w = np.zeros((3, 0), np.float32)
    assert (host_norm(w), host_norm(w, upper=True), host_singular_values(w).shape) == (0, 0, (0,))


def test_the_power_law():
    values = np.linalg.svdvals(np.float64(heavy(0, 70, 90)))
    assert host_power_law(values).exponent == pytest.approx(exponent(values), rel=1e-9)
    np.testing.assert_allclose(host_power_law(values[::-1]), linalg.fit_power_law(values), rtol=1e-4)


@pytest.mark.parametrize("values", [[], np.arange(9.0), np.ones(40), np.zeros(40), np.r_[np.nan, 1:40]])
def test_spectra_that_have_no_power_law(values):
    assert np.isnan(host_power_law(values)).all()
