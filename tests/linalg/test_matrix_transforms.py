"""The matrix functions under jit, vmap and grad, and lowered for accelerators."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from jaxbounds.linalg import singular_values, spectral_norm, spectral_norm_upper
from jaxbounds.linalg._matrices import over_batch


def largest_value(w):
    return singular_values(w)[..., 0]


each_norm = pytest.mark.parametrize("norm", [spectral_norm, spectral_norm_upper, largest_value])


def gaussian(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def top_pairs(w):
    left, values, right = np.linalg.svd(w.astype(np.float64), full_matrices=False)
    return values[..., 0], left[..., :, :1] * right[..., :1, :]


@each_norm
def test_gradients_in_either_order_with_vmap(norm):
    w = gaussian(7, 4, 6)
    w[1] *= 1e-20
    w[2] *= 1e20
    w[3], w[4], w[5], w[6, 0, 0] = np.outer(w[0, :, 0], w[0, 0]), 0, 2 * np.eye(4, 6), np.nan
    for gradient in (jax.vmap(jax.grad(norm)), jax.grad(lambda w: jax.vmap(norm)(w).sum())):
        result = np.asarray(jax.jit(gradient)(w))
        np.testing.assert_allclose(result[:4], top_pairs(w[:4])[1], atol=1e-4)
        np.testing.assert_array_equal(result[4], 0)
        # At a repeated value any subgradient will do: nuclear norm 1, and ⟨G, W⟩ = ‖W‖.
        assert np.linalg.norm(result[5], "nuc") == pytest.approx(1, rel=1e-4)
        assert np.sum(result[5] * w[5]) == pytest.approx(2, rel=1e-4)
        assert np.isnan(result[6]).all()


def test_value_and_gradient_without_the_gram_matrix():
    w = gaussian(20, 90, 70)
    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(spectral_norm)))(w)
    np.testing.assert_allclose(value, top_pairs(w)[0], rtol=1e-4)
    assert np.linalg.norm(gradient - top_pairs(w)[1], axis=(1, 2)).max() < 2e-3


def test_second_derivatives_hold_the_vectors_constant():
    hessian = jax.jit(jax.hessian(lambda x: spectral_norm(jnp.diag(x)) ** 2))(jnp.array([3.0, 1.0]))
    np.testing.assert_allclose(hessian, [[2, 0], [0, 0]], atol=1e-4)


def test_the_nuclear_norm_has_a_gradient_at_repeated_and_zero_values():
    gradient = jax.jit(jax.grad(lambda w: singular_values(w).sum()))(np.diag(np.float32([2, 2, 0])))
    np.testing.assert_allclose(gradient, np.diag([1, 1, 0]), atol=1e-6)


@each_norm
def test_nested_vmap_on_inner_axes_with_strict_promotion(norm, no_compilation):
    w = gaussian(4, 3, 5, 2)
    mapped = jax.jit(jax.vmap(jax.vmap(norm, in_axes=1), in_axes=3))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_allclose(mapped(w), top_pairs(w.transpose(3, 1, 0, 2))[0], rtol=1e-3)
        with no_compilation():
            mapped(2 * w)


def test_an_eager_second_call_does_not_compile(no_compilation):
    w = gaussian(3, 2, 2)
    first = spectral_norm(w)
    with no_compilation():
        second = spectral_norm(2 * w)
    np.testing.assert_array_equal(second, 2 * first)


@pytest.mark.parametrize("group_size", [0, 2, 4, 15])
def test_groups_cover_a_batch_that_they_do_not_divide(group_size):
    w = gaussian(5, 3, 2, 2)
    first_rows = over_batch(lambda w: w[..., 0, :], group_bytes=group_size * w[0, 0].nbytes)
    np.testing.assert_array_equal(jax.jit(jax.vmap(first_rows))(w), w[..., 0, :])


@each_norm
def test_the_accelerator_schedule_gives_the_same_answers(norm, monkeypatch):
    taken = []

    def as_accelerator(*arrays, default, **_):
        taken.append(default)
        return default(*arrays)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_accelerator)
    w = gaussian(3, 400, 500)  # more than a CPU takes in one group
    np.testing.assert_allclose(norm(w), top_pairs(w)[0], rtol=1e-3)
    assert taken


@pytest.mark.timeout(120, method="thread")
def test_many_calls_at_once_under_vmap_do_not_deadlock():
    """Batched LAPACK calls side by side can each take a thread of XLA's pool and wait for the others."""
    w = gaussian(8, 160, 160)

    def norms(w):
        return jnp.stack([norm(k * w) / k for k in range(1, 7) for norm in (spectral_norm_upper, largest_value)])

    np.testing.assert_allclose(jax.jit(jax.vmap(norms))(w), np.tile(top_pairs(w)[0][:, None], 12), rtol=1e-3)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("norm", [spectral_norm, spectral_norm_upper])
def test_lowering_for_accelerators(norm, platform):
    function = jax.jit(jax.vmap(jax.value_and_grad(norm)))
    jax.config.update("jax_enable_x64", True)
    try:
        text = export.export(function, platforms=[platform])(jax.ShapeDtypeStruct((32, 512, 784), jnp.float32))
    finally:
        jax.config.update("jax_enable_x64", False)
    program = re.sub(r"loc\(.*", "", text.mlir_module())
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line and "tensor<32x" in line for line in products)
    assert not re.search(r"xf64|callback|svd|eigh|syev|geqrf|\bqr\b", program, re.IGNORECASE)
