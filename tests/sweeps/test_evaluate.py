import functools
import re
from unittest import mock

import flax.serialization
import jax
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds import linalg
from jaxbounds.sweeps._engine import Engine
from tests.nets import mlp, random_params, worked_example

SIZES = (4, 6, 3)
CHECKPOINTS = [random_params(seed, SIZES) for seed in range(4)]
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(31, 4)).astype(np.float32), RNG.integers(3, size=31)
NET = jb.trace(mlp, CHECKPOINTS[0], X)
COLUMNS = ["measures.distance", "rates.spectral_margin"]
COMPUTATIONS = [(linalg, "host_singular_values"), (linalg, "host_norm")]


def evaluate(checkpoints=CHECKPOINTS, **options):
    return jb.evaluate(NET, checkpoints, **{"train": (X, Y), "columns": COLUMNS, "progress": False, **options})


def error(params, x=X, y=Y):
    return np.mean(np.argmax(mlp(params, x), 1) != y)


def distance(params, reference):
    return np.sqrt(sum(((a["w"] - b["w"]) ** 2).sum() for a, b in zip(params, reference, strict=True)))


def save(path, params):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(flax.serialization.to_bytes(params))
    return path


@pytest.fixture
def computed(monkeypatch):
    """Grows by one for each checkpoint that is computed; a kill can be set to strike after some of them."""

    class Count(list):
        limit = None

    count, rows = Count(), Engine.begin

    def counted(self, loaded):
        if len(count) == count.limit:
            return mock.Mock(side_effect=KeyboardInterrupt)
        count.append(loaded.key)
        return rows(self, loaded)

    monkeypatch.setattr(Engine, "begin", counted)
    return count


def test_all_columns_of_the_worked_example_with_each_norm_computed_once(monkeypatch, capsys):
    net, params, reference, x, y, _ = worked_example(True)
    spies = [
        mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name)) for owner, name in COMPUTATIONS
    ]
    for (owner, name), spy in zip(COMPUTATIONS, spies, strict=True):
        monkeypatch.setattr(owner, name, spy)
    table = jb.evaluate(net, [params], train=(x, y), reference=reference, margin=2)
    row = table.iloc[0]
    expected = {"measures.lipschitz": 12.3275, "rates.unit_wise": 0.150582, "rates.pac_bayes_spectral": 0.326666}
    for name, value in expected.items():
        assert row[name] == pytest.approx(value, rel=1e-4)
    assert 31.41 <= row["bounds.spectral_margin"] <= 33
    assert 1.5003 <= row["bounds.unit_wise"] <= 1.58
    assert (row.status, row.train_error, row.margin) == ("ok", 0, 2)
    assert (table.dtypes.iloc[4:] == np.float64).all()
    assert "bias" in table.attrs["skipped"]["bounds.spectral_margin_original"]
    assert "bounds.spectral_margin_original" not in table
    assert re.search("skipped .*bounds.spectral_margin_original.*: needs .* bias", capsys.readouterr().err)
    # For each of two layers: the spectra of the weights, the reference, their offset, and that with its bias; and one
    # upper bound. The inputs' Gram matrix has one in the trial on blank weights, and one in the run.
    of_numbers = [[call for call in spy.call_args_list if np.nan_to_num(call.args[0]).any()] for spy in spies]
    assert list(map(len, of_numbers)) == [8, 4]


def test_ragged_chunks_and_more_checkpoints_compile_nothing_new(no_compilation):
    evaluate(CHECKPOINTS[:2], test=(X[:7], Y[:7]), batch_size=4)
    with no_compilation():
        table = evaluate(test=(X[:7], Y[:7]), batch_size=4)
    np.testing.assert_allclose(table.train_error, list(map(error, CHECKPOINTS)))
    np.testing.assert_allclose(table.test_error, [error(params, X[:7], Y[:7]) for params in CHECKPOINTS])
    alone = jb.rates.spectral_margin(NET, CHECKPOINTS[3], jb.observe(NET, CHECKPOINTS[3], X, Y))
    np.testing.assert_allclose(table["rates.spectral_margin"][3], alone.value, rtol=1e-4)


def test_holdout_shares_delta_among_the_checkpoints():
    x = -X[:20]
    y = np.argmax(mlp(CHECKPOINTS[0], x), 1)
    table = evaluate(test=(x, y), columns=[*COLUMNS, "bounds.holdout"], delta=0.2)
    assert 0 <= table["bounds.holdout"][0] - (1 - (0.2 / 4) ** (1 / 20)) < 1e-6
    with pytest.raises(ValueError, match="test data"):
        evaluate(columns=["bounds.holdout"])


def test_every_form_of_data_and_checkpoints_gives_one_table(tmp_path):
    np.save(tmp_path / "x.npy", X)
    expected = evaluate()
    batches = [(X[:20], Y[:20]), (X[20:], Y[20:])]
    for train in [
        (jax.numpy.asarray(X), np.eye(3)[Y]),
        [X.tolist(), Y.tolist()],
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y[:, None] / 1),
        batches,
        iter(batches),
        ({"image": x, "label": y} for x, y in batches),
    ]:
        pd.testing.assert_frame_equal(evaluate(train=train), expected)
    pd.testing.assert_frame_equal(evaluate(jb.stack(CHECKPOINTS)), expected)
    pd.testing.assert_frame_equal(evaluate(CHECKPOINTS[0]), expected[:1])


def test_bad_checkpoints_get_a_row_and_the_sweep_goes_on(tmp_path):
    corrupt = save(tmp_path / "corrupt.msgpack", CHECKPOINTS[0])
    corrupt.write_bytes(corrupt.read_bytes()[:50])
    diverged = jax.tree.map(lambda w: w * np.inf, CHECKPOINTS[0])
    table = evaluate([corrupt, tmp_path / "gone.npz", random_params(0, (4, 7, 3)), diverged, CHECKPOINTS[1]])
    for status, words in zip(table.status, ["corrupt.msgpack", "gone.npz", "shape", "NaN", "ok"], strict=True):
        assert words in status
    assert table.drop(columns="train_size").iloc[:4, 4:].isna().all(axis=None)
    assert table.train_error[4] == error(CHECKPOINTS[1])
    flagged = evaluate(test=(X, Y + 1))
    assert flagged.test_error.isna().all()
    assert flagged.status.str.contains("test data: a label").all()


def test_each_run_has_its_own_reference(tmp_path):
    for params, name in zip(CHECKPOINTS, ["a/step_0", "a/step_10", "b/step_0", "b/step_2"], strict=True):
        save(tmp_path / f"{name}.msgpack", params)
    first, second, third, fourth = CHECKPOINTS
    for reference in [
        "initial",
        {"a": first, "b": tmp_path / "b/step_0.msgpack"},
        [first, first, third, third],
        lambda name: name.rpartition("_")[0] + "_0.msgpack",
    ]:
        table = evaluate(f"{tmp_path}/*/", reference=reference)
        assert table.step.tolist() == [0, 10, 0, 2]
        expected = [0, distance(second, first), 0, distance(fourth, third)]
        np.testing.assert_allclose(table["measures.distance"], expected, rtol=1e-5)


def test_own_functions_and_values_past_float32():
    def bias_sum(net, params):
        return params[0]["b"].sum()

    huge = jax.tree.map(lambda w: w * 1e25, CHECKPOINTS[0])
    own = {"worst": lambda net, params, sample: sample.margins.min()}
    own["l1"] = functools.partial(jb.measures.group_norm_product, p=1, q=1)
    table = evaluate([CHECKPOINTS[0], huge], columns=[bias_sum, own])
    l1 = np.prod([np.abs(layer["w"]).sum() for layer in CHECKPOINTS[0]], dtype=np.float64)
    np.testing.assert_allclose(table["l1"], [l1, l1 * 1e50], rtol=1e-4)
    assert table["measures.bias_sum"][0] == pytest.approx(CHECKPOINTS[0][0]["b"].sum(), rel=1e-5)
    assert table["worst"][0] == pytest.approx(float(jb.margin(mlp(CHECKPOINTS[0], X), Y).min()), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoints": []}, "no checkpoints"),
        ({"columns": ["lipschitz"]}, "did you mean measures.lipschitz"),
        ({"columns": ["bounds.spectral_margin_original"]}, "column 'bounds.spectral_margin_original'.*bias"),
        ({"columns": {"w": lambda net, params: params[0]["w"]}}, "one number"),
        ({"columns": {"status": jb.measures.lipschitz}}, "two columns"),
        ({"train": X}, "train: expected a pair"),
        ({"train": iter([])}, "empty"),
        ({"test": (X, Y[:3])}, "test: labels have shape"),
        ({"reference": random_params(0, (4, 7, 3))}, "reference"),
        ({"reference": "initial"}, "step 0"),
        ({"delta": 2}, "delta"),
        ({"output": "table.xlsx"}, r"\.csv or \.json"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**options)


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_resume_loses_nothing_and_repeats_nothing(tmp_path, computed, suffix):
    output = tmp_path / f"table.{suffix}"
    computed.limit = 3
    with pytest.raises(KeyboardInterrupt):
        evaluate(output=output)
    assert len(jb.read_table(output)) == 3
    with open(f"{output}.resume", "a") as journal:
        journal.write('\n{"version": 1, "key": "cut of')
    computed.limit = None
    table = evaluate(output=output)
    pd.testing.assert_frame_equal(evaluate(output=output), table)
    assert len(computed) == 4
    pd.testing.assert_frame_equal(table, evaluate())
    pd.testing.assert_frame_equal(jb.read_table(output), table, check_exact=True)


@pytest.mark.filterwarnings("ignore:.*That table is now")
def test_no_row_is_reused_after_a_change(tmp_path, computed):
    path = save(tmp_path / "step_1.msgpack", CHECKPOINTS[0])
    scale = [1.0]
    own = {"own": lambda net, params: scale[0] * params[0]["b"][0]}

    def computes(**options):
        before = len(computed)
        evaluate(path, output=tmp_path / "table.csv", **options)
        return len(computed) > before

    assert computes()
    assert not computes()
    assert not computes(columns=COLUMNS[:1])
    for change in [{"train": (X + 1, Y)}, {"train": (X, Y[::-1])}, {"test": (X, Y)}, {"margin": 1}, {"delta": 0.1}]:
        assert computes(**change)
    assert computes(reference=CHECKPOINTS[1])
    assert computes(reference=CHECKPOINTS[2])
    assert computes(columns=own)
    assert not computes(columns=own)
    scale[0] = 2.0
    assert computes(columns=own)
    save(path, CHECKPOINTS[1])
    assert computes()


def test_names_stay_text_and_other_files_stay_whole(tmp_path):
    names = ["=1+1", "'quoted", " @x,\n<b>", "007"]
    evaluate(dict(zip(names, CHECKPOINTS, strict=True)), output=tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv").checkpoint.tolist() == ["'=1+1", "''quoted", "' @x,\n<b>", "007"]
    assert jb.read_table(tmp_path / "table.csv").checkpoint.tolist() == names
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="left as it is"):
        evaluate(output=tmp_path / "mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "a,b\n1,2\n"


def test_a_subtree_picks_the_averaged_weights(tmp_path):
    paths = [
        save(tmp_path / "a.msgpack", {"params": CHECKPOINTS[0], "ema_params": CHECKPOINTS[1]}),
        save(tmp_path / "b.msgpack", {"params": CHECKPOINTS[0]}),
    ]
    table = evaluate(paths, subtree="ema_params", reference=CHECKPOINTS[2])
    assert table["measures.distance"][0] == pytest.approx(distance(CHECKPOINTS[1], CHECKPOINTS[2]), rel=1e-5)
    assert "no subtree 'ema_params'" in table.status[1]


def test_a_column_that_cannot_be_traced_is_named():
    def by_numpy(net, params):
        return np.linalg.norm(params)

    weights = np.eye(2, dtype=np.float32)
    with pytest.raises(jax.errors.TracerArrayConversionError, match="by_numpy' runs under jit"):
        jb.evaluate(jb.trace(lambda w, x: x @ w, weights, weights), [weights], columns=[by_numpy], progress=False)
