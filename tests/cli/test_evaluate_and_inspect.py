import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import flax.serialization
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxbounds as jb
from jaxbounds import checkpoints, cli
from jaxbounds.cli._model import load_model, trace_model

MODELS = """
import flax.linen as nn
from flax import nnx

def function(params, x):
    return nn.relu(x @ params["layers"][0]["kernel"]) @ params["layers"][-1]["kernel"]

class Linen(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, use_scale=False, use_bias=False, name="bn")(x)
        return nn.Dense(self.width, use_bias=False, name="out")(x)

class Nnx(nnx.Module):
    def __init__(self, *, rngs):
        self.out, self.drop = nnx.Linear(2, 2, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(x))

built = Linen(2)
number = 3

def factory():
    return built

def broken():
    return 1 / 0

def on_variables(variables, x):
    return built.apply(variables, x, train=False)
"""
X = np.array([[2, 1], [1, 3], [4, 1], [1, 2]], np.float32)
EYE = np.eye(2, dtype=np.float32)
ARGUMENTS = ("evaluate", "zoo.py:function", "data.npz")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    Path("zoo.py").write_text(MODELS)
    np.savez("data.npz", x_train=X, y_train=[0, 1, 0, 1], x_test=X, y_test=[0, 1, 0, 0])
    for name in ("=1+1", "<b>"):
        Path("runs", name).mkdir(parents=True)
        for step in (2, 10):
            layers = {"params/layers/0/kernel": step * EYE, "params/layers/1/kernel": 3 * EYE}
            np.savez(f"runs/{name}/step_{step}.npz", step=step, **layers, **{"opt_state/mu/layers/0/kernel": EYE})
    Path("runs/<b>/step_1.npz").write_bytes(b"PK\x03\x04 cut off")
    Path("runs/notes.txt").write_text("not a checkpoint")

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            cli.main(args)
        return stop.value.code, *capsys.readouterr()

    return run


def test_a_table_and_a_report(run):
    code, out, err = run(*ARGUMENTS, "runs", "-c", "measures.lipschitz", "--report", "out/report.html")
    assert code == 0, err
    assert "1 of 5 checkpoints are flagged" in err
    assert "Saved 5 rows" in out
    table = jb.read_table("results.csv")
    assert table["step"].tolist() == [1, 2, 10, 2, 10]
    np.testing.assert_allclose(table["measures.lipschitz"], [np.nan, 6, 30, 6, 30], rtol=1e-3)
    np.testing.assert_allclose(table["test_error"], [np.nan, *[0.25] * 4])
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "runs/&lt;b&gt;/step_2.npz" in page
    assert not re.search("<b>|<script|href=", page)
    assert re.findall('src="([^,]*)', page) == ["data:image/png;base64"] * 4


def test_the_report_ranks_last_steps_and_nothing_from_the_test_set(run, monkeypatch):
    for name in ("=1+1", "untrained"):
        Path("runs", name).mkdir(exist_ok=True)
        shutil.copy("runs/=1+1/step_2.npz", f"runs/{name}/step_0.npz")
    shutil.copy("runs/=1+1/step_2.npz", "runs/=1+1/best.npz")
    monkeypatch.setattr("jaxbounds.ranking._last_steps.rank_measures", ranking := mock.Mock(wraps=jb.rank_measures))
    assert run(*ARGUMENTS, "runs", "-c", "measures.lipschitz,bounds.holdout", "--report", "r.html")[0] == 0
    assert ranking.call_args.args[0]["step"].tolist() == [10, 10]
    assert ranking.call_args.kwargs["columns"] == ["measures.lipschitz"]
    assert "last step, for the 2 of 3 runs" in Path("r.html").read_text(encoding="utf-8")


def test_paths_from_a_shell_scaled_inputs_and_strictness(run):
    expanded = sorted(map(str, Path("runs").iterdir()))
    options = "-c", "measures.lipschitz", "-o", "t.json", "--divide-by", "4", "--strict", "-q"
    code, out, err = run(*ARGUMENTS, *expanded, *options)
    assert (code, out) == (3, ""), err
    rows = json.loads(Path("t.json").read_text())
    assert len(rows) == 5
    # The margins are step × 3 × (1, 2, 3, 1) / 4.
    assert 1.49 <= rows[1]["margin"] <= 4.51


@pytest.mark.parametrize(
    ("name", "options"),
    [("zoo.py:Linen", {"width": 2}), ("zoo.py", {}), ("zoo.py:factory", {}), ("zoo.py:on_variables", {})],
)
def test_ways_to_name_a_linen_model(run, name, options):
    leaves = {"params/out/kernel": EYE, "batch_stats/bn/mean": np.ones(2), "batch_stats/bn/var": np.full(2, 4.0)}
    np.savez("state.npz", step=1, **leaves)
    net, params = trace_model(load_model(name, options), [Path("absent"), Path("state.npz")], X, {})
    np.testing.assert_allclose(net.apply(params, X), (X - 1) / 2, rtol=1e-4)


def test_an_nnx_class_from_a_module_skips_checkpoints_of_other_models(run):
    np.savez("z.npz", **{"model/out/kernel/value": 2 * EYE})
    try:
        net, params = trace_model(load_model("zoo:Nnx", {}), checkpoints.find("."), X, {})
    finally:
        del sys.modules["zoo"]
    np.testing.assert_allclose(net.apply(params, X), 2 * X)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.py data.npz runs", "no Python file absent.py"),
        ("data.npz zoo.py runs", "not an npz file"),
        ("no_such_module:f data.npz runs", "No module named"),
        ("zoo.py:nothing data.npz runs", "it defines function, Linen"),
        ("zoo.py:number data.npz runs", "not a module"),
        ("zoo.py:broken data.npz runs", r"zoo.py, line \d+\): ZeroDivisionError"),
        ("zoo.py:Linen data.npz runs", "--model-kwargs"),
        ("zoo.py:built data.npz runs", "no checkpoint can be used.* lacks"),
        ("zoo.py:function absent.npz runs", "cannot read absent.npz"),
        ("zoo.py:function data.npz run", "no file or folder matches"),
        ("zoo.py:function data.npz runs -c lipschitz", "did you mean measures.lipschitz"),
        ("zoo.py:function data.npz runs -o t.xlsx", "must end in .csv"),
        ("zoo.py:function data.npz runs --report gs://bucket/r.html", "is a URL"),
        ("zoo.py:function data.npz runs --call-kwargs train=False", "JSON object"),
        ("zoo.py:function data.npz runs --delta 2", "delta"),
        ("zoo.py:function data.npz runs --reference initial", "step 0"),
    ],
)
def test_a_mistake_gets_a_message(run, arguments, cause):
    code, _, err = run("evaluate", *arguments.split())
    assert code == 1
    assert re.search(cause, err), err
    assert not Path("results.csv").exists()


def test_inspect(run):
    arrays = {"[b]": np.diag([4.0, 3.0, 0.0]), "conv": np.ones((3, 3, 1, 1)), "bad": EYE * np.nan, "zero": 0 * EYE}
    np.savez("one.npz", **arrays, bias=np.ones(2))
    code, out, _ = run("inspect", "one.npz", "--axes", "rest:-1")
    assert code == 0
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert rows["b"] == ["3×3", "4", "5", "1.562", "2", "2", "1.98"]
    assert rows["conv"] == ["3×3×1×1", "3", "3", "1", "1", "1", "1"]
    assert "NaN or infinity in: bad" in out

    found = json.loads(run("inspect", "runs/=1+1", "--json")[1])
    assert [weight["singular_values"] for weight in found["weights"]] == [[10, 10], [3, 3]]
    assert run("inspect", "runs/<b>/step_1.npz")[0] == 1
    assert run("inspect", "runs", "--no-such-option")[0] == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "int8", "uint8", "int64", "bool", "complex64"])
@pytest.mark.parametrize("side", [3, 70])
def test_inspect_takes_every_type_and_compiles_nothing(run, no_compilation, dtype, side):
    exponents = np.random.default_rng(0).integers(15 if "float" in dtype else 7, size=(side, side + 1))
    w = (np.tril(2.0**exponents) * (1j if dtype == "complex64" else 1)).astype(jax.numpy.dtype(dtype))
    Path("w.msgpack").write_bytes(flax.serialization.msgpack_serialize({"w": w}))
    with no_compilation():
        (found,) = json.loads(run("inspect", "w.msgpack", "--json")[1])["weights"]
    expected = np.linalg.svd(w.astype(np.complex128), compute_uv=False)
    np.testing.assert_allclose(found["singular_values"], expected, atol=1e-7 * expected[0])


def test_a_subtree_and_a_file_that_is_passed_over(run):
    leaves = {f"{part}/layers/{i}/kernel": s * EYE for part, s in (("params", 2), ("ema", 3)) for i in (0, 1)}
    np.savez("state.npz", **leaves)
    code, _, errors = run(*ARGUMENTS, "state.npz", "runs/notes.txt", "--subtree", "ema", "-c", "measures.lipschitz")
    assert code == 0
    assert "passed over" in errors
    assert "notes.txt" in errors
    assert jb.read_table("results.csv")["measures.lipschitz"].tolist() == pytest.approx([9])


def test_a_column_from_a_file(run):
    Path("mine.py").write_text(
        "import jaxbounds as jb\ndef top(net, params, x):\n    return net.apply(params, x).max()\n"
    )
    code, _, _ = run(*ARGUMENTS, "runs/=1+1", "--columns", "mine.py:top,measures.distance", "-q")
    assert (code, jb.read_table("results.csv")["measures.top"].tolist()) == (0, [24, 120])
    code, _, error = run(*ARGUMENTS, "runs/=1+1", "--columns", "mine.py:bottom")
    assert (code, "mine.py has no function 'bottom'" in error) == (1, True)


TEXT_MODEL = """
import flax.linen as nn

class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        return nn.Embed(2, 2, name="e")(tokens) * mask[..., None]
"""


@pytest.mark.parametrize(
    ("names", "options"),
    [(("mask", "tokens"), ()), (("input_ids", "attention_mask"), ()), (("m", "x"), ("--inputs", "x,m"))],
)
def test_sequences_with_a_mask(run, names, options):
    Path("text.py").write_text(TEXT_MODEL)
    tokens, mask = np.array([[0, 1, 1], [1, 0, 0]]), np.array([[1, 1, 0], [1, 1, 1]])
    arrays = {f"train_{name}": mask if "m" in name else tokens for name in names}
    np.savez("text.npz", **arrays, train_labels=[[0, 0, -100], [1, 0, 0]])
    np.savez("tagger.npz", **{"params/e/embedding": EYE})
    code, _, errors = run("evaluate", "text.py", "text.npz", "tagger.npz", "--report", "r.html", *options)
    assert code == 0, errors
    assert jb.read_table("results.csv").train_error.tolist() == [0.25]


def test_regression_and_no_data_at_all(run):
    np.savez("targets.npz", x=X, y=6 * X + 2)
    files = ("runs/=1+1", "-c", "measures.lipschitz", "--report", "r.html")
    assert run("evaluate", "zoo.py:function", "targets.npz", *files, "--loss", "mse")[0] == 0
    assert jb.read_table("results.csv").train_loss[0] == 4
    assert run("evaluate", "zoo.py:function", "2", *files, "-o", "alone.csv")[0] == 0
    assert jb.read_table("alone.csv")["measures.lipschitz"].tolist() == pytest.approx([6, 30])


def test_a_model_for_each_run_then_join_rank_and_report(run):
    Path("wide.py").write_text(
        "import flax.linen as nn\n"
        "def model(width, bias=False):\n"
        "    return nn.Sequential([nn.Dense(width, use_bias=bias), nn.Dense(2, use_bias=bias)])"
    )
    for width, scale in ((2, 1), (3, 2), (4, -3)):
        kernels = {"layers_0/kernel": scale * np.eye(2, width), "layers_1/kernel": np.eye(width, 2)}
        np.savez(f"width{width}_lr0.1.npz", **kernels)
    command = ("evaluate", "wide.py", "data.npz", "width*.npz", "--per-run", "--hyperparameters", "names", "-c")
    assert run(*command, "measures.lipschitz", "-o", "a.csv", "--report", "a.html", "--disagreement")[0] == 0
    assert run(*command, "measures.distance", "-o", "b.json")[0] == 0
    assert run("join", "a.csv", "b.json", "-o", "both.csv")[0] == 0
    table = jb.read_table("both.csv")
    assert table["measures.lipschitz"].tolist() == pytest.approx([1, 2, 3])
    assert table["measures.distance"].tolist() == pytest.approx(np.sqrt([4, 10, 20]))
    assert "is left as it is" in run("join", "a.csv", "-o", "b.json")[2]
    assert run("rank", "both.csv", "--hyperparameters", "names", "-o", "scores.csv")[0] == 0
    assert jb.read_table("scores.csv").set_index("column").tau["measures.lipschitz"] == pytest.approx(-((2 / 3) ** 0.5))
    assert run("report", "a.csv", "b.json")[0] == 0
    assert "measures.distance" in Path("report.html").read_text("utf-8")


def test_inspect_takes_shards_one_matrix_at_a_time(run):
    values, files = np.arange(1, 201, dtype=np.float32) ** -0.25, {}
    Path("hub").mkdir()
    for shard in (1, 2):
        tensors = {f"h.{shard}.{name}.weight": shard * np.diag(values) for name in "abc"}
        save_file(tensors, f"hub/model-0000{shard}-of-00002.safetensors")
        files |= dict.fromkeys(tensors, f"model-0000{shard}-of-00002.safetensors")
    Path("hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    Path("hub/config.json").write_text("{}")
    assert run("inspect", "hub", "--max-gib", str(170_000 / 2**30), "-o", "layers.csv")[0] == 0
    table = jb.read_table("layers.csv")
    assert table.largest.tolist() == [1, 1, 1, 2, 2, 2]
    assert table.exponent.tolist() == pytest.approx([3.03] * 6, abs=0.02)
    shares = values / values.sum()
    assert table.effective_rank[0] == pytest.approx(np.exp(-shares @ np.log(shares)))


def test_only_a_process_of_its_own_keeps_compiled_programs_and_it_imports_little(run, tmp_path):
    arguments = [*ARGUMENTS, "runs/=1+1", "-c", "measures.distance"]
    run(*arguments)
    assert jax.config.values["jax_compilation_cache_dir"] is None
    variables = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}
    command = [sys.executable, "-X", "importtime", "-m", "jaxbounds", *arguments, "-o", "2.csv"]
    imports = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True).stderr
    assert list(tmp_path.glob("**/jaxbounds/compiled/*"))
    assert re.search(r"(?m)\| +pandas$", imports)
    assert not re.findall(r"(?m)\| +(orbax|tensorstore|matplotlib|pooch|safetensors|scipy\.stats)$", imports)
