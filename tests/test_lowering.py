"""What a CPU can show about accelerators: that programs lower for them, and what the lowered programs ask for."""

import functools
import inspect
import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import export

import jaxbounds as jb
from tests import everything
from tests.nets import mlp, random_params

Y = np.int32([0, 1, 1])
ON_THE_HOST = {"trace", "evaluate", "read_table", "rank_measures", "stack", "sweep", "group_norm_regime"}
ON_THE_HOST |= {"truncation_curve", "report", "factorize", "matrices"}
ON_THE_HOST |= {
    "bounds.binomial_upper",
    "bounds.kl_upper",
    "bounds.compression",
    "bounds.pac_bayes",
    "bounds.disagreement",
}
DENSE_ONLY = ("spectral_log_covering_number", "unit_capacities", "unit_impacts", "bounds.spectral_margin_original")
DENSE_ONLY += ("bounds.convex_net",)
DENSE_ONLY += tuple(
    f"{kind}.{name}" for kind in ("rates", "bounds") for name in ("group_norm", "path_norm", "unit_wise")
)
DECOMPOSITIONS = re.compile(r"svd|gesdd|eigh|syev|heev|geqrf|@Qr|householder", re.IGNORECASE)


@pytest.fixture(autouse=True, scope="module")
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def lowered(function, *arguments):
    return export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments).mlir_module()


def assert_fit_for_accelerators(text):
    products = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot|dot_general|convolution)\b", line)]
    assert products
    assert [line for line in products if line.count("HIGHEST") < 2] == []
    # JAX's own SVD for TPUs casts down a 2×3 table of coefficients.
    text = text.replace("tensor<2x3xf64>", "")
    assert re.findall(r".*tensor<\d+x\d+x(?:\d+x)*(?:f64|complex<f64>)>.*", text) == []
    assert "callback" not in re.sub(r"#loc.*", "", text)


def convolutional():
    layers = [nn.Conv(8, (3, 3)), nn.relu, lambda x: nn.max_pool(x, (2, 2), (2, 2)), lambda x: x.mean((1, 2))]
    model, x = nn.Sequential([*layers, nn.Dense(3)]), np.ones((3, 16, 16, 8), np.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    return jb.trace(model, params, x), params, x


def test_every_public_array_function():
    reached = set()

    def recorded(results):
        reached.update(results)
        return jax.tree.leaves(results)

    params, x = random_params(0, (10, 12, 3), bias=False), np.ones((3, 10), np.float32)
    for refused, (net, tree, inputs) in {
        (): (jb.trace(mlp, params, x), params, x),
        DENSE_ONLY: convolutional(),
    }.items():
        results = functools.partial(everything.of_a_network, net, refused=refused)
        assert_fit_for_accelerators(lowered(lambda p, x, f=results: recorded(f(p, x, Y, p)), tree, inputs))

        def of_the_tree(p, x, net=net):
            return recorded({"monitor": jb.monitor(net, p), "certified_radii": jb.certified_radii(net, p, x, Y)})

        assert_fit_for_accelerators(lowered(of_the_tree, tree, inputs))
    arrays = jax.ShapeDtypeStruct((2, 384, 400), np.float32), jax.ShapeDtypeStruct((3, 3, 8, 8), np.float32)
    assert_fit_for_accelerators(lowered(lambda *arrays: recorded(everything.of_arrays(*arrays)), *arrays))
    public = {
        f"{module.__name__}.{name}".removeprefix("jaxbounds.")
        for module in (jb, jb.linalg, jb.measures, jb.rates, jb.bounds)
        for name in module.__all__
        if callable(getattr(module, name)) and not inspect.isclass(getattr(module, name))
    }
    assert public - ON_THE_HOST <= reached


def test_stability_and_gradients():
    params, x = random_params(0, (4, 6, 1)), np.ones((3, 4), np.float32)
    net = jb.trace(functools.partial(mlp, activation=jax.numpy.tanh), params, x)
    assert_fit_for_accelerators(lowered(lambda p, x: jax.tree.leaves(everything.of_descent(net, p, x, Y)), params, x))


def test_the_spectral_margin_bound_decomposes_nothing():
    net, params, x = convolutional()
    text = lowered(lambda p, x: jb.bounds.spectral_margin(net, p, jb.observe(net, p, x, Y)).value, params, x)
    assert not DECOMPOSITIONS.search(re.sub(r"#loc.*", "", text))
    assert DECOMPOSITIONS.search(re.sub(r"#loc.*", "", lowered(functools.partial(jb.singular_values, net), params)))


@pytest.mark.parametrize("function", [jb.linalg.spectral_norm, jb.linalg.spectral_norm_upper])
def test_a_batch_stays_batched(function):
    text = lowered(jax.vmap(function), jax.ShapeDtypeStruct((7, 384, 400), np.float32))
    work = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot_general|cholesky)|potrf", line)]
    assert work and all("tensor<7x" in line for line in work if "#loc" not in line[:4])
