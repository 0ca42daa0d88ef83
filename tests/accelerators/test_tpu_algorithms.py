"""The programs that are lowered for a TPU, run on the CPU. That tests their algorithms, and not a TPU's arithmetic."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_allclose

import jaxbounds as jb
from jaxbounds import linalg
from jaxbounds.linalg._lanczos import top_eigenpair
from jaxbounds.linalg._symmetric import top_of_spectrum
from tests import everything
from tests.linalg.test_matrix_norms import hard_matrices, true_norms
from tests.nets import mlp, random_params
from tests.spectra import best_of_rank, convolve, with_spectrum

# A program that hangs is inside XLA, where only a thread can end it.
pytestmark = pytest.mark.timeout(90, method="thread")
RNG = np.random.default_rng(0)
UNCHECKED = [export.DisabledSafetyCheck.platform()]
UNCHECKED += map(export.DisabledSafetyCheck.custom_call, ("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors"))


def for_tpu(function, *arguments):
    return export.export(jax.jit(function), platforms=["tpu"], disabled_checks=UNCHECKED)(*arguments)


def as_on_tpu(function, *arguments):
    return jax.tree.map(np.float64, for_tpu(function, *arguments).call(*arguments))


def norms(w):
    return linalg.spectral_norm(w), linalg.spectral_norm_upper(w), linalg.spectral_norm_upper(w, proved=True)


def assert_within(found, truth, excess=5e-3):
    estimate, upper, proved = found
    assert_allclose(estimate, truth, rtol=1e-4)
    assert ((truth <= upper) & (upper <= (1 + 1e-3) * truth)).all()
    assert ((truth <= proved) & (proved <= (1 + excess) * truth)).all()


@pytest.mark.never_low
@pytest.mark.parametrize("shape", [(24, 16), (200, 256)])
def test_hard_matrices_by_squaring(shape):
    w = np.asarray(hard_matrices(*shape), np.float32)
    assert_within(as_on_tpu(norms, w), true_norms(w), excess=1e-2)


@pytest.mark.never_low
@pytest.mark.parametrize("gap", [0, 3e-5, 1e-4, 2e-4, 1e-3])
def test_a_top_value_just_above_all_the_others(gap):
    w = np.stack([with_spectrum(seed, (300, 300), np.append(1 + gap, np.ones(299))) for seed in range(2)])
    assert_within(as_on_tpu(norms, w), true_norms(w), excess=1e-2)


@pytest.mark.never_low
def test_a_large_matrix_by_lanczos():
    w = np.stack([RNG.standard_normal((1040, 1040), np.float32), np.eye(1040, dtype=np.float32)])
    assert_within(as_on_tpu(norms, w), true_norms(w), excess=4e-2)


@pytest.mark.never_low
@pytest.mark.parametrize("shape", [(12, 9001), (16384, 12)])
def test_a_long_matrix(shape):
    w = np.stack([RNG.standard_normal(shape, np.float32), np.full(shape, 0.1, np.float32)])
    assert_within(as_on_tpu(norms, w), true_norms(w))


def test_lanczos_with_few_checks_finds_the_top_and_its_vector():
    ramp = np.linspace(0, 1, 3000)
    spectra = np.float32([ramp, ramp**30, ramp > 0.5, 0 * ramp, np.append(1.001, ramp[1:] ** 0.1)])
    seeds = np.arange(len(spectra), dtype=np.uint32)
    value, vector = as_on_tpu(lambda d: top_eigenpair(lambda x: d * x, 3000, np.float32, seed=seeds), spectra)
    assert_allclose(value, spectra.max(1), rtol=2e-4)
    assert_allclose((vector**2 * spectra).sum(1), spectra.max(1), rtol=4e-4)
    # A Hessian has eigenvalues of either sign.
    start, signed = RNG.standard_normal(300, np.float32), np.linspace(-5, 1, 300, dtype=np.float32)
    top = as_on_tpu(lambda d: top_of_spectrum(lambda x: d * x, start, 1e-3, 200), signed)
    assert top.converged and top.value == pytest.approx(1, abs=1e-3)


def test_the_gradient_of_a_norm():
    w = RNG.standard_normal((40, 30), np.float32)
    left, _, right = np.linalg.svd(np.float64(w))
    assert_allclose(as_on_tpu(jax.grad(linalg.spectral_norm), w), np.outer(left[:, 0], right[0]), atol=1e-5)


@pytest.mark.parametrize("shape", [(24, 17), (100, 128), (20, 250)])
def test_spectra_by_jacobi(shape):
    w = np.asarray(hard_matrices(*shape), np.float32)
    truth = np.linalg.svdvals(np.float64(w))
    # What bounds.rank_sparse assumes of them.
    assert (abs(as_on_tpu(linalg.singular_values, w) - truth) <= 2.0**-23 * max(shape) * truth[:, :1]).all()


@pytest.mark.parametrize("decay", [0.97, 0.5])
def test_truncation_and_a_gradient_by_jacobi(decay):
    w = with_spectrum(0, (90, 61), decay ** np.arange(61))
    head, slope = as_on_tpu(lambda w: (linalg.truncate(w, 9), jax.grad(lambda w: linalg.singular_values(w)[2])(w)), w)
    left, _, right = np.linalg.svd(np.float64(w))
    assert_allclose(head, best_of_rank(w, 9), atol=2e-5)
    assert_allclose(slope, np.outer(left[:, 2], right[2]), atol=1e-4)


@pytest.mark.never_low
@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR"])
def test_convolutions(padding):
    kernel, basis = RNG.standard_normal((3, 3, 4, 6), np.float32), np.eye(576, dtype=np.float32).reshape(-1, 12, 12, 4)
    mode = "wrap" if padding == "CIRCULAR" else "constant"
    truth = true_norms(
        convolve(np.pad(basis, ((0, 0), (1, 1), (1, 1), (0, 0)), mode), kernel, "VALID").reshape(576, -1)
    )
    functions = linalg.conv_norm, linalg.conv_norm_upper, functools.partial(linalg.conv_norm_upper, proved=True)
    estimate, *uppers = as_on_tpu(lambda k: [each(k, (12, 12), padding=padding) for each in functions], kernel)
    assert estimate == pytest.approx(truth, rel=1e-3) and all(truth <= upper <= 1.03 * truth for upper in uppers)


def test_weights_that_are_not_finite_or_huge_end_at_once():
    good = RNG.standard_normal((300, 300), np.float32) / 20
    net = jb.trace(lambda w, x: x @ w, good, good)

    def results(w):
        limited = jb.training.limit_spectral_norms(net, w, 1.0)
        penalty = jb.training.schatten_penalty(net, 1.0)(w)
        return *norms(w), linalg.singular_values(w)[0], linalg.truncate(w, 3)[0, 0], limited[0, 0], penalty

    program = jax.jit(for_tpu(results, good).call)
    for entry in (np.nan, np.inf):
        assert np.isnan(program(np.where(np.eye(300, dtype=bool), np.float32(entry), good))).all()
    huge = np.float64(program(good * np.float32(1e20)))
    assert_allclose(huge[:4], 1e20 * true_norms(good), rtol=5e-3)
    assert np.isnan(huge[-1])


def test_nothing_large_is_decomposed_by_the_compiler():
    params, x, y = random_params(0, (400, 400, 3), bias=False), np.ones((3, 400), np.float32), np.zeros(3, np.int32)
    net = jb.trace(mlp, params, x)

    def results(params, w, kernel):
        trained = jb.training.schatten_penalty(net, 1.0)(params), jb.training.limit_spectral_norms(net, params, 1.0)
        return jax.tree.leaves([everything.of_a_network(net, params, x, y), everything.of_arrays(w, kernel), trained])

    text = for_tpu(results, params, params[0]["w"], jnp.ones((3, 3, 8, 8))).mlir_module()
    assert "while" in text and not re.search("@Eigh|@.*qdwh|@.*eigh", re.sub(r"#loc.*", "", text))
