"""Tables, hyperparameters and saved runs, as they are after some weeks of work."""

import itertools
import os
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds.cli import main
from jaxbounds.cli._model import accepted_options
from jaxbounds.tables import join_tables, settings_by_run

RNG = np.random.default_rng(0)
X, Y = np.float32(RNG.normal(size=(80, 3))), np.arange(80) % 2
DATA = {"train": (X[:40], Y[:40]), "test": (X[40:], Y[40:]), "progress": False}
COLUMNS = ["measures.lipschitz", "rates.spectral_margin", "bounds.holdout"]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in range(6):
        (tmp_path / f"runs/r{run}").mkdir(parents=True)
        np.savez(f"runs/r{run}/step_1.npz", w=np.float32(np.random.default_rng(run).normal(size=(3, 2))))
    net = jb.trace(lambda p, x: x @ p["w"], {"w": np.ones((3, 2), np.float32)}, X)
    return lambda where, output, **options: jb.evaluate(net, where, columns=COLUMNS, output=output, **DATA, **options)


def test_a_checkpoint_counts_once_however_its_path_is_spelled(runs, tmp_path, monkeypatch):
    tables = runs("runs", "a.csv"), runs(tmp_path / "runs", "b.csv")
    (tmp_path / "link").symlink_to(tmp_path / "runs")
    assert set(jb.rank_measures(pd.concat([tables[0], runs("link", None)]))["runs"]) == {6}
    monkeypatch.chdir("runs")
    assert len(join_tables([tmp_path / "a.csv", tmp_path / "b.csv"])) == 6
    scores = jb.rank_measures(pd.concat(tables))
    assert scores.equals(jb.rank_measures(tables[0])) and set(scores["runs"]) == {6}
    assert sorted(scores.index) == COLUMNS[:2]


def test_tables_at_two_margins_or_two_deltas_are_not_mixed(runs, tmp_path):
    tables = runs("runs", "a.csv", margin=1.0), runs("runs", "b.csv", margin=2.0)
    for call in (
        lambda: join_tables([tmp_path / "a.csv", tmp_path / "b.csv"]),
        lambda: jb.rank_measures(pd.concat(tables)),
    ):
        with pytest.raises(ValueError, match="evaluated twice"):
            call()
    runs("runs/r[01]", "c.csv"), runs("runs/r[23]", "d.csv", delta=0.01), runs("runs/r[45]", "e.json", delta=0.01)
    with pytest.raises(ValueError, match=r"different δ \(0.01, 0.05\)"):
        join_tables([tmp_path / "c.csv", tmp_path / "d.csv"])
    with pytest.raises(ValueError, match="different δ"):
        jb.rank_measures(pd.concat([jb.read_table("c.csv"), jb.read_table("d.csv")]))
    joined = join_tables([tmp_path / "d.csv", tmp_path / "e.json"])
    assert joined["delta"].tolist() == [0.01] * 4 and "delta" not in jb.rank_measures(joined).index


def test_numbers_and_words_in_the_names_of_runs():
    assert list(settings_by_run(["lr0p1_bs64", "lr0p01_bs32"], "names").values()) == [
        {"lr": 0.1, "bs": 64},
        {"lr": 0.01, "bs": 32},
    ]
    for name in ("act=leaky_relu,weight_decay=0p5_width=64", "width64_weight_decay0.5_act=leaky_relu"):
        assert settings_by_run([name], "names")[name] == {"act": "leaky_relu", "weight_decay": 0.5, "width": 64}
    for name in (
        "act=leaky_relu_width=64",
        "lr0_1_bs64",
        "lr1em3",
        "a=b-c=3",
        "lr1_adam_bs4 lr1_sgd_bs4",
        "lr01 lr001",
    ):
        with pytest.raises(ValueError, match="cannot read hyperparameters"):
            settings_by_run(name.split(), "names")


@pytest.mark.parametrize("seeds", [True, False])
def test_ids_notes_and_capitals_change_no_setting(tmp_path, seeds):
    clean = pd.DataFrame(itertools.product(["sgd", "adam"], [0.1, 0.01], [0, 1]), columns=["optimizer", "lr", "seed"])
    clean = clean.assign(run=list("abcdefgh"), schedule=None).drop(columns=[] if seeds else ["seed"])
    used = clean.assign(wandb_id=[f"x{i}k" for i in range(8)], notes=["", "ran twice", *[""] * 5, "slow node"])
    used = used.assign(job=range(70, 78), state=["ok", "rerun", *["ok"] * 6]) if seeds else used
    used.loc[2, "optimizer"] = "SGD"
    found = []
    for frame in (clean, used):
        frame.to_csv(tmp_path / "settings.csv", index=False)
        found.append(settings_by_run(list("abcdefgh"), tmp_path / "settings.csv"))
    assert found[0] == found[1] and found[0]["c"] == {"optimizer": "sgd", "lr": 0.01, "schedule": None}


def test_a_runs_model_is_built_as_from_a_clean_file(tmp_path):
    def make(act="relu", use_bias=True, norm=None):
        raise NotImplementedError

    def options(text):
        (tmp_path / "settings.csv").write_text(text)
        settings = settings_by_run("ab", tmp_path / "settings.csv", with_remarks=True)
        return [accepted_options(make, each) for each in settings.values()]

    assert options("Run,Act,Use bias,norm\na,tanh,no,None\nb,gelu,Yes,layer\n") == [
        {"act": "tanh", "use_bias": False, "norm": None},
        {"act": "gelu", "use_bias": True, "norm": "layer"},
    ]
    with pytest.raises(ValueError, match="'use_bias' is true or false"):
        options("run,use_bias\na,without\nb,with\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_file_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "settings.csv").write_text("run,größe\na,1\n", encoding)
    with pytest.raises(ValueError, match=r"settings\.csv.*save it as UTF-8"):
        settings_by_run("a", tmp_path / "settings.csv")


def test_the_last_step_is_the_one_that_orbax_names(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=4, todelete_subdir="old")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(5):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    # As Orbax 0.11.20 leaves the later steps, and 0.12 the earlier ones.
    for marker in [*tmp_path.glob("[34]/**/commit_success.txt")]:
        marker.unlink()
    (tmp_path / "2/commit_success.txt").touch()
    assert (tmp_path / "old/0").is_dir()
    assert [path.name for path in jb.checkpoints.find(tmp_path)] == ["1", "2", "3", "4"]
    assert jb.checkpoints.load(tmp_path)["w"].tolist() == [4, 4]
    with ocp.CheckpointManager(tmp_path / "tuned") as manager:
        manager.save(0, args=ocp.args.StandardSave({"w": np.ones(2)}))
    assert tmp_path / "tuned/0" in jb.checkpoints.find(tmp_path)


def test_only_our_own_files_are_replaced_and_only_whole(tmp_path, monkeypatch, capsys):
    table, path = pd.DataFrame({"train_error": 0.0, "test_error": [0.1]}), tmp_path / "report.html"
    for theirs in (path, tmp_path / "margins.png"):
        theirs.write_text("mine")
    with pytest.raises(ValueError, match="left as it is"):
        jb.report(table, path)
    with pytest.raises(SystemExit):
        main(["demo", "--output", str(tmp_path / "margins.png")])
    assert "left as it is" in capsys.readouterr().err and path.read_text() == "mine"
    path.unlink()
    jb.report(table, path)
    jb.report(table, path)
    earlier = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jb.report(table.assign(test_error=0.2), path)
    assert path.read_bytes() == earlier and len(list(tmp_path.iterdir())) == 2


HEALING = """
import jax, platformdirs
from jaxbounds.cli._cache import keep_compiled_programs
keep_compiled_programs()
folder = platformdirs.user_cache_path("jaxbounds") / "compiled"
def run(*numbers):
    jax.clear_caches()
    return [jax.jit(lambda: number)() for number in numbers]
for damage in (lambda: next(folder.glob("*-cache")).write_bytes(b"x"), lambda: next(folder.glob("*-atime")).unlink()):
    run(1)
    damage()
    run(2, 1), run(2, 1)
    entries = list(folder.glob("*-cache"))
    assert len(entries) == len(list(folder.glob("*-atime"))) >= 2 and min(e.stat().st_size for e in entries) > 1
    [entry.unlink() for entry in folder.glob("*-*")]
"""


def test_the_cache_of_compiled_programs_heals(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "true"
    done = subprocess.run([sys.executable, "-c", HEALING], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "cache entry" not in done.stderr, done.stderr


def test_a_posterior_may_be_correlated_along_every_feature():
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=1000)
    x = np.float32(np.eye(10, 14)[y] + 0.1 * rng.normal(size=(1000, 14)))
    head, initial = lambda w, x: x @ w["w"], {"w": np.zeros((14, 10), np.float32)}
    found = jb.training.certify(head, x, y, initial=initial, method="pac_bayes", progress=False)
    assert found.posterior["directions"].shape == (14, 14) and found.bound.check().empirical_risk < 0.1
