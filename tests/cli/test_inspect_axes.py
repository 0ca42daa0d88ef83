import json
from pathlib import Path

import flax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import jaxbounds as jb
from jaxbounds import cli

RNG = np.random.default_rng(0)
MODEL = """
import flax.linen as nn

class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.LayerNorm()(nn.Dense(32)(x)), None

class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=6)
        return blocks(name="blocks")(x, None)[0]
"""


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as end:
            cli.main(["inspect", *arguments, "--json"])
        out, err = capsys.readouterr()
        return err if end.value.code else json.loads(out)

    return call


def figures(found):
    return {row["name"]: (row.get("largest"), row.get("rank")) for row in found["weights"]}


def true(matrix, rank):
    return pytest.approx(np.linalg.norm(np.float64(matrix), 2), rel=1e-6), rank


def save_msgpack(tree):
    Path("w.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))


def test_a_kernel_is_read_only_if_the_file_says_that_it_is_pytorchs(inspect):
    tensors = {"conv.weight": RNG.standard_normal((32, 16, 3, 3), np.float32), "stack": np.ones((4, 5, 6), np.float32)}
    save_file(tensors, "torch.safetensors", {"format": "pt"})
    found = inspect("torch.safetensors")
    assert figures(found) == {"conv/weight": true(tensors["conv.weight"].reshape(32, -1), 32), "stack": (None, None)}
    assert "not operator norms" in found["notes"][0]
    save_file(tensors, "plain.safetensors")
    found = inspect("plain.safetensors")
    assert set(figures(found).values()) == {(None, None)} and "--axes" in found["notes"][0]


def test_heads_are_joined_by_axes_or_by_a_config(inspect):
    query, experts = RNG.standard_normal((64, 8, 8), np.float32), RNG.standard_normal((3, 5, 7), np.float32)
    save_msgpack({"query": {"kernel": query}, "experts": experts})
    expected = {"query/kernel": true(query.reshape(64, 64), 64)}
    assert figures(inspect("w.msgpack"))["query/kernel"] == (None, None)
    assert figures(inspect("w.msgpack", "--axes", "query/*=0:1,2")) == expected
    Path("config.json").write_text('{"hidden_size": 64, "num_attention_heads": 8, "num_local_experts": 3}')
    assert figures(inspect("w.msgpack")) == expected | {f"experts[{i}]": true(experts[i], 5) for i in range(3)}
    for axes, cause in {"key=0:1": "matches no array", "0:5": "cannot have", "0-1": "PATTERN=INPUTS"}.items():
        assert cause in inspect("w.msgpack", "--axes", axes)


@pytest.mark.parametrize("told", [["--axes", "*kernel=-2:-1"], ["--model", "model.py:Model", "--input", "32"]])
def test_scanned_blocks_are_apart_and_their_biases_are_no_matrix(inspect, told):
    Path("model.py").write_text(MODEL)
    kernels, ones = np.linalg.qr(RNG.standard_normal((6, 32, 32), np.float32))[0], np.ones((6, 32), np.float32)
    blocks = {"Dense_0": {"kernel": kernels, "bias": ones}, "LayerNorm_0": {"scale": ones, "bias": ones}}
    save_msgpack({"params": {"blocks": blocks}})
    assert list(figures(inspect("w.msgpack", *told)).values()) == [(pytest.approx(1, abs=1e-5), 32)] * 6


@pytest.mark.parametrize("shape", [(), (8, 1), (8,), (2, 3)])
def test_float8_is_multiplied_by_its_scale(inspect, shape):
    w, scale = (100 * RNG.standard_normal((8, 12))).astype(jnp.float8_e4m3fn), RNG.random(shape, np.float32) / 1000
    save_msgpack({"fc": {"weight": w, "weight_scale": np.asarray(scale)}})
    whole = np.kron(scale, np.ones((4, 4))) if shape == (2, 3) else np.reshape(scale, (-1, 1))
    assert figures(inspect("w.msgpack")) == {"fc/weight": true(np.float64(w) * whole, 8)}
    save_msgpack({"fc": {"weight": w, "weight_scale": np.asarray(scale), "weight_zero_point": np.ones(8)}})
    assert "quantized" in inspect("w.msgpack")["no_figure"]["fc/weight"]


def test_a_large_mean_hides_no_rank_and_rounding_adds_none(inspect):
    low = RNG.standard_normal((300, 5), np.float32) @ RNG.standard_normal((5, 400), np.float32)
    np.savez("w.npz", low=low, shifted=RNG.standard_normal((50_000, 16), np.float32) + 100)
    assert [rank for _, rank in figures(inspect("w.npz")).values()] == [5, 16]


def test_a_folder_of_runs_gives_each_runs_last_step(inspect):
    for run, step in [("a", 1), ("a", 2), ("b", 3), ("c", 1)]:
        Path("runs", run).mkdir(parents=True, exist_ok=True)
        np.savez(f"runs/{run}/step_{step}.npz", w=step * np.eye(2))
    Path("runs/c/step_1.npz").write_bytes(Path("runs/c/step_1.npz").read_bytes()[:60])
    found = inspect("runs", "-o", "layers.csv")
    assert [len(each["weights"]) for each in found] == [1, 1, 0] and "step_1.npz" in found[2]["summary"]
    assert_allclose(jb.read_table("layers.csv").largest, [2, 3])
