"""Small networks shared by the tests. Parameters are lists of {"w", "b"}, with Flax's kernel layout."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds._base import filtered_jit, usual_promotion

lenient = usual_promotion  # for running a model that is written as users write them


_compiled = functools.cache(filtered_jit)


def known(function, *arguments, **options):
    return function(*arguments, **options)


def traced(function, *arguments, **options):
    """Under `jit`, with a margin and a δ as arrays, so that each new value compiles nothing."""
    numbers = {name: np.asarray(options[name], np.float32) for name in ("margin", "delta") if name in options}
    return _compiled(function)(*arguments, **options | numbers)


each_way = pytest.mark.parametrize("way", [known, traced])


def mlp(params, x, activation=jax.nn.relu):
    for index, layer in enumerate(params):
        x = (activation(x) if index else x) @ layer["w"]
        if "b" in layer:
            x = x + layer["b"].reshape(*[1] * (x.ndim - 1), -1)
    return x


def random_params(seed, sizes, *, bias=True):
    rng = np.random.default_rng(seed)
    layers = [
        {"w": (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)} for shape in itertools.pairwise(sizes)
    ]
    for layer in layers if bias else ():
        layer["b"] = rng.normal(scale=0.3, size=layer["w"].shape[1]).astype(np.float32)
    return layers


class Case(NamedTuple):
    net: Any
    params: Any
    reference: Any
    x: Any
    y: Any
    sample: Any


@functools.cache
def worked_example(biases):
    """Two ReLU layers whose every measure, rate and bound was computed independently in float64, at γ = 2."""
    array = functools.partial(np.array, dtype=np.float32)
    params = [{"w": array([[1, 2], [0, -1], [2, 2]]).T}, {"w": array([[1, 0, -2], [3, 1, 0]]).T}]
    reference = None
    if biases:
        params[0]["b"], params[1]["b"] = array([0.5, 0, -1]), array([0.25, -0.5])
        reference = [{"w": array(np.eye(*layer["w"].shape)), "b": 0 * layer["b"]} for layer in params]
    x, y = np.tile(array([[1, 0], [0, 1], [0, -1], [0.6, 0.8]]), (2500, 1)), np.ones(10_000, int)
    net = jb.trace(mlp, params, x[:1])
    return Case(net, params, reference, x, y, jb.observe(net, params, x, y, reference=reference))
