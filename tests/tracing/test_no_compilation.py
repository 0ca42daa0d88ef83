"""Reading a model, and checking a tree against it, leave the compiler alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests.nets import lenient

# Sizes that no other test has, so that no earlier compilation can serve.
IMAGES, TOKENS = np.ones((1, 13, 13, 3), np.float32), np.ones((1, 17), np.int32)


@pytest.fixture(autouse=True)
def _one_compilation():
    jax.jit(lambda: 0)()


def standardized(x):
    return (x - jnp.array([0.4, 0.5, 0.6])) / jnp.array([0.2, 0.3, 0.2])


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (jb.models.MLP((19,)), (IMAGES,)),
        (nn.Sequential([standardized, nn.Conv(19, (3, 3)), nn.BatchNorm(True), nn.gelu, nn.log_softmax]), (IMAGES,)),
        (jb.models.ResNet((1, 1), width=19), (IMAGES,)),
        (jb.models.Transformer(38, 1, 2), (TOKENS,)),
        (jb.models.Transformer(38, 1, 2, num_classes=2, norm_first=False), (TOKENS, TOKENS)),
        (jb.models.Transformer(38, 1, 2, num_classes=2, patch=4), (IMAGES,)),
    ],
)
def test_trace(model, x, no_compilation):
    shapes = lenient()(jax.eval_shape)(model.init, jax.random.key(0), *x)
    with no_compilation():
        jb.trace(model, shapes, x if len(x) > 1 else x[0])


def test_numpy_s_leaves_stay_on_the_host_in_jax_s_types(no_compilation):
    params = {"w": np.ones((17, 19)), "steps": np.ones((17, 19), np.int64), "scale": 2.0}
    net = jb.trace(lambda p, x: x @ (p["scale"] * p["w"] * p["steps"]), params, np.ones((1, 17)))
    with no_compilation():
        arrays = net._graph.layout.match(params).arrays
    assert [(type(array), array.dtype) for array in arrays] == [
        (np.ndarray, t) for t in ("float32", "int32", "float32")
    ]


@pytest.mark.parametrize(
    "fixed",
    [
        lambda: jnp.tri(3, k=-1) + 2 * jnp.eye(3),
        lambda: jax.lax.div(jnp.arange(-7, 2), 2).reshape(3, 3),
        lambda: (jnp.arange(9.0).reshape(3, 3) * 1e9).astype(jnp.int32) / 1e9,
        lambda: -jax.lax.broadcasted_iota(jnp.float32, (3, 3), 1) / jnp.sqrt(7),
        lambda: jnp.arange(257, 266).astype(jnp.bfloat16).reshape(3, 3),
    ],
)
def test_constants_are_worked_out_as_jax_does(fixed):
    w, x = np.eye(3, dtype=np.float32), np.ones((1, 3, 3), np.float32)
    net = jb.trace(lambda w, x: (x * fixed()) @ w, w, x)
    assert_allclose(net.apply(w, x)[0], np.float32(lenient()(jax.jit(fixed))()), rtol=1e-6)
