"""One description of an object, rendered for a terminal or a notebook."""

import dataclasses
import html
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbounds._base._status import describe

Table = Sequence[Sequence[str]]
_MOST_ROWS = 60


@dataclasses.dataclass(frozen=True)
class Report:
    """A title, tables whose first row is the header, and closing notes."""

    title: str
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        lines = [self.title]
        for table in self.tables:
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table] + [""]
        return "\n".join(lines + [f"  {note}" for note in self.notes]).rstrip()

    def html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>'

        parts = [element("b", self.title)]
        for table in self.tables:
            rows = ("".join(element("td" if i else "th", cell) for cell in row) for i, row in enumerate(table))
            parts.append("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>")
        return "<div>" + "".join(parts + [element("div", note) for note in self.notes]) + "</div>"


class Printable:
    """Gives `repr` and notebook display to a class that defines `_report`."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()


def is_concrete(tree: Any) -> bool:
    """Whether every leaf is an array whose values can be read now."""
    return all(
        isinstance(leaf, jax.Array | np.ndarray | np.generic) and not isinstance(leaf, jax.core.Tracer)
        for leaf in jax.tree.leaves(tree)
    )


def number(value: Any) -> str:
    value = np.asarray(value)
    if value.dtype == bool:
        return "yes" if value else "no"
    return f"{int(value):,}" if np.issubdtype(value.dtype, np.integer) else f"{float(value):.5g}"


def from_log(log_value: Any) -> str:
    """exp(log_value) as text, also past the float range."""
    log_value = float(log_value)
    if not math.isfinite(log_value) or abs(log_value) < 700:
        return number(math.exp(log_value))
    exponent, fraction = divmod(log_value / math.log(10), 1)
    return f"{10**fraction:.3f}e{int(exponent):+d}"


def _label(name: str) -> str:
    return name.removeprefix("log_").replace("_", " ")


def _cell(name: str, value: Any) -> str:
    return from_log(value) if name.startswith("log_") else number(value)


def columns_table(heading: str, labels: Sequence[str], columns: Mapping[str, Any]) -> Table:
    """A row for each label; columns named `log_…` are shown exponentiated."""
    columns = {name: np.asarray(column).reshape(-1) for name, column in columns.items()}
    rows = [[label] + [_cell(name, column[i]) for name, column in columns.items()] for i, label in enumerate(labels)]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["…"] * len(rows[0])]
    return [[heading, *map(_label, columns)], *rows]


def result_report(
    result: Any, parts: Mapping[str, Any], *, sign: str = "=", remark: str = "", item: str = "checkpoint"
) -> Report:
    """The report of a result, single or batched; `parts` are its headline numbers."""
    claim, layer_names = result.claim, getattr(result, "layer_names", None)
    if not is_concrete(result):
        return Report(f"{claim.name} {sign} {result.value}")
    notes = [f"Source: {claim.source} ({claim.mark})."] if claim.source else []
    notes += [f"Assumes: {text}." for text in claim.assumptions]
    notes += [f"Left out of the layers: {listed(claim.left_out, 20)}."] if claim.left_out else []
    status = np.asarray(result.status)
    # The logarithm reaches past the float range, but says nothing of a negative value.
    shown = "log_value" if hasattr(result, "log_value") and not np.any(np.asarray(result.value) < 0) else "value"
    if status.ndim:
        labels = [", ".join(map(str, index)) for index in np.ndindex(status.shape)]
        codes = zip(labels, status.flat, strict=True)
        flagged = [f"{item.capitalize()} {label}: {describe(code)}." for label, code in codes if code]
        if layer_names is None:
            parts = {name: term for name, term in result.terms.items() if np.shape(term) == status.shape}
        table = columns_table(item, labels, {shown: getattr(result, shown), **parts})
        return Report(f"{claim.name} of {status.size} {item}s{remark}", [table], flagged[:_MOST_ROWS] + notes)
    if status:
        return Report(f"{claim.name} {sign} nan: {describe(status)}", notes=notes)
    terms = {**parts, **result.terms}
    scalars = [[_label(name), _cell(name, term)] for name, term in terms.items() if np.ndim(term) == 0]
    tables: list[Table] = [[["term", "value"], *scalars]] if scalars else []
    if layer_names and (by_layer := {k: term for k, term in terms.items() if np.shape(term) == (len(layer_names),)}):
        tables.append(columns_table("layer", layer_names, by_layer))
    return Report(f"{claim.name} {sign} {_cell(shown, getattr(result, shown))}{remark}", tables, notes)


def listed(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(name or "(the root)" for name in list(names)[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def differences(missing: Collection[str], extra: Collection[str]) -> str:
    """How one set of names differs from the expected one, in words."""
    faults = {"it lacks {}": missing, "it has {} besides": extra}
    return ", and ".join(words.format(listed(names)) for words, names in faults.items() if names)


def cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.4g}"
    # A file's name could hold a terminal's control codes.
    return "" if cell is None else "".join(character if character.isprintable() else "?" for character in str(cell))
