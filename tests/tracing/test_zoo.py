import contextlib
import functools

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.special

import jaxbounds as jb
from tests import zoo

OBSERVED = [
    "linen_single_logit",
    "linen_conv_circular",
    "linen_preactivation",
    "linen_mixer",
    "linen_bfloat16",
    "nnx_residual",
    "nnx_lora_frozen_base",
    "equinox_cnn",
]


@functools.cache
def unoptimized():
    """The compiler options, of those that this XLA has, that trade running time for compiling time."""
    options = {}
    for name, value in [("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False)]:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(abs, compiler_options={name: value})(1)
            options[name] = value
    return options


def quick_jit(function):
    return jax.jit(function, compiler_options=unoptimized())


@functools.cache
def traced(name):
    case = zoo.build(name)
    return case, jb.trace(case.model, case.params, case.x[:1], call_kwargs=case.call_kwargs)


def on_params(case, function):
    arrays, rest = eqx.partition(case.params, eqx.is_array)  # Equinox modules hold functions too
    return quick_jit(lambda arrays, x: function(eqx.combine(arrays, rest), x))(arrays, case.x)


def largest_jacobian_norm(case, population=64, rounds=12):
    """Climb by mutating the best inputs: through ReLUs the Jacobian is piecewise constant, so gradients cannot."""
    jacobians = quick_jit(jax.vmap(jax.jacrev(lambda one: case.run(one[None]).ravel())))
    rng = np.random.default_rng(0)
    shape = (population, *case.x.shape[1:])
    scales = np.geomspace(0.02, 5, population).reshape(-1, *[1] * (len(shape) - 1))
    x, best = scales * rng.normal(size=shape), 0.0
    for _ in range(rounds):
        matrices = np.asarray(jacobians(x.astype(np.float32)), np.float64).reshape(population, -1, x[0].size)
        norms = np.linalg.norm(matrices, ord=2, axis=(1, 2))
        best = max(best, norms.max())
        x = x[rng.choice(np.argsort(norms)[-8:], population)] + scales * rng.normal(size=shape)
    return best


@pytest.mark.parametrize("name", zoo.NAMES)
def test_graph_reproduces_the_logits(name):
    case, net = traced(name)
    both = on_params(case, lambda params, x: (case.run(x), net.apply(params, x)))
    expected, logits = (np.asarray(each, np.float64) for each in both)
    if case.log_softmax:
        logits = scipy.special.log_softmax(logits, axis=-1)
    assert logits.shape == expected.shape
    assert expected.std(axis=0).max() > 1e-3, "a model that ignores its input tests nothing"
    np.testing.assert_allclose(logits, expected, atol=case.tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", zoo.BOUNDED)
def test_lipschitz_bound_is_above_every_jacobian(name):
    case, net = traced(name)
    if case.log_softmax:  # the bound is on the logits before it, which the twin without one returns
        case = zoo.build("linen_no_log_softmax")
    bound = jb.measures.lipschitz(net, case.params, upper=True)
    found = largest_jacobian_norm(case)
    assert bound.status == 0
    assert 0 < found <= float(bound.value) * (1 + 1e-6) < np.inf
    if name in zoo.PROBES:
        assert bound.value <= 1.5 * found


@pytest.mark.parametrize("name", OBSERVED)
def test_margins_and_bound(name):
    case, net = traced(name)
    logits = np.asarray(quick_jit(case.run)(case.x), np.float64).reshape(zoo.BATCH, -1)
    if logits.shape[1] == 1:
        labels, margins = (logits[:, 0] > 0).astype(np.int32), np.abs(logits[:, 0])
    else:
        labels, margins = logits.argmax(axis=1), np.diff(np.sort(logits), axis=1)[:, -1]

    def analyse(params, x):
        sample = jb.observe(net, params, x, labels)
        return sample, jb.bounds.spectral_margin(net, params, sample)

    sample, bound = on_params(case, analyse)
    assert sample.status == 0
    assert bound.status == 0
    np.testing.assert_allclose(sample.margins, margins, atol=2 * case.tolerance * np.abs(logits).max())
    for norms in (sample.activation_norms, sample.patch_norms):
        assert np.all((np.asarray(norms) > 0) & np.isfinite(norms))
    assert 1 < bound.value < np.inf  # seven examples can prove nothing


@pytest.mark.parametrize("name", zoo.UNBOUNDED)
def test_model_with_no_bound_is_inspected_and_refused(name):
    case, net = traced(name)
    norms = jb.spectral_norms(net, case.params)
    assert norms.shape == (len(net.layer_names),)
    assert np.all(np.asarray(norms) > 0)
    with pytest.raises(jb.UnsupportedError, match=f"(?i){zoo.UNBOUNDED[name]}"):
        jb.measures.lipschitz(net, case.params)
