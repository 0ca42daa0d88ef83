"""From what `columns=` holds to the columns of a table."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxbounds import curvature
from jaxbounds._base import Bound
from jaxbounds.margins import logits_shape
from jaxbounds.network import Net, is_connected
from jaxbounds.sweeps._catalogue import BUILTIN, MEASURED, OF_DISTANCES
from jaxbounds.sweeps._column import Column, require_new
from jaxbounds.tables import FIXED_COLUMNS


def choose_columns(nets: Collection[Net], requested: Any) -> tuple[Column, ...]:
    """From None (all that apply), a name, a function, a mapping from names to functions, or a list of these.

    With no nets yet, it only checks them. If one net needs measured gains, all get them, so that they compare.
    """
    if requested is None:
        requested = ["measures", *["rates", "bounds"] * any(map(is_connected, nets)), "layers"]
    items = [requested] if isinstance(requested, str | Mapping) or callable(requested) else requested
    chosen: dict[str, Column] = {}
    for column in (column for item in items for column in _columns_of(nets, item)):
        require_new(column.name, FIXED_COLUMNS)
        if chosen.setdefault(column.name, column).function is not column.function:
            require_new(column.name, chosen)
    return tuple(chosen.values())


def _columns_of(nets: Collection[Net], item: Any) -> list[Column]:
    if isinstance(item, Mapping):
        named = {str(name): _columns_of(nets, f)[0].function if isinstance(f, str) else f for name, f in item.items()}
        return [_of_function(name, function) for name, function in named.items()]
    if callable(item):
        if own := [name for name in curvature.__all__ if getattr(curvature, name) is item]:
            return _columns_of(nets, f"curvature.{own[0]}")
        return [column for column in BUILTIN.values() if column.function is item] or [_of_function(None, item)]
    if item in ("measures", "rates", "bounds", "curvature", "layers"):
        nets = list(filter(is_connected, nets))
        # A language model's mean margin is negative on nearly every sequence, which leaves no distance to compare.
        of_sequences = any(len(logits_shape(net)) > 1 for net in nets)
        unwanted = MEASURED if all(net._graph.has_gains for net in nets) else OF_DISTANCES if of_sequences else ()
        wanted = (column for name, column in BUILTIN.items() if name.startswith(item) and name not in unwanted)
        return [dataclasses.replace(column, optional=True) for column in wanted]
    if item in BUILTIN:
        return [BUILTIN[item]]
    close = [name for name in BUILTIN if name.endswith(f".{item}")] or difflib.get_close_matches(str(item), BUILTIN)
    raise ValueError(
        f"there is no column {item!r}; {'did you mean' if close else 'choose from'} {', '.join(close or BUILTIN)}"
    )


def _of_function(name: str | None, function: Callable[..., Any]) -> Column:
    """A user's function, or one of ours under another name or with options."""
    if name in BUILTIN and BUILTIN[name].function is function:
        return BUILTIN[name]
    column = Column("", function)
    kind = "rates" if column.sample_argument else "measures"
    if hasattr(function, "accepts_weights") and inspect.signature(function).return_annotation is Bound:
        kind = "bounds"
    name = name or f"{kind}.{getattr(column.without_options, '__name__', 'function')}"
    may_be_empty = any(own.may_be_empty and own.function is column.without_options for own in BUILTIN.values())
    return Column(name, function, may_be_empty=may_be_empty)
