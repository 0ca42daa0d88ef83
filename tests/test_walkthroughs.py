"""The pages whose blocks run in order, as one script."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.nets import lenient

DOCS = Path(__file__).parents[1] / "docs"


def run(page):
    names = {"__name__": "__main__"}
    with lenient():
        for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
            exec(compile(block, page, "exec"), names)
    return names


def test_certificates():
    names = run("certificates.md")
    error = (names["logits"].argmax(1) != names["y_test"]).mean()
    assert error < names["found"].bound.value < 0.6
    assert names["held_out"].value < 0.2 and names["stochastic"].value < 0.3 and names["by_norms"].value < 0.9
    assert names["head"].bound.value == names["again"].value < 0.4 and names["under_attack"] < 0.3


def test_own_model():
    names = run("walkthroughs/own-model.md")
    kernels = [names["params"]["params"][layer]["kernel"] for layer in ("hidden", "out")]
    np.testing.assert_allclose(names["norms"], [np.linalg.norm(kernel, 2) for kernel in kernels], rtol=1e-4)
    assert names["by_norms"].value > 100 and names["held_out"].value < 0.1


def test_transformer():
    names = run("walkthroughs/transformer.md")
    plt.close("all")
    assert names["sample"].draws == 256 and 0 < names["rate"].value < np.inf
    losses = names["curve"]["loss"].to_numpy()
    assert losses[0] > losses[2] == pytest.approx(float(names["sample"].loss), abs=1e-3)


def test_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("walkthroughs/runs.md")
    assert names["table"].status.tolist() == ["ok"] * 12 and names["scores"].runs.tolist() == [6] * 3
    assert "measures.lipschitz" in Path("report.html").read_text("utf-8")


def test_train_step():
    names = run("walkthroughs/train-step.md")
    plt.close("all")
    blocks = names["params"]["blocks"]
    assert 1.45 < np.linalg.norm(np.float64(blocks["attention"]["out"]["kernel"][1]).reshape(32, 32), 2) <= 1.5
    norm = np.linalg.norm(np.float64(blocks["up"]["kernel"][0]), 2)
    assert norm <= 2 and names["metrics"]["weights"]["spectral_norm"]["blocks/up[0]"] == pytest.approx(norm, rel=0.02)
    assert len(names["stored"].layer_names) == 18


def test_colab():
    names = run("walkthroughs/colab.md")
    assert names["norms"].shape == (8, 2)
    np.testing.assert_allclose(names["norms"], names["one_by_one"], rtol=1e-4)
