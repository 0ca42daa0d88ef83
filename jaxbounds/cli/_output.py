"""Text for a terminal, and the option that names a file to write."""

from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxbounds._base import cell_text


def output_option(meaning: str) -> Any:
    return typer.Option("--output", "-o", dir_okay=False, help=meaning)


def plain_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def text_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], *, text_columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        is_text = heading in text_columns
        table.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(Text(cell_text(cell)) for cell in row))
    return table


def print_whole(console: Console, table: Table) -> None:
    """At its full width, even on a narrow terminal, where folding would leave a name a letter for each line."""
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)
