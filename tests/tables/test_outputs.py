import subprocess
import sys

import numpy as np
import pytest

import jaxbounds as jb

X, Y = np.eye(2, dtype=np.float32), np.array([0, 1])
NET = jb.trace(lambda p, x: x @ p["w"], {"w": X}, X)


def evaluate(output, scales, **options):
    """Each checkpoint is a multiple of the identity, so its Lipschitz constant and its margin are that multiple."""
    checkpoints = {name: {"w": scale * X} for name, scale in scales.items()}
    options = {"train": (X, Y), "columns": ["measures.lipschitz"], "progress": False, **options}
    return jb.evaluate(NET, checkpoints, output=output, **options)


def test_a_second_process_is_told_and_a_killed_one_leaves_no_lock(tmp_path):
    output = tmp_path / "t.csv"
    evaluate(output, {"a": 2})
    before = output.read_bytes(), (tmp_path / "t.csv.resume").read_bytes()
    code = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path / ".t.csv.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match=r"another sweep is writing .*t\.csv"):
            evaluate(output, {"b": 3})
        other.kill()
    assert (output.read_bytes(), (tmp_path / "t.csv.resume").read_bytes()) == before
    assert evaluate(output, {"b": 3}).margin.tolist() == [3]


def saved(path, column="margin"):
    table = jb.read_table(path)
    return dict(zip(table.checkpoint, table[column], strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["t.csv", "t.json"])
def test_rows_of_other_checkpoints_stay(tmp_path, name):
    output = tmp_path / name
    evaluate(output, {"a": 2, "b": 3}, test=(2 * X, Y), columns=["measures.lipschitz", "bounds.holdout"])
    evaluate(output, {"a": 2, "./b": 3, "c": 4}, test=(2 * X, Y), columns=["measures.lipschitz", "bounds.holdout"])
    assert evaluate(output, {"d": 5}, test=(2 * X, Y), columns=["measures.distance"]).checkpoint.tolist() == ["d"]
    assert saved(output) == {"a": 2, "./b": 3, "c": 4, "d": 5}
    np.testing.assert_allclose(jb.read_table(output)["measures.lipschitz"], [2, 3, 4, np.nan], rtol=1e-4)
    assert not list(tmp_path.glob("*earlier*"))


@pytest.mark.parametrize(
    ("scales", "options", "expected"),
    [
        ({"a": 7}, {}, {"b": 3, "a": 7}),
        ({"a": 2, "b": 3}, {"columns": []}, {"a": 2, "b": 3}),
        ({"c": 2}, {"train": (2 * X, Y)}, {"c": 4}),
        ({"c": 2}, {"reference": {"w": X}}, {"c": 2}),
    ],
)
def test_results_that_are_replaced_or_do_not_compare_are_set_aside(tmp_path, scales, options, expected):
    output = tmp_path / "t.csv"
    evaluate(output, {"a": 2, "b": 3})
    (tmp_path / "t.earlier-1.csv").write_text("mine")
    before = output.read_bytes()
    with pytest.warns(UserWarning, match=r"now t\.earlier-2\.csv"):
        evaluate(output, scales, **options)
    assert saved(output) == expected
    assert [path.read_bytes() for path in sorted(tmp_path.glob("*earlier*"))] == [b"mine", before]


def test_a_users_column_and_a_table_with_no_journal_are_not_lost(tmp_path):
    output = tmp_path / "t.csv"
    evaluate(output, {"a": 2}).assign(note="=first", format_version=1).to_csv(output, index=False)
    evaluate(output, {"b": 3})
    assert saved(output, "note") == {"a": "=first", "b": ""}
    (tmp_path / "t.csv.resume").unlink()
    with pytest.warns(UserWarning, match="earlier-1"):
        evaluate(output, {"c": 4})
    assert (saved(tmp_path / "t.earlier-1.csv"), saved(output)) == ({"a": 2, "b": 3}, {"c": 4})


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", "a,b\n1,2\n"), ("t.csv", "a,format_version\n1,1\n"), ("t.csv.resume", "notes")]
)
def test_a_users_own_file_is_refused_even_beside_a_journal(tmp_path, name, text):
    evaluate(tmp_path / "t.csv", {"a": 2})
    (tmp_path / name).write_text(text)
    for _ in range(2):
        with pytest.raises(ValueError, match="left as it is"):
            evaluate(tmp_path / "t.csv", {"a": 2})
    assert (tmp_path / name).read_text() == text


def test_a_file_that_appears_during_the_sweep_is_set_aside(tmp_path):
    def reference(name):
        if name == "b":
            (tmp_path / "t.csv").write_text("mine")
        return {"w": X}

    with pytest.warns(UserWarning, match="another program"):
        evaluate(tmp_path / "t.csv", {"a": 2, "b": 3}, reference=reference)
    assert (tmp_path / "t.earlier-1.csv").read_text() == "mine"
