"""The table that a sweep writes, and what becomes of the one that was there before.

Earlier rows stay if they have the same net, data, γ and δ, and are likewise with or without a reference. A sweep holds
a lock, on `.table.csv.lock` for `table.csv`, that ends with its process.
"""

import itertools
import math
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxbounds.tables._files import LABEL_COLUMNS, Row, read_table, records, table_path, write_table
from jaxbounds.tables._journal import Journal

# A norm differs by about this much when the other columns lead to another way of finding it.
_SAME_RESULT = 1e-4


class Output:
    """A locked table with its journal. No finished row is lost: it stays in the table, or in a copy of the old one."""

    def __init__(self, path: Path) -> None:
        import filelock

        path = table_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path.resolve()
        self._lock = filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"), timeout=0)
        try:
            self._lock.acquire()
            self._names, self._earlier = _earlier_table(path)
            self.journal = Journal(path)
        except filelock.Timeout:
            raise ValueError(f"another sweep is writing {path}; wait for it, or choose another output") from None
        except BaseException:
            self._lock.release()
            raise
        self._stamp, self._is_copied = self._current_stamp(), False

    def _current_stamp(self) -> tuple[int, int] | None:
        return (self._path.stat().st_mtime_ns, self._path.stat().st_size) if self._path.exists() else None

    def write(self, rows: Sequence[Row], names: Sequence[str], basis: dict[str, str], derived: Collection[str]) -> None:
        """Writes these rows after the earlier ones of other checkpoints, if those compare with them.

        Args:
          rows: All that this sweep has finished.
          names: Their columns.
          basis: What each column's numbers depend on, apart from the checkpoint.
          derived: Columns that change with the number of checkpoints, so that a change in them is no loss.
        """
        before = self.journal.basis
        if before and all(before.get(name, value) == value for name, value in basis.items()):
            ours = set(map(_identity, rows))
            kept = [row for row in self._earlier if _identity(row) not in ours]
        else:
            kept = []
            # The journal is about to vouch for the new basis, which these rows do not share.
            before = {}
        if kept:
            rows, names, basis = [*kept, *rows], list(dict.fromkeys([*names, *self._names])), before | basis
        if self._current_stamp() not in (self._stamp, None):
            self._set_aside("was changed by another program during the sweep")
        elif not self._is_copied and _loses(self._earlier, rows, derived):
            self._set_aside("held results of other weights, data, settings or columns")
        if not before:
            self._earlier = []
        self.journal.set_basis(basis)
        write_table(self._path, rows, names)
        self._stamp = self._current_stamp()

    def _set_aside(self, reason: str) -> None:
        path = self._path
        copies = (path.with_stem(f"{path.stem}.earlier-{number}") for number in itertools.count(1))
        copy = next(copy for copy in copies if not os.path.lexists(copy))
        if path.exists():
            path.rename(copy)
            warnings.warn(f"{path} {reason}. That table is now {copy.name}, beside it.", stacklevel=2)
        self._is_copied = True

    def close(self) -> None:
        self._lock.release()


def _earlier_table(path: Path) -> tuple[list[str], list[Any]]:
    if not path.exists() or not path.stat().st_size:
        return [], []
    try:
        table = read_table(path)
        if "checkpoint" not in table:
            raise ValueError(f"{path} is not a table that evaluate wrote: it has no column 'checkpoint'")
    except ValueError as error:
        raise ValueError(f"{error}. It is left as it is; choose another output.") from error
    return list(table), records(table)


def _identity(row: Row) -> str:
    """The same for a path however it is spelled."""
    return os.path.abspath(str(row["checkpoint"]))


def _loses(earlier: Sequence[Row], rows: Sequence[Row], derived: Collection[str]) -> bool:
    """Whether an earlier result, or a cell that the user added, is not among the rows."""
    now: dict[str, list[Row]] = {}
    for row in rows:
        now.setdefault(_identity(row), []).append(row)

    def is_within(old: Row, new: Row) -> bool:
        return all(is_kept(old[name], new.get(name)) for name in old if name not in (*LABEL_COLUMNS, *derived))

    return not all(any(is_within(old, new) for new in now.get(_identity(old), [{}])) for old in earlier)


def is_kept(old: Any, new: Any) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_SAME_RESULT)
    return old in (None, "", new)
