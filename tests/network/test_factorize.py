import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from scipy.special import softmax

import jaxbounds as jb
from jaxbounds import cli
from tests.nets import lenient

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _usual_promotion():
    with lenient():
        yield


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def linear(w, x):
    return x @ w


def by_the_formula(w, x, gradients, rank):
    """In float64, with both moments formed in full."""

    def root(rows, share):
        moments = np.float64(rows).T @ rows
        return np.linalg.cholesky(moments + share * np.diag(np.diag(moments) + np.median(np.diag(moments))))

    before, after = root(x, 1e-3), root(gradients, 0.1)
    left, values, right = np.linalg.svd(before.T @ w @ after, full_matrices=False)
    return np.linalg.solve(before.T, left[:, :rank] * values[:rank] @ right[:rank]) @ np.linalg.inv(after)


@pytest.mark.parametrize("shape", [(12, 7), (7, 12)])
@pytest.mark.parametrize("huge", [1, 1e4])
def test_the_cut_by_the_loss_is_the_formulas(shape, huge):
    w, x, y = normal(*shape), normal(200, shape[0]), normal(200, shape[1])
    x[:, 0] *= huge
    scales = np.geomspace(1, 10, shape[1], dtype=np.float32)

    def loss(outputs, targets):
        return (outputs * targets * scales).sum(-1)

    found = jb.truncate(jb.trace(linear, w, x), w, rank=3, inputs=x, labels=y, loss=loss)
    assert_allclose(x @ (found - w), x @ (by_the_formula(w, x, y * scales, 3) - w), atol=0.05)


def test_class_labels_guide_by_the_cross_entropy_also_under_jit():
    w, x, y = normal(10, 6), normal(300, 10), RNG.integers(6, size=300)
    net, expected = jb.trace(linear, w, x), by_the_formula(w, x, softmax(np.float64(x @ w), 1) - np.eye(6)[y], 2)
    assert_allclose(jax.jit(lambda w: jb.truncate(net, w, budget=32, inputs=x, labels=y))(w), expected, atol=3e-3)
    with pytest.raises(ValueError, match="pass inputs="):
        jb.truncate(net, w, rank=2, labels=y)


@pytest.mark.parametrize("loss", [None, lambda outputs, targets: ((outputs - targets) ** 2).sum(-1)])
def test_a_budget_goes_to_the_layer_that_matters(loss):
    def model(p, x):
        return 1e-3 * jnp.tanh(x @ p["idle"]) + jnp.tanh(x @ p["busy"])

    params, x = {"idle": normal(16, 16), "busy": normal(16, 16) / 8}, normal(400, 16)
    net = jb.trace(model, params, x)
    assert jb.factorize(net, params, budget=256 + 32, inputs=x, loss=loss).ranks == {"idle": 1, "busy": 16}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(2, name="attention")(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(16, name="mlp")(nn.tanh(x)), None


class Language(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        embed = nn.Embed(40, 16, name="embed")
        blocks = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=2
        )
        return embed.attend(blocks(name="blocks")(4 * embed(tokens), mask[:, None, None] > 0)[0])


def text(length, filler=0):
    tokens, mask = np.random.default_rng(1).integers(40, size=(length, 24)).T, np.arange(length) < 4
    return np.where(mask, tokens, filler), np.tile(mask, (24, 1)).astype(np.int32)


@pytest.fixture(scope="module")
def language():
    with lenient():
        params = jax.jit(Language().init)(jax.random.key(0), *text(6))
        net = jb.trace(Language(), params, text(6))
        return net, params, jb.factorize(net, params, budget=0.6, inputs=text(6))


def test_scanned_blocks_attention_and_a_tied_head(language):
    net, params, small = language
    cut = jb.truncate(net, params, budget=0.6, inputs=text(6, filler=7))
    assert len({rank for name, rank in small.ranks.items() if "blocks" in name}) > 2
    for x in (text(6), text(9)):
        assert_allclose(jax.jit(small.apply)(small.params, x), jax.jit(Language().apply)(cut, *x), atol=2e-3)
    matrices, (before, after) = (
        40 * 16 + 10 * 256,
        (sum(map(np.size, jax.tree.leaves(t))) for t in (params, small.params)),
    )
    assert 0.57 * matrices < after - (before - matrices) <= 0.6 * matrices


def test_factors_are_fine_tuned_traced_again_and_saved(language, tmp_path):
    small, x, optimizer = language[2], text(6), optax.adam(1e-2)
    labels = np.where(x[1], (x[0] + 1) % 40, -100)

    @jax.jit
    def step(params, state):
        loss, slope = jax.value_and_grad(lambda p: jb.training.cross_entropy(small.apply(p, x), labels).mean())(params)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state, loss

    params, state, first = step(small.params, optimizer.init(small.params))
    for _ in range(40):
        params, state, _ = step(params, state)
    small.save(tmp_path / "small.safetensors", params)
    again = jb.checkpoints.load_factored(tmp_path / "small.safetensors", Language())
    jax.tree.map(np.testing.assert_array_equal, again.params, params)
    sample = jb.observe(jb.trace(again.apply, again.params, x), again.params, x, labels).check()
    assert again.ranks == small.ranks and sample.loss == pytest.approx(float(step(params, state)[2]), rel=1e-3)
    assert sample.loss < first / 2


class Vision(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = (
            nnx.Conv(3, 12, (3, 3), 2, rngs=rngs),
            nnx.BatchNorm(12, use_running_average=True, rngs=rngs),
        )
        self.grouped, self.head = (
            nnx.Conv(12, 16, (3, 3), feature_group_count=2, rngs=rngs),
            nnx.Linear(16, 9, rngs=rngs),
        )

    def __call__(self, x):
        return nnx.log_softmax(self.head(nnx.relu(self.grouped(nnx.relu(self.norm(self.first(x))))).mean((1, 2))))


def test_convolutions_with_batch_norm_in_nnx(tmp_path):
    model, x, y = Vision(nnx.Rngs(0)), normal(50, 6, 6, 3), RNG.integers(9, size=50)
    model.norm.var = nnx.BatchStat(jnp.linspace(0.1, 3, 12))
    graph, params = nnx.split(model)
    net, options = jb.trace(model, params, x), {"rank": 2, "inputs": x, "labels": y}
    expected = nnx.merge(graph, jb.truncate(net, params, **options))(x)
    jb.factorize(net, params, **options).save(tmp_path / "small.safetensors")
    small = jb.checkpoints.load_factored(tmp_path / "small.safetensors", Vision(nnx.Rngs(1)))
    assert_allclose(jax.jit(small.apply)(small.params, x), expected, atol=1e-4)
    program = jax.make_jaxpr(small.apply)(small.params, x)
    formed = {variable.aval.shape for equation in program.eqns for variable in equation.outvars}
    assert not formed & {(3, 3, 3, 12), (27, 12), (3, 3, 6, 16), (16, 9)}
    again = jb.trace(small.apply, small.params, x)
    assert jb.bounds.spectral_margin(again, small.params, jb.observe(again, small.params, x, y)).check().value > 1


def test_a_reference_rank_zero_and_a_rank_that_does_not_pay():
    params, start, x = [normal(8, 8), normal(8, 8), normal(8, 8)], [normal(8, 8)] * 3, normal(5, 8)
    net, options = jb.trace(lambda p, x: x @ p[0] @ p[1] @ p[2], params, x), {"rank": [0, 2, 6], "reference": start}
    small = jb.factorize(net, params, **options)
    assert_allclose(small.apply(small.params, x), net.apply(jb.truncate(net, params, **options), x), atol=1e-3)
    assert list(small.params[2]) == ["whole"]
    with pytest.raises(jb.UnsupportedError, match="trace"):
        jb.factorize(jb.matrices(params), params, rank=1)


def test_no_other_file_is_replaced_or_read(tmp_path):
    w, path = normal(8, 8), tmp_path / "model.safetensors"
    small = jb.factorize(jb.trace(linear, w, w), w, rank=1)
    save_file({"w": w}, path)
    for call in (lambda: small.save(path), lambda: jb.checkpoints.load_factored(path, linear)):
        with pytest.raises(ValueError, match="holds no factors"):
            call()
    save_file({"w": w}, path, {"jaxbounds.factored": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match="format 2"):
        jb.checkpoints.load_factored(path, linear)
    small.save(path)
    again = jb.checkpoints.load_factored(path, linear)
    assert_allclose(again.apply(again.params, np.eye(8, dtype=np.float32)), jb.linalg.truncate(w, 1), atol=1e-4)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    w, x = normal(20, 2) @ normal(2, 10), normal(200, 20)
    Path("model.py").write_text("def model(params, x):\n    return x @ params['w']\n")
    np.savez("w.npz", w=w)
    np.savez("data.npz", x=x, y=(y := (x @ w).argmax(1)))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["factorize", "model.py", "data.npz", "w.npz", "--budget", "0.3"])
    loss = -np.log(softmax(np.float64(x @ w), 1)[np.arange(200), y]).mean()
    assert f"before {loss:.4f}, after {loss:.4f}" in capsys.readouterr().out
    assert jb.checkpoints.load("factors.safetensors")["w"]["left"].shape == (20, 2)
