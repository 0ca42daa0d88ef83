"""The sections of a report that need the checkpoints themselves: margins, and one checkpoint's layers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

import jaxbounds as jb
from jaxbounds import checkpoints, plot
from jaxbounds._base import Params, cell_text, named_leaves
from jaxbounds.checkpoints import last_step, read_leaves, shaped_like, subtree_leaves
from jaxbounds.reports import figure_of, image, tag
from jaxbounds.sweeps import read_data

_MAX_RUNS = 6


def _reference(table: pd.DataFrame, run: str, like: Params, settings: Mapping[str, Any]) -> Params:
    reference = settings["reference"]
    if reference in (None, "identity"):
        return reference
    if reference == "initial":
        reference = table["checkpoint"][(table["run"] == run) & table["step"].isin([0])].iloc[-1]
    leaves = read_leaves(last_step(reference))
    return shaped_like(subtree_leaves(leaves, settings["subtree"], optional=True, wanted=named_leaves(like)), like)


def last_checkpoints(
    table: pd.DataFrame, traced: Callable[[str], tuple[jb.Net, Params]], train: Any, settings: Mapping[str, Any]
) -> Iterator[str]:
    last = table[table["status"] == "ok"].drop_duplicates("run", keep="last")
    if last.empty or last["train_error"].isna().all():
        return
    data, margins = (
        read_data(traced(last["checkpoint"].iloc[0])[0], train, "train", settings["loss"], settings["classes"]),
        {},
    )
    for row in last.head(_MAX_RUNS).itertuples():
        net, like = traced(row.checkpoint)
        params = checkpoints.load(row.checkpoint, like=like, subtree=settings["subtree"])
        reference = _reference(table, row.run, like, settings)
        sample = jb.observe(
            net, params, data.x, data.targets.indices, reference=reference, batch_size=settings["batch_size"]
        )
        margins[cell_text(row.checkpoint)] = sample
    figure = figure_of(3.8)
    plot.margin_distributions(margins, ax=figure.subplots())
    yield tag("h2", "Margins on the training data")
    yield tag("p", f"The last sound checkpoint of {len(margins)} of the {len(last)} runs that have one.")
    yield image(figure, "Distributions of margins")

    bound = None
    with contextlib.suppress(jb.UnsupportedError):
        options = {name: settings[name] for name in ("margin", "delta", "trust_reference")} | {"reference": reference}
        # The table has checked the reference, and is empty where it is not to be trusted.
        if "bounds.spectral_margin" not in table.attrs["skipped"]:
            bound = jb.bounds.spectral_margin(net, params, sample, **options)
    figure = figure_of(4.5)
    axes = figure.subplots(1, 1 if bound is None else 2, squeeze=False)[0]
    plot.singular_value_decay(dict(zip(net.layer_names, jb.singular_values(net, params), strict=True)), ax=axes[0])
    if bound is not None:
        plot.layer_factors(bound, ax=axes[1])
    yield tag("h2", f"The layers of {row.checkpoint}")
    yield tag("p", "A convolution's singular values are those of its kernel as a matrix, not of the operator.")
    yield image(figure, "Singular values and factors of each layer")
