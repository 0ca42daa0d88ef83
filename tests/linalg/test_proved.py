"""`proved=True`: upper bounds that cover the worst case of rounding at every size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.linalg._spectral_norm_upper import worst_rounding
from tests.linalg.test_conv import flax_matrix, gaussian, spectrum
from tests.linalg.test_matrix_norms import hard_matrices, true_norms
from tests.nets import mlp, random_params

U = 2.0**-24


@pytest.mark.never_low
@pytest.mark.parametrize("shape", [(24, 16), (200, 256)])
def test_hard_matrices(shape):
    w = np.asarray(hard_matrices(*shape), np.float32)
    upper, truth = np.asarray(jb.linalg.spectral_norm_upper(w, proved=True), np.float64), true_norms(w)
    assert (truth <= upper).all() and (upper <= 1.005 * truth).all()


def test_the_allowance_by_hand():
    # 5·I − G is [[4, −1], [−1, 4]], whose factor has |L|·|L|ᵀ = [[4, 1], [1, 4]], with row sums of 5.
    gram, scalar = jnp.ones((2, 2)), 2 * 2**0.5 + 16
    assert worst_rounding(gram, jnp.float32(5), depth=7) == pytest.approx(1.01 * U * (14 + 6 * 5 + scalar * 5), 1e-4)
    # With no factor, n·t stands in for the row sums.
    assert worst_rounding(gram, jnp.float32(1), depth=7) == pytest.approx(1.01 * U * (14 + 6 * 2 + scalar), 1e-4)


def test_zero_nan_and_the_derivative():
    norm = jax.value_and_grad(lambda w: jb.linalg.spectral_norm_upper(w, proved=True))
    values, gradients = jax.vmap(norm)(jnp.array([[[0, 0], [0, 0]], [[jnp.nan, 0], [0, 0]], [[3, 0], [4, 0]]]))
    np.testing.assert_allclose(values, [0, np.nan, 5], rtol=1e-3)
    np.testing.assert_allclose(gradients[2], [[0.6, 0], [0.8, 0]], atol=1e-4)


@pytest.mark.never_low
def test_a_convolution_of_many_frequencies():
    kernel = gaussian(3, 3, 3, 4)
    truth = spectrum(flax_matrix(kernel, (12, 12), padding="CIRCULAR"))[0]
    assert truth <= jb.linalg.conv_norm_upper(kernel, (12, 12), padding="CIRCULAR", proved=True) <= 1.001 * truth


def test_a_net_carries_the_option():
    params, x = random_params(0, (400, 400, 2)), np.ones((1, 400), np.float32)
    usual, proved = (jb.trace(mlp, params, x, proved_norms=flag) for flag in (False, True))
    first = [float(jb.spectral_norms(net, params, upper=True)[0]) for net in (usual, proved)]
    # The Gram matrix alone may err by 400·u·‖W‖_F², which is more than the usual allowance.
    norm, frobenius = (np.linalg.norm(params[0]["w"].astype(np.float64), order) for order in (2, "fro"))
    compiled = float(jax.jit(lambda params: jb.spectral_norms(proved, params, upper=True))(params)[0])
    assert first[0] ** 2 < norm**2 + 400 * U * frobenius**2 < compiled**2 < 1.01 * norm**2
    # The host works in float64, so its proof needs less than the usual allowance.
    assert norm < first[1] < first[0]
