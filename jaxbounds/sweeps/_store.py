"""The rows of a sweep as they are finished, in memory and on disk."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxbounds.sweeps._slips import REFERENCE_CELL, Withheld
from jaxbounds.sweeps._sources import Entry, Reader
from jaxbounds.tables import FIXED_COLUMNS, LOSS_COLUMNS, Output, Row

Derived = Mapping[str, Callable[[int, Row], Any]]


class Origin(NamedTuple):
    """What an entry's row depends on besides its weights: its net, and what each of that net's columns computes."""

    reader: Reader
    settings: str
    identities: Mapping[str, str]


class Store:
    """The rows so far, by entry. `derived` columns are functions of an entry's index and the rest of its row."""

    def __init__(self, entries: Sequence[Entry], names: Sequence[str], derived: Derived, withheld: Withheld) -> None:
        self.entries, self.names, self.derived, self.withheld = entries, names, derived, withheld
        self.rows: dict[int, Row] = {}

    def saved_rows(self) -> list[tuple[int, Row]]:
        return []

    def keep(self, rows: Iterable[tuple[int, Row]]) -> None:
        for index, row in rows:
            self.rows[index] = {**row, **{name: function(index, row) for name, function in self.derived.items()}}

    def add(self, finished: Sequence[tuple[int, str, Row]]) -> None:
        self.keep((index, row) for index, _, row in finished)

    def table(self) -> tuple[list[Row], list[str]]:
        """The rows, and the names of the columns."""
        labels = ({"checkpoint": entry.name, "run": entry.run, "step": entry.step} for entry in self.entries)
        rows = [{**label, **self.rows[index]} for index, label in enumerate(labels) if index in self.rows]
        return self.withheld(rows, list(dict.fromkeys([*self.names, *self.derived])))

    def close(self) -> None:
        pass


class SavedStore(Store):
    """Also keeps the rows on disk: each at once in the journal, and the table as often as is cheap."""

    def __init__(
        self,
        entries: Sequence[Entry],
        names: Sequence[str],
        derived: Derived,
        withheld: Withheld,
        output: Path,
        origins: Sequence[Origin],
    ) -> None:
        super().__init__(entries, names, derived, withheld)
        self._origins, self._output = origins, Output(output)
        self._journal, self._next_write = self._output.journal, 0.0
        distinct = list({id(origin): origin for origin in origins}.values())
        self._basis = {}
        for name in names[names.index("status") :]:
            keys = {_key(o, f"{o.reader.has_reference}{_saved_as(o).get(name, name)}") for o in distinct}
            self._basis[name] = (keys.pop() if len(keys) == 1 else _hash(str(sorted(keys))))[:16]

    def saved_rows(self) -> list[tuple[int, Row]]:
        found: list[tuple[int, Row]] = []
        for index, origin in enumerate(self._origins if self._journal.rows else ()):
            saved = self._journal.rows.get(_key(origin, origin.reader.load(self.entries[index]).key), {})
            if saved.keys() >= set(_saved_as(origin).values()):
                found.append((index, {name: saved[identity] for name, identity in _saved_as(origin).items()}))
        return found

    def add(self, finished: Sequence[tuple[int, str, Row]]) -> None:
        self._journal.append(
            (_key(origin, key), {identity: row.get(name, math.nan) for name, identity in _saved_as(origin).items()})
            for index, key, row in finished
            if key and (origin := self._origins[index])
        )
        super().add(finished)
        start = time.monotonic()
        if start >= self._next_write:
            self._write()
            # Rewriting takes longer as the table grows, so keep it to a twentieth of the time.
            self._next_write = start + 20 * (time.monotonic() - start)

    def _write(self) -> None:
        if self.rows:
            self._output.write(*self.table(), self._basis, self.derived)

    def close(self) -> None:
        try:
            self._write()
        finally:
            self._output.close()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _key(origin: Origin, weights_key: str) -> str:
    return _hash(origin.settings + weights_key)


def _saved_as(origin: Origin) -> dict[str, str]:
    fixed = (*FIXED_COLUMNS[FIXED_COLUMNS.index("status") :], *LOSS_COLUMNS, REFERENCE_CELL)
    return {name: name for name in fixed} | dict(origin.identities)
