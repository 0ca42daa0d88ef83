"""`jaxbounds join`, `rank` and `report`: what is done with saved tables."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxbounds import reports
from jaxbounds.cli._output import output_option, plain_console, print_whole, text_table
from jaxbounds.ranking import rank_last_steps
from jaxbounds.tables import is_settings_source, join_tables, records, save_table

if TYPE_CHECKING:
    import pandas as pd

Tables = Annotated[list[Path], typer.Argument(help="Tables that evaluate wrote: .csv or .json.")]
Hyperparameters = Annotated[
    str | None,
    typer.Option(help="A .csv or .json file with a column run; 'names', for runs such as lr0.1_width64; or columns."),
]
Gap = Annotated[str | None, typer.Option(help="error or loss. By default the error, if there is one.")]


def _hyperparameters(text: str | None) -> Any:
    return text if text is None or is_settings_source(text) else [name.strip() for name in text.split(",")]


def _save(table: "pd.DataFrame", output: Path, *, replaces: bool) -> None:
    save_table(output, records(table), list(table), replaces=replaces)
    plain_console().print(f"Saved {len(table)} rows of {table.shape[1]} columns to {output}", soft_wrap=True)


def join(tables: Tables, output: Annotated[Path, output_option("A new .csv or .json.")] = Path("joined.csv")) -> None:
    """Join tables into one. Rows of one checkpoint become one row."""
    _save(join_tables(tables), output, replaces=False)


def rank(
    tables: Tables,
    hyperparameters: Hyperparameters = None,
    gap: Gap = None,
    output: Annotated[Path | None, output_option("Save all the scores.")] = None,
) -> None:
    """Show which columns of saved tables predict the generalization gap."""
    study, console = rank_last_steps(join_tables(tables), _hyperparameters(hyperparameters), gap), plain_console()
    console.print(reports.verdict(study))
    print_whole(console, text_table(*reports.score_rows(study.scores), text_columns=["column"]))
    console.print(study.note)
    if output is not None:
        _save(study.scores.reset_index(), output, replaces=True)


def report(
    tables: Tables,
    hyperparameters: Hyperparameters = None,
    gap: Gap = None,
    output: Annotated[Path, output_option("The HTML file.")] = Path("report.html"),
) -> None:
    """Write one HTML file with the ranking and plots of saved tables."""
    reports.report(join_tables(tables), output, hyperparameters=_hyperparameters(hyperparameters), gap=gap)
    plain_console().print(f"Saved {output}", soft_wrap=True)
