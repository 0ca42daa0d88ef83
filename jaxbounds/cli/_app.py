"""The program and its commands. None loads Flax, pandas or matplotlib before it runs, so `--help` is quick."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from jaxbounds import __version__
from jaxbounds.cli._evaluate import evaluate
from jaxbounds.cli._factorize import factorize
from jaxbounds.cli._inspect import inspect
from jaxbounds.cli._output import output_option, plain_console
from jaxbounds.cli._selfcheck import selfcheck
from jaxbounds.cli._tables import join, rank, report

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, and exit: with 0 on success, 1 for input that cannot be used, and 2 for wrong usage.

    Args:
        args: The arguments. By default, those of the process.
    """
    if args is None:
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        # JAX's cache is a setting of the whole process, which is ours only when the arguments are.
        app(args, prog_name="jaxbounds", obj={"owns_process": args is None})
    except (ValueError, OSError) as error:
        # These are how the library and the system report a user's mistake. Anything else is a bug, and keeps its trace.
        plain_console(stderr=True).print(Text.assemble(("Error: ", "bold red"), str(error)), soft_wrap=True)
        raise SystemExit(1) from None


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"jaxbounds {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Spectral norms, margins and generalization bounds for JAX and Flax models."""


@app.command()
def demo(
    output: Annotated[Path, output_option("Where to save the plot: .png, .pdf or .svg.")] = Path("margins.png"),
    steps: Annotated[int, typer.Option(min=1, help="Training steps for each kind of labels.")] = 1500,
    width: Annotated[int, typer.Option(min=1, help="Units in each of the two hidden layers.")] = 256,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Fixes the weights, batches and random labels.")] = 0,
) -> None:
    """Train on true and on random labels, and compare margins and bounds.

    The handwritten digits ship in the package: nothing is downloaded.
    """
    from jaxbounds.cli._demo import run_demo

    run_demo(output, steps=steps, width=width, seed=seed)


for command in (evaluate, join, rank, report, inspect, factorize):
    app.command(no_args_is_help=True)(command)
app.command()(selfcheck)
