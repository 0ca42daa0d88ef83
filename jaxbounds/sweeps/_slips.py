"""The columns that a slip would make false. They are left out of the table, with the reason."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence

from jaxbounds._base import Status, describe, listed
from jaxbounds.margins import marks_of, shared_examples, warn_of_copies
from jaxbounds.network import Examples
from jaxbounds.sweeps._data import Data
from jaxbounds.tables import Row

REFERENCE_CELL = "_reference"
"""A row's reference as a number from 1, which is negative if the row shows that it has seen the data."""


def overlap(train: Data, x: Examples, name: str) -> str:
    """Why these inputs do not count as new, or "" if they do. One set may be a copy in half precision."""
    shared = shared_examples(marks_of(train.x, like=x), marks_of(x, like=train.x))
    if not shared:
        return ""
    return (
        f"{shared:,} of the {len(x):,} {name} inputs are training inputs too, far more than chance explains; "
        "pass inputs that training never saw"
    )


def left_out(reasons: dict[str, str]) -> dict[str, str]:
    """Warns of each column, and returns the reasons."""
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        warnings.warn(f"{listed(names)} left out: {reason}", stacklevel=4)
    return reasons


class Withheld:
    """Empties the bounds that rest on a reference which has seen the data, in every row that has this reference.

    Attributes:
      reasons: For each such column, as of the latest call.
    """

    def __init__(self, columns: Collection[str]) -> None:
        self._columns, self.reasons = columns, dict[str, str]()

    def __call__(self, rows: Sequence[Row], names: Sequence[str]) -> tuple[list[Row], list[str]]:
        references = [row.get(REFERENCE_CELL, math.nan) for row in rows]
        seen = {-reference for reference in references if reference < 0}
        false = [abs(reference) in seen for reference in references]
        every = sum(false) == sum(reference == reference for reference in references)
        some = "" if every else f"for {sum(false)} of the {len(rows)} checkpoints, "
        reason = f"{some}one checkpoint shows that {describe(Status.SEEN_REFERENCE)}"
        self.reasons = dict.fromkeys(self._columns if seen else (), reason)
        empty = dict.fromkeys(self.reasons, math.nan)
        rows = [{**row, **empty} if is_false else row for row, is_false in zip(rows, false, strict=True)]
        return rows, [name for name in names if not (every and name in empty)]


def warn_of_copied_rows(samples: Mapping[str, Data], rows: Sequence[Row], roles: Mapping[str, str]) -> None:
    """`roles` names the data behind each column of bounds."""
    for role in {role for name, role in roles.items() if role in samples and any(r.get(name, 1) < 1 for r in rows)}:
        warn_of_copies(marks_of(samples[role].x))
