import ast
import functools
import math
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds import extend, network
from tests.nets import mlp, worked_example
from tests.spectra import svd, with_spectrum

PACKAGE = pathlib.Path(jb.__file__).parent
FORMULAS = [path for name in ("measures", "rates", "bounds") for path in (PACKAGE / name).glob("_[a-z]*.py")]
FORMULAS = [path for path in FORMULAS if "@host_formula(" in path.read_text(encoding="utf-8")]


@pytest.mark.parametrize("path", FORMULAS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_our_formulas_use_only_the_kit(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxbounds"):
            assert node.module.startswith(("jaxbounds.extend", f"jaxbounds.{path.parent.name}.")) or [
                alias.name for alias in node.names
            ] == ["measures"]
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_"), node.attr


def test_the_walk_through():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (PACKAGE.parent / "docs/extending.md").read_text("utf-8"), re.S):
        exec(block, names)
    run, row, x = names["run"], names["table"].iloc[-1], np.float64(names["x"]).reshape(len(names["x"]), -1)
    kernels, initial = ([np.float64(w) for w in jax.tree.leaves(tree)] for tree in (run.params, run.initial))
    hidden = np.maximum(x @ kernels[0], 0)
    assert row["measures.silence.zeros"] == pytest.approx((hidden == 0).mean(), abs=1e-4)
    assert row["measures.largest_unit.Dense_0"] == pytest.approx(np.linalg.norm(kernels[0], axis=0).max())
    spectra = [svd(now - before) for now, before in zip(kernels, initial, strict=True)]
    assert row["measures.learned_rank"] == pytest.approx(sum((s**2).sum() / s[0] ** 2 for s in spectra), rel=1e-3)

    margins, n, margin = (hidden @ kernels[1])[:, 0] * np.where(names["y"], 1, -1), len(x), row["margin"]
    powers = np.log([margin, *map(np.linalg.norm, kernels)]) / math.log(1.01)
    powers = np.append(np.floor(powers[0]), np.ceil(powers[1:]))
    margin, *norms = 1.01**powers
    cost = np.log(1.5 * (abs(powers) + 1) * (abs(powers) + 2)).sum()
    capacity = 2 * (math.sqrt(4 * math.log(2)) + 1) * math.prod(norms) * np.linalg.norm(x) / (margin * n)
    exact = np.clip(1 - margins / margin, 0, 1).mean() + capacity + 3 * math.sqrt((math.log(20) + cost) / (2 * n))
    assert exact <= row["bounds.frobenius_bound"] <= 1.021 * exact


@extend.formula
def roles(
    weights, seen: extend.Sample, gamma: extend.Margin = None, start: extend.Reference = None, delta=7, margin=-1
):
    return extend.measure(gamma + weights.minus(start).log_group_norms(1, 1)[0], terms={"plain": delta * margin})


def test_annotations_decide_what_an_argument_is_and_names_do_not():
    net, params, reference, _, _, sample = worked_example(True)
    result = roles(net, params, sample, start=reference)
    # The default margin is the least, and |A − I| adds up to 8.
    assert (result.value, result.terms["plain"]) == (pytest.approx(sample.margins.min() + math.log(8)), -7)
    assert "roles = " in repr(result)
    with pytest.raises(ValueError, match="gamma must be positive"):
        roles(net, params, sample, -1.0)
    with pytest.raises(ValueError, match="seen must be the result of observe"):
        roles(net, params, None)


def test_bad_values_flag_a_users_formula(no_compilation):
    net, params, reference, _, _, sample = worked_example(True)
    broken = jax.tree.map(lambda leaf: leaf * np.float32(np.nan), params)
    roles(net, params, sample, 1.0, reference)
    with no_compilation():
        results = roles(net, reference, sample, 2.0, reference), roles(net, params, sample, 3.0, broken)
    assert [result.status for result in results] == [jb.Status.WRONG_SAMPLE, jb.Status.NONFINITE_WEIGHTS]
    assert np.isnan([result.value for result in results]).all()
    assert jax.jit(lambda gamma: roles(net, params, sample, gamma).status)(-1.0) == jb.Status.BAD_OPTION


def test_mistakes_in_a_formula_are_named():
    net, params, *_ = worked_example(True)
    with pytest.raises(ValueError, match=r"must take \(weights"):
        extend.formula(lambda net, params: 0)
    with pytest.raises(ValueError, match="one number"):
        extend.formula(lambda weights: extend.measure(weights.log_group_norms(2, 2)))(net, params)
    with pytest.raises(jb.UnsupportedError, match=r"^mine needs layers without biases, but layer '0' has one"):
        extend.formula(name="mine")(lambda weights: extend.dense_chain(weights.net).require_no_biases())(net, params)


def test_rates_count_the_draws_and_not_the_margins():
    _, params, _, x, y, _ = worked_example(False)
    x, y = x.reshape(2500, 4, 2), y.reshape(2500, 4)
    net = jb.trace(mlp, params, x)
    rate = jb.rates.parameter_count(net, params, jb.observe(net, params, x, y))
    assert rate.value == pytest.approx(math.sqrt(12 * 2 / 2500))


def test_an_operation_that_lacks_a_rule_cannot_be_built():
    class Cube(network.Operation):
        label, gain, max_gain = "cube", math.inf, math.inf

    with pytest.raises(TypeError, match="log_paths"):
        Cube()


@pytest.mark.never_low
@pytest.mark.parametrize(
    ("shape", "axis"), [((2**24,), None), ((2**22, 4), 0), ((4, 2**22), 1), ((2**12, 2**12), None)]
)
def test_long_sums_err_as_little_as_the_allowances_assume(shape, axis):
    """Equal terms are the worst case: added one by one, these would be off by a tenth or more."""
    terms = np.full(shape, 0.1, np.float32)
    terms[(0,) * len(shape)] = 1
    for power in (1, 2):
        found = jax.jit(functools.partial(extend.log_norm, axis=axis, power=power))(terms)
        exact = np.log((np.float64(terms) ** power).sum(axis)) / power
        np.testing.assert_allclose(found, exact, rtol=2.0**-22, atol=160 * 2.0**-24)
    margins = np.full(shape, 0.9, np.float32)
    risk = jax.jit(jb.ramp_risk)(margins, 1.0)
    np.testing.assert_allclose(risk, 1 - float(margins.flat[0]), rtol=163 * 2.0**-24)


@pytest.mark.never_low
@pytest.mark.parametrize("shape", [(3, 3), (16, 200), (200, 150)])
def test_singular_values_err_as_little_as_the_allowances_assume(shape):
    for seed, decay in enumerate((1.0, 0.9, 0.1)):
        matrix = with_spectrum(seed, shape, decay ** np.arange(min(shape)))
        for function in (jb.linalg.singular_values, jb.linalg.host_singular_values):
            assert np.abs(np.asarray(function(matrix)) - svd(matrix)).max() <= max(*shape, 16) * 2.0**-23
