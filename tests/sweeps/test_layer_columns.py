from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from optax.contrib import MuonDimensionNumbers as Axes

import jaxbounds as jb


def tree(width, depth, step):
    blocks = np.stack([(1 + block + step) * width * np.eye(width, dtype=np.float32) for block in range(depth)])
    return {"blocks/kernel": blocks, "blocks/bias": np.ones((depth, width)), "head": np.ones((width, 1))}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for width, depth, seed in [(4, 2, 0), (4, 2, 1), (16, 3, 0)]:
        for step in (0, 10):
            Path(folder := f"runs/width{width}_seed{seed}").mkdir(parents=True, exist_ok=True)
            np.savez(f"{folder}/step_{step}.npz", **tree(width, depth, step + 2 * seed))
    stored = jb.matrices(tree(4, 2, 0), {"*kernel": Axes(1, 2), "head": Axes(0, 1)})
    return jb.evaluate(stored, "runs/*", hyperparameters="names", output="table.csv", progress=False)


def test_one_result_of_matrices_serves_runs_of_any_width_and_depth(table):
    assert table.status.tolist() == ["ok"] * 6 and table.width.tolist() == [4, 4, 4, 4, 16, 16]
    assert_allclose(table["layers.spectral_norm.blocks[1]"], [8, 48, 16, 56, 32, 192], rtol=1e-5)
    assert_allclose(table["layers.stable_rank.blocks[2]"], [np.nan] * 4 + [16, 16], rtol=1e-4)
    pd.testing.assert_frame_equal(jb.read_table("table.csv"), table)


def test_layers_are_drawn_side_by_side_as_medians(table):
    ax = jb.plot.layers(jb.read_table("table.csv"), "spectral_norm", by="width", ax=Figure().subplots())
    curves = [line.get_ydata() for line in ax.lines if line.get_label() == "blocks[0]"]
    assert_allclose(curves, [[8, 48], [16, 176]], rtol=1e-5)
    assert [label.get_text() for label in ax.child_axes[0].get_xticklabels()] == ["width = 4", "width = 16"]
    last = jb.plot.layers(table[table.step == 10], "stable_rank", ax=Figure().subplots())
    assert [label.get_text() for label in last.get_xticklabels()] == ["width4_seed0", "width4_seed1", "width16_seed0"]
    with pytest.raises(ValueError, match="no columns"):
        jb.plot.layers(table, "norm")


def test_many_layers_are_rows_with_like_ones_together():
    names = [f"h/{block}/{part}" for block in range(100) for part in ("$up$", "down")]
    columns = {f"layers.stable_rank.{name}": [place, place + 0.5] for place, name in enumerate(names, 1)}
    ax = jb.plot.layers(pd.DataFrame({"step": [0, 5], **columns}), "stable_rank", ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == names[::2] + names[1::2]
    assert_allclose(ax.collections[0].get_array()[:, 0], [*range(1, 201, 2), *range(2, 201, 2)])


def test_with_few_runs_a_report_opens_with_the_layers(table):
    jb.report(table, "report.html")
    page = Path("report.html").read_text("utf-8")
    assert page.index("Layer by layer") < page.index("Along training") < page.index("Which numbers track")
    assert "No finite value to draw: train_error" in page


def test_settings_and_single_layers_are_not_ranked_even_from_a_file():
    labels = {"checkpoint": list("abc"), "run": list("abc"), "step": 1, "width": [1, 2, 3], "status": "ok"}
    results = {"train_error": 0.0, "test_error": [0.1, 0.2, 0.3], "measures.a": [1, 3, 2], "layers.stable_rank.w": 1.0}
    assert list(jb.rank_measures(pd.DataFrame(labels | results)).index) == ["measures.a"]
