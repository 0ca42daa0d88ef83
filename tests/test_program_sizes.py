"""The wait for a first call is the compiler's, and it grows with the number of programs and with their lines."""

import jax
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.margins import Targets, _pass
from jaxbounds.network import bind
from tests.conftest import compilations
from tests.nets import mlp, random_params

X, Y = np.ones((500, 100), np.float32), np.zeros(500, np.int32)
# Each is about a fifth above today's size. The first is what a direct call compiles, and the others what `jit` does.
PROGRAMS = {
    "a chunk's scores": (
        lambda net, p, s: _pass._score_chunk(bind(net, p), X, Targets(Y), False, False, True),
        430,
        720,
    ),
    "observe": (lambda net, p, s: jb.observe(net, p, X, Y), 2000, 2950),
    "spectral_norms": (lambda net, p, s: jb.spectral_norms(net, p), 1800, 2000),
    "bounds.spectral_margin": (jb.bounds.spectral_margin, 4250, 5050),
    "bounds.rank_sparse": (jb.bounds.rank_sparse, 4950, 5750),
    "bounds.holdout": (jb.bounds.holdout, 1000, 1200),
}


@pytest.mark.parametrize(("hidden_layers", "column"), [(2, 0), (40, 1)])
def test_lowered_programs_stay_small(hidden_layers, column):
    params = random_params(0, (100, *[64] * hidden_layers, 10))
    net = jb.trace(mlp, params, X)
    sample = jax.eval_shape(lambda params: jb.observe(net, params, X, Y), params)
    for name, (function, *limits) in PROGRAMS.items():
        assert jax.jit(function).lower(net, params, sample).as_text().count("\n") <= limits[column], name


def test_first_calls_compile_only_the_pass_and_the_check():
    params = random_params(0, (100, 63, 63, 10))
    jax.clear_caches()
    before = len(compilations)
    net = jb.trace(mlp, params, X)
    sample = jb.observe(net, params, X, Y)
    for function in (jb.spectral_norms, jb.measures.lipschitz, jb.measures.spectral_complexity):
        function(net, params)
    for function in (jb.rates.spectral_margin, jb.bounds.spectral_margin, jb.bounds.rank_sparse, jb.bounds.holdout):
        function(net, params, sample)
    table = jb.evaluate(net, [params] * 2, train=(X, Y), test=(X[:123], Y[:123]), reference="identity", progress=False)
    assert table.shape[1] > 30
    assert len(compilations) - before == 2


def test_a_bound_stays_small_on_a_tpu():
    params = random_params(0, (100, 64, 64, 10))
    net = jb.trace(mlp, params, X)
    sample = jax.eval_shape(lambda params: jb.observe(net, params, X, Y), params)
    lowered = jax.jit(jb.bounds.spectral_margin).trace(net, params, sample).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("\n") <= 2700
