"""The page as a whole."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxbounds._io import local_path, replace_whole, require_ours
from jaxbounds.reports._answer import answer
from jaxbounds.reports._curves import column_curves, layer_curves
from jaxbounds.reports._html import table_of, tag
from jaxbounds.tables import is_ok, read_table

if TYPE_CHECKING:
    import pandas as pd

_TITLE = "<title>jaxbounds report</title>"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 70em;
  margin: 2em auto; padding: 0 1em; }
img { max-width: 100%; } div { overflow: auto; max-height: 36em; } table { border-collapse: collapse; }
th, td { padding: .2em .7em; text-align: left; white-space: nowrap; border-bottom: 1px solid #ddd; }
th { position: sticky; top: 0; background: #f4f4f4; }
"""
_KINDS = (
    "Only a column named bounds.… is a guarantee: taken alone, it is at least the true error with probability {}, "
    "and at 1 or above it says nothing. A rate is a bound's leading term, and a measure a complexity of the weights."
)


def report(table: Any, path: str | os.PathLike[str], *, hyperparameters: Any = None, gap: str | None = None) -> None:
    """Writes one HTML file that opens with the answer: which columns of a table predict the gap, and how surely.

    It ranks each run's last step, and nothing that is made from the test set. Every layer and every column
    along training follow, and the table itself. With too few runs to rank, it opens with those curves. The
    file has no scripts and needs no network.

    Args:
      table: The result of `evaluate`, several of them concatenated, or the path of a saved one.
      path: The file to write, which must end in `.html`. An earlier report is replaced, but no other file.
      hyperparameters: As for `rank_measures`. By default those that `evaluate` was given.
      gap: As for `rank_measures`.

    Examples:
      >>> import pathlib, tempfile, pandas as pd, jaxbounds as jb
      >>> table = pd.DataFrame({"train_error": 0.0, "test_error": [n / 10 for n in range(8)], "size": range(8)})
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jb.report(table, f"{folder}/report.html")
      ...     "size predicts the gap" in pathlib.Path(folder, "report.html").read_text("utf-8")
      True
    """
    table = read_table(table) if isinstance(table, str | os.PathLike) else table
    if not hasattr(table, "columns") or table.empty:
        raise ValueError("table must be the result of evaluate, or the path of a saved one, with at least one row")
    write_report(table, path, hyperparameters, gap)


def checked_path(path: str | os.PathLike[str]) -> Path:
    found = local_path(path, "a report is written to a disk")
    if found.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a report must end in .html, not '{found.name}'")
    require_ours(found, _TITLE)
    found.parent.mkdir(parents=True, exist_ok=True)
    return found


def write_report(
    table: "pd.DataFrame",
    path: str | os.PathLike[str],
    hyperparameters: Any = None,
    gap: str | None = None,
    *,
    about: str = "",
    confidence: str = "1 − δ",
    more: Iterable[str] = (),
) -> None:
    """`more` holds further sections, which need the checkpoints themselves."""
    found, skipped = checked_path(path), table.attrs.get("skipped", {})
    flagged = sum(not is_ok(status) for status in table.get("status", ()))
    is_ranked, ranking = answer(table, hyperparameters, gap)
    curves = [*layer_curves(table), *column_curves(table)]
    parts = [
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{_TITLE}',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style></head><body>',
        tag("h1", "jaxbounds report"),
        *([*ranking, *curves] if is_ranked else [*curves, *ranking]),
        *more,
        tag("h2", "The table"),
        tag("p", f"Checkpoints: {len(table)}, of which {flagged} flagged. {about}{_KINDS.format(confidence)}"),
        table_of(list(table), table.itertuples(index=False)),
        *([tag("h2", "Columns left out"), table_of(["column", "reason"], skipped.items())] if skipped else []),
        "</body></html>\n",
    ]
    replace_whole(found, "\n".join(parts).encode())
