"""One table for several architectures, and the disagreement between runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbounds as jb
from tests.nets import mlp, random_params

X, Y = np.random.default_rng(0).standard_normal((40, 4), np.float32), np.arange(40) % 3
SIZES = {"width5_seed0": (4, 5, 3), "width6_seed0": (4, 6, 6, 3), "width5_seed1": (4, 5, 3)}
RUNS = {name: random_params(seed, sizes, bias=False) for seed, (name, sizes) in enumerate(SIZES.items())}
OPTIONS = {"train": (X, Y), "columns": ["measures.lipschitz", "rates.unit_wise"], "progress": False}


@pytest.fixture(scope="module")
def nets():
    return {name: jb.trace(mlp, params, X) for name, params in RUNS.items()}


def test_a_net_for_each_run(nets, tmp_path, monkeypatch):
    batches = iter([(X[:30], Y[:30]), (X[30:], Y[30:])])
    table = jb.evaluate(nets, RUNS, **OPTIONS | {"train": batches}, output=tmp_path / "t.csv")
    products = [np.prod([np.linalg.norm(layer["w"], 2) for layer in params]) for params in RUNS.values()]
    assert_allclose(table["measures.lipschitz"], products, rtol=1e-4)
    assert table["rates.unit_wise"].isna().tolist() == [False, True, False]
    assert table.attrs["skipped"]["rates.unit_wise"].startswith("for 1 of the 2 nets")
    monkeypatch.setattr("jaxbounds.sweeps._engine.Engine.begin", lambda *_: pytest.fail("a row was computed again"))
    assert jb.evaluate(nets.get, RUNS, **OPTIONS, output=tmp_path / "t.csv").equals(table)
    assert jb.read_table(tmp_path / "t.csv").equals(table)


def test_a_run_with_no_net_or_a_column_for_none(nets):
    with pytest.raises(ValueError, match="'width6_seed0' is not among the keys of net"):
        jb.evaluate({"width5_seed0": nets["width5_seed0"]}, RUNS, **OPTIONS)
    with pytest.raises(jb.UnsupportedError, match="ten singular values"):
        jb.evaluate(nets, RUNS, columns="measures.power_law_exponent")


def test_disagreement(nets):
    first, deep, second = (np.argmax(mlp(params, X), 1) for params in RUNS.values())
    table = jb.evaluate(nets, RUNS, columns=[], unlabelled=X, hyperparameters="names", progress=False)
    share = np.mean(first != second)
    assert_allclose(table["measures.disagreement"], [share, np.nan, share])
    (net, params), (other_net, other), _ = zip(nets.values(), RUNS.values(), strict=True)
    assert jb.disagreement(net, params, other, X, other_net=other_net).value == pytest.approx(np.mean(first != deep))
    assert jb.disagreement(net, params, params, 0 * X).value == 1
