import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxbounds as jb
from tests.nets import mlp, random_params, worked_example

PARAMS = random_params(0, (5, 7, 3))
RNG = np.random.default_rng(1)
X, Y = RNG.normal(size=(23, 5)).astype(np.float32), RNG.integers(3, size=23)
NET = jb.trace(mlp, PARAMS, X)


def assert_matches_numpy(sample):
    hidden = np.maximum(X.astype(np.float64) @ PARAMS[0]["w"] + PARAMS[0]["b"], 0)
    logits = hidden @ PARAMS[1]["w"] + PARAMS[1]["b"]
    margins = np.array([row[y] - np.delete(row, y).max() for row, y in zip(logits, Y, strict=True)])
    assert (sample.status, sample.size) == (0, 23)
    np.testing.assert_allclose(sample.margins, margins, atol=1e-5)
    assert sample.error == pytest.approx(np.mean(margins <= 0))
    np.testing.assert_allclose(sample.activation_norms, [np.linalg.norm(a) for a in (X, hidden)], rtol=1e-5)
    np.testing.assert_allclose(sample.patch_norms, [np.linalg.norm(a, axis=1).max() for a in (X, hidden)], rtol=1e-5)
    figures = [sample.input_norm, sample.max_input_norm, sample.max_input_entry]
    np.testing.assert_allclose(figures, [np.linalg.norm(X), np.linalg.norm(X, axis=1).max(), abs(X).max()], rtol=1e-5)


@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_chunks_do_not_matter(batch_size):
    assert_matches_numpy(jb.observe(NET, PARAMS, X, Y, batch_size=batch_size))


def test_memory_mapped_inputs_go_chunk_by_chunk(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_matches_numpy(jb.observe(NET, PARAMS, np.load(tmp_path / "x.npy", mmap_mode="r"), Y, batch_size=5))


@pytest.mark.parametrize("labels", [list(Y), Y.astype(float), Y[:, None], np.eye(3)[Y], Y.astype(np.uint8)])
def test_label_formats(labels):
    assert_matches_numpy(jb.observe(NET, PARAMS, X, labels))


def test_two_classes_as_signs():
    params = {"w": np.float32([[0, 1]])}
    net, x = jb.trace(lambda p, x: x @ p["w"], params, X[:, :1]), np.float32([[1], [2], [3]])
    assert jb.observe(net, params, x, [1, -1, 1]).margins.tolist() == [1, -2, 3]
    assert jb.observe(net, params, x, [1, -1, 0]).status == jb.Status.BAD_LABEL


@pytest.mark.parametrize(("biases", "margins"), [(False, [6, 8, 1, 10]), (True, [4.25, 6.25, 0.25, 8.25])])
def test_worked_example(biases, margins):
    np.testing.assert_allclose(worked_example(biases).sample.margins, np.tile(margins, 2500), rtol=1e-6)


def test_patch_norms_of_a_grouped_convolution_on_raw_bytes():
    x = RNG.integers(256, size=(3, 5, 5, 4)).astype(np.uint8)
    model = nn.Conv(2, (2, 2), strides=2, padding="VALID", feature_group_count=2)
    params = model.init(jax.random.key(0), x[:1] / 1)
    sample = jb.observe(jb.trace(model, params, x), params, x, None)
    patches = [
        image[i : i + 2, j : j + 2, g : g + 2] for image in x / 1 for i in (0, 2) for j in (0, 2) for g in (0, 2)
    ]
    assert sample.patch_norms[0] == pytest.approx(max(map(np.linalg.norm, patches)), rel=1e-5)
    assert sample.input_norm == pytest.approx(np.linalg.norm(x.ravel() / 1), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_extreme_inputs(scale):
    expected = scale * np.linalg.norm(X.astype(np.float64))
    assert jb.observe(NET, PARAMS, X * np.float32(scale), Y).input_norm == pytest.approx(expected, rel=1e-4, abs=0)


def test_bad_values_are_flagged():
    broken = [{**PARAMS[0], "b": PARAMS[0]["b"] - np.inf}, PARAMS[1]]
    for sample, status, words in [
        (jb.observe(NET, broken, X, Y), jb.Status.NONFINITE_WEIGHTS, "weights"),
        (jb.observe(NET, PARAMS, np.where(X > 1.5, np.nan, X), Y), jb.Status.NONFINITE_OUTPUTS, "inputs"),
        (jb.observe(NET, PARAMS, X, np.where(Y == 2, 7, Y)), jb.Status.BAD_LABEL, "label"),
    ]:
        assert sample.status == status
        assert np.isnan(sample.error)
        assert np.isnan(jb.margin_error(sample.margins))
        with pytest.raises(ValueError, match=words):
            sample.check()


def test_bad_arguments():
    with pytest.raises(ValueError, match="empty"):
        jb.observe(NET, PARAMS, X[:0], Y[:0])
    with pytest.raises(ValueError, match=r"x has shape \(23, 4\)"):
        jb.observe(NET, PARAMS, X[:, :4], Y)
    with pytest.raises(ValueError, match="labels have shape"):
        jb.observe(NET, PARAMS, X, Y[:5])
    with pytest.raises(ValueError, match="batch_size"):
        jb.observe(NET, PARAMS, X, Y, batch_size=0)
    with pytest.raises(ValueError, match="ends in a sigmoid"):
        jb.observe(jb.trace(lambda p, x: jax.nn.sigmoid(mlp(p, x)[:, 0]), PARAMS, X), PARAMS, X, Y > 0)


def test_temporary_memory_grows_by_a_few_numbers_an_example():
    params = random_params(0, (64, 256, 3))
    net = jb.trace(mlp, params, np.ones((1, 64), np.float32))

    def temporary_bytes(n):
        shapes = jax.ShapeDtypeStruct((n, 64), np.float32), jax.ShapeDtypeStruct((n,), np.int32)
        lowered = jax.jit(lambda p, x, y: jb.observe(net, p, x, y, batch_size=100)).lower(params, *shapes)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(100_000) - temporary_bytes(1000) < 100_000 * 4 * 6
