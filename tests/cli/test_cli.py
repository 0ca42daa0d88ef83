import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

from jaxbounds import cli


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            cli.main(args)
        return stop.value.code, *capsys.readouterr()

    return run


def test_demo_prints_the_table_and_saves_the_plot(run):
    code, out, err = run("demo", "--steps", "150", "--width", "32", "--output", "[bold].png")
    assert code == 0
    rows = [line.split() for line in out.splitlines() if line.split()[:1] in (["true"], ["random"])]
    assert [row[:2] for row in rows] == [
        [kind, step] for kind in ("true", "random") for step in ("5", "15", "50", "150")
    ]
    test_errors = [float(row[3].rstrip("%")) for row in rows]
    assert test_errors[3] < 15
    assert all(85 < error < 95 for error in test_errors[4:])  # random labels can only be guessed
    assert all(float(row[6].replace(",", "")) > 1 and row[7] == "yes" for row in rows)
    assert "Training on random labels" in err
    assert "[bold].png" in out
    test_error, certificate = (float(line.split("%")[0].split()[-1]) for line in out.splitlines()[-2:])
    assert test_error < certificate < 50
    assert matplotlib.image.imread("[bold].png").std() > 0


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["demo", "--output", "[absent]/plot.png"], 1, "[absent] does not exist"),
        (["demo", "--output", "plot.txt"], 1, "image format"),
        (["demo", "--output", "."], 2, "directory"),
        (["demo", "--steps", "0"], 2, "--steps"),
        (["dome"], 2, "No such command"),
    ],
)
def test_mistake_gets_a_message_before_any_work(run, args, code, message):
    actual, out, err = run(*args)
    assert (actual, out) == (code, "")
    assert message in err


def test_runs_as_a_module():
    command = [sys.executable, "-X", "importtime", "-m", "jaxbounds", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "demo" in result.stdout
    assert not re.findall(r"(?m)\| +(flax|pandas|matplotlib)$", result.stderr)
