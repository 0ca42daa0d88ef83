"""`evaluate`: a table with a row for each checkpoint.

Three checkpoints are under way at once: one is read, one goes over the data, and one has its columns worked out.
Meanwhile NumPy's linear algebra is held to half its threads, so that it leaves cores for the pass. Only that pass, the
path norms of a net with convolutions, costly columns and a user's functions are compiled, once for each device.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxbounds import bounds
from jaxbounds._base import (
    UnsupportedError,
    from_all_hosts,
    in_a_row,
    listed,
    outside_mesh,
    progress_bar,
    traced_number,
)
from jaxbounds.margins import Loss, checked_examples, largest_chunk
from jaxbounds.network import Leaves, Net, check_net, match_reference
from jaxbounds.sweeps._choice import choose_columns
from jaxbounds.sweeps._column import Column
from jaxbounds.sweeps._data import Data, read_samples
from jaxbounds.sweeps._engine import Engine
from jaxbounds.sweeps._schedule import finished_groups
from jaxbounds.sweeps._slips import Withheld, left_out, overlap, warn_of_copied_rows
from jaxbounds.sweeps._sources import Reader, by_net, list_entries
from jaxbounds.sweeps._store import Origin, SavedStore, Store
from jaxbounds.sweeps._twins import DISAGREEMENT, disagreements
from jaxbounds.tables import (
    DELTA_COLUMN,
    FIXED_COLUMNS,
    LOSS_COLUMNS,
    SIZE_COLUMN,
    USUAL_DELTA,
    Row,
    as_columns,
    as_frame,
    settings_by_run,
)

if TYPE_CHECKING:
    import pandas as pd

# Raise this when a formula's result is corrected, so that no saved row with the old result is used again.
_RESULTS_REVISION = 3
_HOLDOUT = "bounds.holdout"


@outside_mesh
def evaluate(
    net: Net | Mapping[Any, Net] | Callable[[str], Net],
    checkpoints: Any,
    *,
    train: Any = None,
    test: Any = None,
    reference: Any = None,
    subtree: str | None = None,
    columns: Any = None,
    margin: float | None = None,
    delta: float = 0.05,
    output: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    loss: Loss | None = None,
    unlabelled: Any = None,
    hyperparameters: Any = None,
    classes: bool = False,
    trust_reference: bool = False,
) -> "pd.DataFrame":
    """Every measure, rate and bound that applies, for each of many checkpoints.

    Checkpoints stream from disk and are spread over all devices. One that is corrupt, mismatched or diverged gets a
    row whose `status` says so. Under `jax.distributed`, every host makes the same call and gets the whole table.

    With a single checkpoint the first host's devices share the data. An iterable of batches is read once, into a
    temporary file. Checkpoints that could not be read are tried again on resuming.

    A function in `columns` gets `x` and `y` whole and on the device, with the labels as they were given. Its `key` is
    `jax.random.key(0)` for every checkpoint, so that their rows compare. Numbers by layer become the columns
    `NAME.LAYER`, and a dict's entries `NAME.KEY`. The package's functions and those made by `extend.formula`, also
    through `functools.partial`, share each norm, decomposition and pass over the data.

    A refused reference loses the bounds of every checkpoint that shares it. Under `reference="initial"`, step 0 is
    doubted only if one of its bounds is below 1, as when it was saved after training had begun.

    Args:
      net: The result of `trace`, or of `matrices`, which also serves runs of other widths and depths. For several
        architectures, a mapping from runs to nets, or a function of the checkpoint's name. A column that applies to
        only some of them is empty for the others.
      checkpoints: A folder or a pattern; a list of trees or paths; a mapping from names to either; or a stack.
      train: The training data: `(x, y)`, a dict of inputs and `labels`, or an iterable of such batches. Labels are as
        for `observe`. Without it, the table has the measures of the weights alone.
      test: Likewise, data that training never saw. If it overlaps `train`, `bounds.holdout` is left out.
      reference: None for zero, "identity", a tree or a path. For one of each run's own: "initial" (its checkpoint
        of step 0), a mapping from runs to trees or paths, a list with one for each checkpoint, or a function of
        the checkpoint's name. For a bound it must not depend on the data.
      subtree: Look only below this path of each checkpoint, such as "ema_params"; and of a reference that has it.
      columns: By default all that apply, with measured gains if the net has no worst-case ones. Otherwise a list
        of names such as "measures.lipschitz", "bounds" or "layers", of functions, and of mappings from names to
        functions. A function takes `(net, params)` or `(net, params, sample)`, and `x`, `y`, `key`, `reference`,
        `margin`, `delta` and `loss` if it names them. It returns one number, a `Measure`, a `Bound`, a number for each
        layer, or a dict of those. The costly sets "curvature" and "jiang" run only if they are named.
      margin: γ. By default each checkpoint's own, as in `rates.spectral_margin`.
      delta: The failure probability of each bound. `bounds.holdout` shares it among the checkpoints.
      output: A `.csv` or `.json` file, saved as the sweep goes. The same call resumes from `<output>.resume`, and
        computes a row again if its weights, its reference, the data or the settings have changed. Earlier rows
        stay in the file if they compare with these, and otherwise in a copy that a warning names.
      batch_size: Examples in a chunk, as for `observe`.
      progress: Show progress, and the columns skipped, on standard error.
      loss: For regression, as for `observe`. By default the loss is the cross-entropy.
      unlabelled: Inputs that no run was trained on. They add the column `measures.disagreement`: how often each
        checkpoint differs on them from those of the other runs with the same net and hyperparameters.
      hyperparameters: A mapping by run, a CSV or JSON file, or "names", as for `rank_measures`. Each becomes a
        column, between `step` and `status`.
      classes: As for `observe`.
      trust_reference: Vouches that the reference never saw the training data. Without it, the bounds that rest on a
        reference are left out if it equals a checkpoint that clearly beats every constant prediction.

    Returns:
      A table with `checkpoint`, `run`, `step`, `status` ("ok", or the fault in words), `train_error`, `test_error`,
      `margin`, `train_loss`, `test_loss` and the columns, in float64. By default those end with each layer's
      `layers.spectral_norm.NAME` and `layers.stable_rank.NAME`, and `train_size` holds n.
      `table.attrs["skipped"]` gives the reason for each column left out, `table.attrs["left_out"]` the leaves that
      are in no layer, and `table.attrs["from_test_data"]` the columns that are made from the test set.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> checkpoints, x = [{"w": scale * jnp.eye(2)} for scale in (1.0, 3.0)], jnp.eye(2)
      >>> net = jb.trace(lambda p, x: x @ p["w"], checkpoints[0], x)
      >>> table = jb.evaluate(net, checkpoints, train=(x, [0, 1]), columns=["measures.lipschitz"], progress=False)
      >>> table["measures.lipschitz"].round(3).tolist()
      [1.0, 3.0]
    """
    options = {"margin": None if margin is None else traced_number("margin", margin)}
    options["delta"] = traced_number("delta", delta, "(0, 1)")
    if not (callable(net) or isinstance(net, Mapping)):
        check_net(net)
    entries = list_entries(net if isinstance(net, Net) else None, checkpoints)
    groups = by_net(net, entries, subtree)
    if batch_size is not None or any(data is not None for data in (train, test, unlabelled)):
        largest_chunk(next(iter(groups)), batch_size)
    chosen = choose_columns(groups, columns)
    runs = dict.fromkeys(entry.run for entry in entries)
    settings = {} if hyperparameters is None else settings_by_run(runs, hyperparameters)
    samples = read_samples(groups, {"train": train, "test": test}, loss, classes)
    unlabelled = {} if unlabelled is None else {each: checked_examples(each, unlabelled) for each in groups}
    data, slips = next(iter(samples.values())), dict[str, str]()
    chosen, derived, skipped = _with_holdout_apart(chosen, data.get("test"), delta / len(entries))
    if derived and "train" in data and (reason := overlap(data["train"], data["test"].x, "test")):
        derived, slips[_HOLDOUT] = {}, reason
    fresh = next(iter(unlabelled.values()), None)
    if unlabelled and "train" in data and (reason := overlap(data["train"], fresh, "unlabelled")):
        unlabelled, slips[DISAGREEMENT] = {}, reason

    # With several nets a column that was asked for by name need only apply to one.
    tried = tuple(dataclasses.replace(column, optional=True) for column in chosen) if len(groups) > 1 else chosen
    engines, origins, twins = {}, dict[int, Origin](), dict[int, float]()
    for each, indices in groups.items():
        spare, hashed = not all(column.takes_weights for column in chosen), output is not None
        reader = Reader(each, entries, entries[indices[0]], reference, subtree=subtree, spare=spare, hashed=hashed)
        if reader.has_reference:
            match_reference(each, Leaves(()))
        mesh = in_a_row(jax.local_devices()) if len(indices) == 1 and not reader.keeps_sharding else None
        engines[each] = Engine(
            each, reader, tried, samples[each], options | {"trust_reference": bool(trust_reference)}, batch_size, mesh
        )
        described = _settings(each, samples[each], [*options.values(), trust_reference], reader) if hashed else ""
        origins |= dict.fromkeys(indices, Origin(reader, described, engines[each].identities(hashed=hashed)))
        if unlabelled:
            twins |= disagreements(
                each, reader, {i: entries[i] for i in indices}, unlabelled[each], settings, batch_size
            )
    if unlabelled:
        derived[DISAGREEMENT] = lambda index, _: twins.get(index, math.nan)
    skipped = _skipped(chosen, [engine.skipped for engine in engines.values()]) | skipped | left_out(slips)
    of_bounds = {name: rests for engine in engines.values() for name, rests in engine.bounds.items()}
    withheld = Withheld([name for name, rests in of_bounds.items() if rests and not trust_reference])
    if (of_bounds or _HOLDOUT in derived) and float(delta) != USUAL_DELTA:
        derived[DELTA_COLUMN] = lambda *_: float(delta)
    if "train" in data:
        derived[SIZE_COLUMN] = lambda *_: float(data["train"].draws)
    names = list(dict.fromkeys([*FIXED_COLUMNS, *LOSS_COLUMNS, *(n for o in origins.values() for n in o.identities)]))
    held = as_columns(settings, [*names, *derived, DELTA_COLUMN, SIZE_COLUMN])
    derived |= {name: lambda index, _, by_run=by_run: by_run[entries[index].run] for name, by_run in held.items()}
    names[names.index("status") : names.index("status")] = held

    is_first_host = jax.process_index() == 0
    store = Store(entries, names, derived, withheld)
    if output is not None and is_first_host:
        store = SavedStore(entries, names, derived, withheld, Path(output), [origins[i] for i in range(len(entries))])
    shown = progress and is_first_host
    with progress_bar("Checkpoints", len(entries), shown=shown) as advance, contextlib.closing(store):
        store.keep(from_all_hosts(store.saved_rows())[0])
        advance(len(store.rows))
        for each, indices in groups.items():
            engine, waiting = engines.pop(each), [index for index in indices if index not in store.rows]
            together = origins[indices[0]].reader.keeps_sharding
            for group in finished_groups(
                waiting, engine, lambda i: origins[i].reader.load(entries[i]), together=together
            ):
                store.add(group)
                advance(len(group))
    rows, names = store.table()
    table, skipped = as_frame(rows, names), skipped | left_out(withheld.reasons)
    warn_of_copied_rows(data, rows, dict.fromkeys(of_bounds, "train") | {_HOLDOUT: "test"})
    outside = list(dict.fromkeys(path for each in groups for path in each.left_out))
    # The engine shows the columns' functions only the training data.
    from_test = ["test_error", "test_loss", *({_HOLDOUT} & derived.keys())]
    table.attrs |= {"skipped": skipped, "from_test_data": from_test, "left_out": outside}
    table.attrs |= {"hyperparameters": settings} if settings else {}
    if shown:
        _print_skipped(skipped)
        if outside:
            print(f"left out of the layers: {listed(outside, 20)}", file=sys.stderr)
    return table


def _with_holdout_apart(
    chosen: tuple[Column, ...], test: Data | None, delta: float
) -> tuple[tuple[Column, ...], dict[str, Any], dict[str, str]]:
    """The held-out bound depends on how many checkpoints there are, so it is worked out on the host and never saved."""
    fault = "there is no test data" if test is None else ""
    if test is not None and test.targets.indices is None:
        fault = "for regression it needs the loss's range; call bounds.holdout with loss_range="
    holdout = next((column for column in chosen if column.name == _HOLDOUT and column.function is bounds.holdout), None)
    others = tuple(column for column in chosen if column is not holdout)
    if any(c.without_options is bounds.holdout for c in others) or (holdout and not holdout.optional and fault):
        raise ValueError(
            f"'{_HOLDOUT}' needs test data with class labels: pass test=, and ask for the column by that name"
        )
    if holdout is None or test is None or fault:
        return others, {}, {_HOLDOUT: fault} if holdout else {}
    return others, {_HOLDOUT: functools.partial(_holdout, test, delta)}, {}


def _skipped(chosen: Sequence[Column], by_net: Sequence[Mapping[str, str]]) -> dict[str, str]:
    found = {}
    for column in chosen:
        reasons = [skipped[column.name] for skipped in by_net if column.name in skipped]
        if len(reasons) == len(by_net) and not column.optional:
            raise UnsupportedError(f"column '{column.name}': {reasons[0]}")
        if reasons:
            some = f"for {len(reasons)} of the {len(by_net)} nets, " if len(reasons) < len(by_net) else ""
            found[column.name] = some + reasons[0]
    return found


def _settings(net: Net, samples: Mapping[str, Data], options: Sequence[Any], reader: Reader) -> str:
    data = {role: sample.digest() for role, sample in samples.items()}
    numbers = [None if option is None else float(option) for option in options]
    loss = next((getattr(sample.targets.loss, "identity", "") for sample in samples.values()), "")
    classes = [sample.targets.indices is not None for sample in samples.values()]
    return repr((_RESULTS_REVISION, net._digest, data, numbers, reader.identity, reader.is_initial, loss, classes))


def _holdout(test: Data, delta: float, _: int, row: Row) -> float:
    error, n = row.get("test_error", math.nan), test.draws
    if math.isnan(error):
        return math.nan
    if test.targets.counted is None:
        return bounds.binomial_upper(round(error * n), n, delta)
    return bounds.mean_upper(error, -math.log(delta) / n)


def _print_skipped(skipped: Mapping[str, str]) -> None:
    by_reason = collections.defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason.removeprefix(f"{name} ")].append(name)
    for reason, names in by_reason.items():
        print(f"skipped {', '.join(names)}: {reason}", file=sys.stderr)
