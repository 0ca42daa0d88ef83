"""One checkpoint's row: a pass over each sample, then the columns, which share the checkpoint's statistics."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxbounds._base import MissingGainsError, UnsupportedError, describe, to_host
from jaxbounds.extend import Staged, Weights, has_seen
from jaxbounds.margins import Plan, Sample, choose_margin, plan_for, sample_of
from jaxbounds.network import IDENTITY, Leaves, Net, bind
from jaxbounds.sweeps._column import BoundCell, Cell, Column, Tree, require_new
from jaxbounds.sweeps._data import Data
from jaxbounds.sweeps._slips import REFERENCE_CELL
from jaxbounds.sweeps._sources import Loaded, Reader
from jaxbounds.tables import FIXED_COLUMNS, Row

# Data up to this size stays on an accelerator between checkpoints.
_RESIDENT_BYTES = 2**28


@functools.lru_cache(maxsize=16)
def _kept(column: Column) -> Staged:
    return Staged(column.cells)


class Engine:
    """The columns of one net. It first tries them on blank weights, which tells what applies and compiles nothing.

    Attributes:
      skipped: Why each column that does not apply is left out.
      bounds: For each column of bounds, whether it rests on the reference.
    """

    def __init__(
        self,
        net: Net,
        reader: Reader,
        columns: Sequence[Column],
        samples: Mapping[str, Data],
        options: Mapping[str, Any],
        batch_size: int | None,
        mesh: Mesh | None,
    ) -> None:
        """With a `mesh`, its devices share the data."""
        self._net, self._reader, self._samples, self._batch_size = net, reader, samples, batch_size
        self._mesh, self._columns, self._options = mesh, columns, dict(options)
        # A user's function may read variables that have changed since the last call, so it is traced anew.
        self._staged = {c: _kept(c) if c.is_ours else Staged(c.cells) for c in columns}
        self._asked = tuple(dict.fromkeys(each for column in columns for each in column.asks))
        self._earlier: dict[str, Sample] = {}
        self._resident: dict[Any, Any] = {}
        self.skipped: dict[str, str] = {}
        self.bounds: dict[str, bool] = {}
        self._gains = False
        try:
            self._trial = self._tried()
        except MissingGainsError:
            self._gains = True
            self._trial = self._tried()
        self._columns = list(self._trial)

    def _tried(self) -> dict[Column, tuple[Weights, dict[str, Any], list[str]]]:
        """For each column that applies, its arguments for blank weights and the names of its cells."""
        blanks = [
            np.broadcast_to(np.array(np.nan if np.issubdtype(kind.dtype, np.floating) else 0, kind.dtype), kind.shape)
            for kind in self._reader.kinds.values()
        ]
        loaded = Loaded(blanks, blanks if self._reader.has_reference else ())
        (weights, reference), gains_fault = self._weights(loaded), None
        try:
            sample = self._sample("train", weights, reference)
        except UnsupportedError as error:
            self._gains, gains_fault = False, error
            sample = self._sample("train", weights, reference)
        found: dict[Column, Any] = {}
        names, host_sample = set(FIXED_COLUMNS), to_host(sample)
        for column in self._columns:
            try:
                arguments = self._arguments(column, loaded, reference, host_sample if column.runs_on_host else sample)
                cells = (column.cells if column.runs_on_host else self._staged[column].shapes)(weights, arguments)
            except (UnsupportedError, MissingGainsError) as error:
                if isinstance(error, MissingGainsError) and gains_fault is None:
                    raise
                reason = str(gains_fault if isinstance(error, MissingGainsError) else error)
                if not column.optional:
                    raise UnsupportedError(f"column '{column.name}': {reason}") from error
                self.skipped[column.name] = reason
                continue
            for name, cell in cells.items():
                require_new(name, names)
                names.add(name)
                self.bounds |= {name: "reference" in column.named} if isinstance(cell, BoundCell) else {}
            found[column] = weights, arguments, list(cells)
        return found

    def identities(self, *, hashed: bool) -> dict[str, str]:
        """What each cell holds, for resuming: a user's function is known by its whole program."""
        found: dict[str, str] = {}
        for column, (weights, arguments, names) in self._trial.items():
            mark = ""
            if hashed and not column.is_ours:
                mark = f"@{hashlib.sha256(self._staged[column].program(weights, arguments).encode()).hexdigest()[:32]}"
            found |= {name: name + mark for name in names}
        return found

    def _weights(self, loaded: Loaded) -> tuple[Weights, Weights | None]:
        def leaves(arrays: Any) -> Leaves:
            return Leaves(tuple(arrays[: len(self._net._graph.arguments)]))

        weights = Weights(bind(self._net, leaves(loaded.arrays)))
        return weights, weights._bind(leaves(loaded.reference) if loaded.reference else self._named_reference)

    @property
    def _named_reference(self) -> str | None:
        return IDENTITY if self._reader.identity else None

    def _plan(self, role: str) -> Plan:
        def own(role: str) -> Plan:
            examples, gains = len(self._samples[role].x), self._gains and role == "train"
            return plan_for(self._net, examples, self._batch_size, gains=gains, mesh=self._mesh)

        # The test data takes the training data's program, unless that would be much slower than one of its own.
        plan, first = own(role), own(next(iter(self._samples)))
        return first if first.gains == plan.gains and 2 * first.chunk >= plan.chunk and first.turns == 1 else plan

    def _inputs(self, role: str, *, whole: bool = False) -> Any:
        x, device = self._samples[role].x, jax.config.jax_default_device  # type: ignore[attr-defined]
        is_small = sum(array.nbytes for array in jax.tree.leaves(x)) <= _RESIDENT_BYTES
        if not whole and not (is_small and self._mesh is None and jax.default_backend() != "cpu"):
            return x
        if (role, device) not in self._resident:
            self._resident[role, device] = jax.device_put(x)
        return self._resident[role, device]

    def _sample(self, role: str, weights: Weights, reference: Weights | None) -> Any:
        """None if there is no such data."""
        if role not in self._samples:
            return None
        asked, base = self._asked if role == "train" else (), None if reference is None else reference._kernels
        arguments = self._inputs(role), self._samples[role].targets, self._plan(role), asked, self._earlier.get(role)
        self._earlier[role] = sample = sample_of(weights._kernels, base, *arguments)
        return sample

    def _arguments(self, column: Column, loaded: Loaded, reference: Weights | None, sample: Any) -> dict[str, Any]:
        offered, params = self._options | {"reference": reference}, None
        # The table checks its own reference, for all the rows that share it. A column checks any other.
        offered["trust_reference"] = offered["trust_reference"] or "reference" in column.named
        if not column.takes_weights:
            params, base = (
                Tree(dict(zip(self._reader.kinds, a, strict=False))) for a in (loaded.arrays, loaded.reference)
            )
            offered["reference"] = base if loaded.reference else self._named_reference
        if train := self._samples.get("train"):
            offered |= {"y": train.labels} | ({"loss": train.targets.loss} if train.targets.loss else {})
            # The inputs go to the device whole only for a column that names them.
            offered |= (
                {"x": self._net._graph.inputs.tree(self._inputs("train", whole=True))} if "x" in column.named else {}
            )
        if "key" in column.named:
            offered["key"] = jax.random.key(0)
        return column.arguments(offered, sample, params)

    def begin(self, loaded: Loaded) -> Callable[[], Row]:
        """Does the device's part of a row, and returns a function that does the host's."""
        weights, reference = self._weights(loaded)
        samples = {role: self._sample(role, weights, reference) for role in self._samples}
        cells: dict[str, Cell] = {}
        for column in (column for column in self._columns if not column.runs_on_host):
            cells |= self._staged[column](weights, self._arguments(column, loaded, reference, samples.get("train")))

        def finish() -> Row:
            on_host, found = to_host((samples, cells))
            for column in (column for column in self._columns if column.runs_on_host):
                found |= column.cells(weights, self._arguments(column, loaded, reference, on_host.get("train")))
            row = _row(int(weights._kernels.status), on_host, self._options["margin"], found)
            return {**row, REFERENCE_CELL: self._reference_cell(weights, reference, on_host.get("train"), row)}

        return finish

    @np.errstate(all="ignore")
    def _reference_cell(self, weights: Weights, reference: Weights | None, sample: Any, row: Row) -> float:
        if not (self._reader.has_reference and reference and sample is not None and any(self.bounds.values())):
            return math.nan
        least = np.fmin.reduce([row[name] for name, rests in self.bounds.items() if rests])
        # Some random starts are good by luck, so it takes a bound that says something to doubt a run's step 0.
        is_doubted = least < 1 or not self._reader.is_initial
        is_seen = is_doubted and has_seen(weights._kernels, reference._kernels, sample, least)
        return (float(reference.fingerprint) + 1) * (-1 if is_seen else 1)  # type: ignore[arg-type]


@np.errstate(all="ignore")
def _row(weights_status: int, samples: Mapping[str, Sample], margin: Any, cells: Mapping[str, Cell]) -> Row:
    train, test, values = samples.get("train"), samples.get("test"), dict[str, float]()
    status = weights_status if train is None else int(train.status)
    for role, sample in samples.items():
        values[f"{role}_error"] = math.nan if sample.margins is None else float(sample.error)
        values[f"{role}_loss"] = float(sample.loss)
    if margin is None and train is not None and train.margins is not None:
        margin = choose_margin(train, None)[0]
    values["margin"] = float(margin) if not status and margin is not None and margin > 0 else math.nan
    for name, (plain, log, code) in cells.items():
        values[name] = math.nan if code else float(plain + np.exp(log))
        status |= int(code)
    words = [describe(status)] if status else []
    if test is not None and test.status and not weights_status:
        words.append(f"test data: {describe(test.status)}")
    return {"status": "; ".join(words) or "ok", **values}
