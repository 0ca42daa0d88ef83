"""`jaxbounds evaluate`."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from jaxbounds import __version__, sweeps
from jaxbounds._base import Params, listed
from jaxbounds.checkpoints import find, find_all, run_and_step
from jaxbounds.cli._cache import keep_compiled_programs
from jaxbounds.cli._code import load_function
from jaxbounds.cli._data import Samples, Subtree, json_object, load_loss, read_samples
from jaxbounds.cli._model import accepted_options, load_model, named_object, trace_model
from jaxbounds.cli._output import output_option, plain_console, text_table
from jaxbounds.network import Net
from jaxbounds.reports import checked_path, write_report
from jaxbounds.sweeps import choose_columns, read_data
from jaxbounds.tables import LOSS_COLUMNS, settings_by_run, table_path

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 12


def _names(items: Sequence[str] | None) -> list[str] | None:
    return [name.strip() for item in items for name in item.split(",")] if items else None


def _traced(trace: Callable[[Any], tuple[Net, Params]], samples: Samples) -> tuple[Net, Params, Samples]:
    """Several inputs are given to the model by name or, if it cannot take that, in their order."""
    try:
        return *trace(samples.example), samples
    except ValueError as by_name:
        if not isinstance(samples.example, dict):
            raise
        try:
            net, like = trace(samples.by_position().example)
        except ValueError:
            raise by_name from None
    order = ", ".join(samples.example)
    plain_console(stderr=True).print(f"The model is given the inputs in the order {order}; --inputs sets another.")
    return net, like, samples.by_position()


def evaluate(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            help="file.py:object or module:object. The object is a linen or NNX module, a class or function that "
            "builds one, or a function (params, x). A file with one model needs no :object. Its code is run."
        ),
    ],
    data: Annotated[
        Path,
        typer.Argument(
            help="An npz file with x and y, or x_train, y_train, x_test and y_test. For measures of the weights "
            "alone, the shape of one input instead, such as 28x28x1 or 128:int32."
        ),
    ],
    checkpoints: Annotated[
        list[str], typer.Argument(help="Orbax, msgpack, safetensors or npz checkpoints, folders of them, or patterns.")
    ],
    output: Annotated[Path, output_option("The table: .csv or .json. Run again to resume.")] = Path("results.csv"),
    report: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write one HTML file with plots.")] = None,
    test: Annotated[Path | None, typer.Option(help="An npz file of test data, if DATA has none.")] = None,
    reference: Annotated[
        str | None,
        typer.Option(help="Measure distances from 'initial' (each run's step 0), 'identity' or a checkpoint."),
    ] = None,
    trust_reference: Annotated[
        bool, typer.Option("--trust-reference", help="The reference never saw DATA, though it predicts its labels.")
    ] = False,
    trust_labels: Annotated[
        bool, typer.Option("--trust-labels", help="The labels are meant to equal the tokens, or to lie under the mask.")
    ] = False,
    subtree: Subtree = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--columns", "-c", help="Such as measures.lipschitz,bounds,file.py:function. By default, all that apply."
        ),
    ] = None,
    margin: Annotated[float | None, typer.Option(help="The margin γ. By default, each checkpoint's own.")] = None,
    delta: Annotated[float, typer.Option(help="The probability with which a bound may fail.")] = 0.05,
    model_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for building the model.")] = "{}",
    call_kwargs: Annotated[str, typer.Option(metavar="JSON", help="Arguments for calling the model.")] = "{}",
    inputs: Annotated[
        list[str] | None, typer.Option(help="The arrays of DATA that the model reads, such as tokens,mask.")
    ] = None,
    loss: Annotated[
        str | None, typer.Option(help="For regression: mse, mae, or file.py:function of (outputs, targets).")
    ] = None,
    classes: Annotated[bool, typer.Option("--classes", help="With --loss: the targets are class labels.")] = False,
    per_run: Annotated[
        bool, typer.Option("--per-run", help="Build and trace a model for each run, with the hyperparameters it takes.")
    ] = False,
    hyperparameters: Annotated[
        str | None, typer.Option(help="A .csv or .json file with a column run, or 'names' for runs like lr0.1_width64.")
    ] = None,
    disagreement: Annotated[
        bool, typer.Option("--disagreement", help="Add how often runs of one setting differ on the test inputs.")
    ] = False,
    divide_by: Annotated[float | None, typer.Option(help="Divide the inputs, as by 255 for raw images.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Examples at a time; lower it to save memory.")] = None,
    max_gib: Annotated[
        float, typer.Option(metavar="GIB", min=0, max=1e6, help="Refuse a data file of more GiB than this.")
    ] = 16,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 3 if any checkpoint is flagged.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
) -> None:
    """Tabulate errors, measures, rates and bounds, a row for each checkpoint.

    Example: jaxbounds evaluate model.py:MLP data.npz runs/ --report report.html

    Exits with 0 when the table is written, 1 for unusable input, 2 for wrong usage.
    """
    if context.obj["owns_process"]:
        keep_compiled_programs()
    # Find a mistake in a path before the work, not after it.
    table_path(output)
    if report is not None:
        checked_path(report)
    building, calling = json_object(model_kwargs, "--model-kwargs"), json_object(call_kwargs, "--call-kwargs")
    names = _names(columns)
    chosen = [load_function(name) if ":" in name else name for name in names] if names else None
    choose_columns((), chosen)
    settings: dict[str, Any] = {"reference": reference, "subtree": subtree, "margin": margin, "delta": delta}
    settings |= {"batch_size": batch_size, "loss": load_loss(loss), "hyperparameters": hyperparameters}
    settings |= {"classes": classes, "trust_reference": trust_reference}
    paths = find_all(checkpoints)
    samples = read_samples(data, test, _names(inputs), divide_by, int(max_gib * 2**30))
    errors = plain_console(stderr=True)
    if passed_over := [item for item in checkpoints if Path(item).is_file() and find(item)[0] not in paths]:
        errors.print(f"Warning: passed over what is no finished checkpoint: {listed(passed_over)}")
    if getattr(samples.example, "dtype", None) == np.uint8 and not quiet:
        errors.print("The inputs are uint8 and are used as they are. If training scaled them, pass --divide-by 255.")

    runs: dict[str, list[Path]] = {}
    for path in paths:
        runs.setdefault(run_and_step(path)[0] if per_run else "", []).append(path)
    by_run = settings_by_run(runs, hyperparameters, with_remarks=True) if per_run and hyperparameters else {}
    named, nets, models = named_object(model), dict[str, Any](), dict[str, Any]()
    for run, own in runs.items():
        options = building | accepted_options(named, by_run.get(run, {}))
        built = models[repr(options)] = models.get(repr(options)) or load_model(model, options, named)
        trace = functools.partial(
            trace_model, built, own, call_kwargs=calling, subtree=subtree, trust_labels=trust_labels
        )
        net, like, samples = _traced(trace, samples)
        nets |= dict.fromkeys(map(str, own), (net, like))
    if disagreement:
        if samples.test is None:
            raise ValueError("--disagreement needs test inputs")
        settings["unlabelled"] = net._graph.inputs.tree(read_data(net, samples.test, "test", settings["loss"]).x)
    which = (lambda name: nets[name][0]) if per_run else net
    table = sweeps.evaluate(
        which,
        paths,
        train=samples.train,
        test=samples.test,
        columns=chosen,
        output=output,
        progress=not quiet,
        **settings,
    )
    if table["train_loss"].isna().all() and (table["status"] != "ok").all():
        raise ValueError(f"no checkpoint gave a result; {output} says why for each. The first: {table['status'][0]}")
    if report is not None:
        from jaxbounds.cli._report import last_checkpoints

        about = f"Reference: {reference or 'zero'}. jaxbounds {__version__}. "
        more = last_checkpoints(table, nets.__getitem__, samples.train, settings)
        write_report(table, report, about=about, confidence=f"{1 - delta:g}", more=more)
    flagged = (table["status"] != "ok").sum()
    if not quiet:
        _summarize(table, [output, report] if report else [output])
    if flagged:
        errors.print(f"Warning: {flagged} of {len(table)} checkpoints are flagged; the column 'status' says why.")
    if flagged and strict:
        raise typer.Exit(3)


def _summarize(table: "pd.DataFrame", saved: Sequence[Path | None]) -> None:
    console = plain_console()
    figures = ("train_error", "test_error", "margin") if table["train_error"].notna().any() else LOSS_COLUMNS
    names = [name for name in ("checkpoint", *figures, "status") if table[name].notna().any()]
    rows = table[names].head(_SHOWN_ROWS).to_numpy().tolist()
    if len(table) > _SHOWN_ROWS:
        rows.append(["…"])
    console.print(text_table(names, rows, text_columns=("checkpoint", "status")))
    size = f"{len(table)} {'row' if len(table) == 1 else 'rows'} of {table.shape[1]} columns"
    console.print(f"Saved {size} to {' and '.join(map(str, saved))}", soft_wrap=True)
