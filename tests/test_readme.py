import pathlib
import re

import jaxbounds as jb

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_the_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert (names["model"].apply(names["cut"], names["x_test"]).argmax(1) != names["y_test"]).mean() < 0.1
    assert names["sample"].error < names["certificate"].value < 0.15
    assert "bounds.holdout = " in capsys.readouterr().out


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|png|ipynb|py))(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_and_the_catalogue_list_every_name():
    reference, catalogue = ((ROOT / "docs" / name).read_text() for name in ("api.md", "catalogue.md"))
    modules = [jb, *(getattr(jb, name) for name in jb.__all__ if hasattr(getattr(jb, name), "__path__"))]
    assert set(re.findall(r"::: (\S+)", reference)) == {module.__name__ for module in modules}
    for namespace in ("measures", "rates", "bounds"):
        names = set(getattr(jb, namespace).__all__) - {"binomial_upper", "kl_upper"}
        assert set(re.findall(rf"\| `{namespace}\.(\w+)`", catalogue)) == names
