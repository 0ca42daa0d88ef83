"""What any release stored opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.tables._journal import Journal
from tests.released import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/table.csv"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_no_release_is_forgotten():
    assert {"2956273", "4c04101"} <= {release.name for release in RELEASES}


def assert_is_the_recorded_table(table):
    assert table.checkpoint.tolist() == list(record.CHECKPOINTS)
    assert table.status.tolist()[:2] == ["ok", "ok"]
    assert "does not match" in table.status[2]
    assert table.step.isna().all()
    # The product of the two matrices' largest singular values, and the root of their entries' 29 squares.
    np.testing.assert_allclose(table["measures.lipschitz"], [12.3275, 4 * 12.3275, np.nan], rtol=1e-5)
    np.testing.assert_allclose(table["measures.distance"], np.sqrt([29, 116, np.nan]), rtol=1e-6)
    np.testing.assert_equal(table[["train_error", "test_error", "margin"]].to_numpy()[:2], [[0, 0, 1], [0, 0, 4]])


@each_release
@pytest.mark.parametrize("name", ["table.csv", "table.json"])
def test_tables_open_with_every_cell(release, name):
    table = jb.read_table(release / name)
    assert_is_the_recorded_table(table)
    stored = json.loads((release / "table.json").read_bytes())
    cells = table.astype(object).where(table.notna(), None).assign(format_version=stored[0]["format_version"])
    assert cells.to_dict("records") == stored


@each_release
def test_resume_files_open_with_every_row(release, tmp_path):
    resume = Path(shutil.copy(release / "table.csv.resume", tmp_path))
    lines = [json.loads(line) for line in resume.read_bytes().splitlines() if line]
    journal = Journal(tmp_path / "table.csv")
    assert len(journal.rows) == 2
    assert journal.rows == {line["key"]: line["row"] for line in lines if "row" in line}
    assert journal.basis == next((line["basis"] for line in lines if "basis" in line), {})


@each_release
@pytest.mark.filterwarnings("ignore:.*held results of other")
def test_a_sweep_goes_on_from_its_resume_file(release, tmp_path):
    for name in ("table.csv", "table.csv.resume"):
        shutil.copy(release / name, tmp_path)
    assert_is_the_recorded_table(record.sweep(tmp_path / "table.csv"))
    assert_is_the_recorded_table(jb.read_table(tmp_path / "table.csv"))
    assert (tmp_path / "table.csv.resume").read_bytes().startswith((release / "table.csv.resume").read_bytes())


@each_release
def test_compressed_networks_decode(release):
    net = jb.trace(record.model, record.PARAMS, record.X)
    decoded = jb.compression.decode(net, (release / "network.jbz").read_bytes())
    np.testing.assert_equal({name: np.asarray(leaf) for name, leaf in decoded.items()}, record.PARAMS)


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*/factors.safetensors")))
def test_factored_models_run(file):
    def head(w):
        left, values, right = np.linalg.svd(np.float64(w))
        return values[0] * np.outer(left[:, 0], right[0])

    small = jb.checkpoints.load_factored(file, record.model)
    expected = np.maximum(record.X @ head(record.PARAMS["first"]), 0) @ head(record.PARAMS["second"])
    np.testing.assert_allclose(small.apply(small.params, record.X), expected, atol=1e-4)


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*/posterior.npz")))
def test_posteriors_are_checked_again(file):
    net, posterior = jb.trace(record.model, record.PARAMS, record.X), jb.checkpoints.load(file)
    options = {"reference": record.PARAMS, "trust_constants": True, "trust_reference": True}
    bound = jb.bounds.pac_bayes(net, posterior, record.X, record.Y, **options).check()
    mean, factor = (np.float64(posterior[name]) for name in ("mean", "factor"))
    kl = ((mean**2).sum() + (factor**2).sum() - len(factor)) / 2 - np.linalg.slogdet(factor)[1]
    assert bound.terms["kl"] == pytest.approx(kl, rel=1e-3)
