import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbounds as jb
from tests.zoo import random_variables

PARAMS = {"w": np.eye(4, dtype=np.float32)}
X = np.ones((1, 4), np.float32)
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x - x[:1],
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.cumsum(x, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: x / jnp.abs(x).max(),
        lambda x: x @ x.T @ x,
        lambda x: jnp.ones((len(x), len(x))) @ x,
        lambda x: x.reshape(4, -1).T,
        lambda x: x.T.reshape(-1, 4),
        lambda x: x[np.zeros(len(x), int)],
        lambda x: jax.lax.cond(True, lambda x: x - x.mean(0), lambda x: x, x),
    ],
)
def test_mixing_examples(mix):
    with pytest.raises(ValueError, match="mixes the examples"):
        jb.trace(lambda p, x: mix(x) @ p["w"], PARAMS, X)


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        (lambda p, x: x @ PARAMS["w"], PARAMS, "does not depend on params"),
        (lambda p, x: p["w"], PARAMS, "does not depend on x"),
        (lambda p, x: jax.nn.relu(x), {}, "no layers"),
        (lambda p, x: x ** p["w"][0], PARAMS, "no layers"),
        (lambda p, x: (x @ p["w"], x), PARAMS, "not one array"),
        (lambda p, x: x @ p["w"][:3], PARAMS, r"failed on an input of shape \(1, 4\)"),
        (lambda p, x: (x @ p["w"]).T, PARAMS, "first axis must be the batch"),
        (lambda p, x: x @ p["w"] * len(x), PARAMS, "depends on the batch size"),
        ("resnet", PARAMS, "model must be"),
    ],
)
def test_not_a_network(model, params, message):
    with pytest.raises(ValueError, match=message):
        jb.trace(model, params, X)


class Trained(nn.Module):
    layer: str

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Dense(3)(x)
        return nn.BatchNorm(not train)(x) if self.layer == "batch norm" else nn.Dropout(0.5)(x, not train)


@pytest.mark.parametrize("layer", ["batch norm", "dropout"])
def test_training_mode(layer):
    model = Trained(layer)
    variables = jax.eval_shape(lambda: model.init(KEY, X, False))
    with pytest.raises(ValueError, match=f"{layer} in training mode.*call_kwargs"):
        jb.trace(model, variables, X)
    assert jb.trace(model, variables, X, call_kwargs={"train": False}).layer_names == ("Dense_0",)

    rngs = nnx.Rngs(0)
    last = nnx.BatchNorm(3, rngs=rngs) if layer == "batch norm" else nnx.Dropout(0.5, rngs=rngs)
    module = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), last)
    with pytest.raises(ValueError, match=rf"{layer}.*model\.eval"):
        jb.trace(module, nnx.state(module, nnx.Param), X)
    module.eval()
    assert jb.trace(module, nnx.state(module), X).layer_names == ("layers/0",)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (nn.LayerNorm(), "layer norm.*after layer 'layers_0'"),
        (nn.MultiHeadDotProductAttention(2), "attention.*after layer 'layers_1/"),
        (nn.PReLU(), "learned slope"),
        (jnp.floor, "floor.*after layer 'layers_0'"),
        (lambda x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1], "while"),
    ],
)
def test_no_gain_but_margins_and_norms(middle, message):
    model = nn.Sequential([nn.Dense(4), middle, lambda x: x.mean(1), nn.Dense(3)])
    x, y = np.random.default_rng(0).normal(size=(6, 5, 4)).astype(np.float32), np.arange(6) % 3
    params = random_variables(model, x)
    net = jb.trace(model, params, x)
    sample = jb.observe(net, params, x, y)
    logits = np.array(jax.jit(model.apply)(params, x))
    own = logits[np.arange(6), y]
    logits[np.arange(6), y] = -np.inf
    np.testing.assert_allclose(sample.margins, own - logits.max(1), atol=1e-5)
    first = np.linalg.svd(params["params"]["layers_0"]["kernel"], compute_uv=False)
    np.testing.assert_allclose(jb.singular_values(net, params)[0], first, rtol=1e-4)
    with pytest.raises(jb.UnsupportedError, match=message):
        jb.measures.lipschitz(net, params)
    with pytest.raises(jb.UnsupportedError, match=message):
        jb.bounds.spectral_margin(net, params, sample)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"v": PARAMS["w"]}, "lacks w, and it has v besides"),
        ({"w": np.eye(3)}, r"'w' has shape \(3, 3\)"),
        ({"w": np.ones((2, 4, 4))}, "use sweep"),
        ({"w": np.eye(4) * 1j}, "complex"),
    ],
)
def test_tree_that_does_not_match(params, message):
    net = jb.trace(lambda p, x: x @ p["w"], PARAMS, X)
    with pytest.raises(ValueError, match=message):
        jb.spectral_norms(net, params)
    with pytest.raises(ValueError, match=f"reference.*{message}"):
        jb.measures.spectral_complexity(net, PARAMS, reference=params)
