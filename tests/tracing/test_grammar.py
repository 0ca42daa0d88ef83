"""Models drawn from a grammar of operations: the graph is the model, and no Jacobian is steeper than the bound."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests.nets import lenient

SHAPE = (4, 4)
NUMBERS = ("NWC", "WIO", "NWC")

# Each takes a 4×4 weight and a batch of 4 positions with 4 channels, and keeps that shape.
STEPS = {
    "dense": lambda w, h: h @ w,
    "mixer": lambda w, h: jnp.einsum("bpc,pq->bqc", h, w),
    "conv": lambda w, h: lax.conv_general_dilated(h, jnp.stack([w, w.T, -w]), (1,), "SAME", None, None, NUMBERS),
    "depthwise": lambda w, h: lax.conv_general_dilated(h, w[:3, None], (1,), "SAME", None, None, NUMBERS, 4),
    "lora": lambda w, h: h @ (jnp.eye(4) + w[:, :1] @ w[:1]),
    "half": lambda w, h: h @ w.astype(jnp.bfloat16),
    "scale": lambda w, h: h * w[0],
    "batch norm": lambda w, h: (h - w[0]) * lax.rsqrt(w[1] ** 2 + 0.1) * w[2] + w[3],
    "positions": lambda w, h: h + w,
    "fixed": lambda w, h: 1 - h * np.float32([3, -1, 0.5, 0]),
    "mask": lambda w, h: jnp.where(np.tri(4, dtype=bool), h, 0.5),
    "relu": lambda w, h: jax.nn.relu(h),
    "gelu": lambda w, h: jax.nn.gelu(h),
    "leaky": lambda w, h: jax.nn.leaky_relu(h, -2.0),
    "sigmoid": lambda w, h: jax.nn.sigmoid(h),
    "sort": lambda w, h: jnp.sort(h, 2),
    "max pool": lambda w, h: lax.reduce_window(h, -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"),
    "sum pool": lambda w, h: lax.reduce_window(h, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME"),
    "centre": lambda w, h: h - h.mean(2, keepdims=True),
    "transpose": lambda w, h: h.swapaxes(1, 2),
    "roll": lambda w, h: jnp.roll(h, 1, 1),
    "repeat": lambda w, h: jnp.repeat(h[:, ::2], 2, 1),
    "pick": lambda w, h: h[:, :, np.array([0, 0, 0, 3])],
    "pad": lambda w, h: jnp.pad(h[:, 1:3], ((0, 0), (1, 1), (0, 0)), "reflect"),
    "scan": lambda w, h: lax.scan(lambda h, row: (jnp.tanh(h * row), None), h, w[:2])[0],
}
JOINS = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "maximum": jnp.maximum,
    "concatenate": lambda a, b: jnp.concatenate([a[..., :2], b[..., :2]], 2),
}
PROGRAMS = st.recursive(
    st.sampled_from(list(STEPS)),
    lambda parts: st.tuples(st.sampled_from(["then", *JOINS]), parts, parts),
    max_leaves=5,
)


def run(program, weights, h):
    if isinstance(program, str):
        return STEPS[program](next(weights), h)
    kind, first, second = program
    result = run(first, weights, h)
    return run(second, weights, result) if kind == "then" else JOINS[kind](result, run(second, weights, h))


@settings(max_examples=40)
@given(st.lists(PROGRAMS, min_size=2, max_size=3), st.integers(0, 2**31))
def test_the_graph_is_the_model_and_the_bound_holds(programs, seed):
    def model(params, x):
        weights = iter(params)
        h = x @ next(weights)
        for program in programs:
            h = run(program, weights, h)
        return h.reshape(len(x), -1)

    rng = np.random.default_rng(seed)
    params, x = list(rng.standard_normal((16, *SHAPE), np.float32)), rng.standard_normal((32, *SHAPE), np.float32)
    net = jb.trace(model, params, x[:1])

    @jax.jit
    def both(params):
        with lenient():
            own = model(params, x), jax.vmap(jax.jacfwd(lambda one: model(params, one[None])))(x)
        return *own, net.apply(params, x)

    logits, jacobians, found = both(params)
    bound = jb.measures.lipschitz(net, params, upper=True).value
    assert_allclose(found, logits, atol=1e-4 * np.abs(logits).max())
    assert np.linalg.norm(np.float64(jacobians).reshape(32, 16, 16), 2, (1, 2)).max() <= bound * (1 + 1e-6)
