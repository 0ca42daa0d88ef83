"""Which checkpoints a table has, and reading each one with its reference."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbounds._base import is_sharded, named_leaves, on_auto_axes
from jaxbounds.checkpoints import find, is_random_key, locate, read_leaves, run_and_step, subtree_leaves, typed
from jaxbounds.network import IDENTITY, Net, check_net, is_connected
from jaxbounds.sweeps._other_sizes import resized
from jaxbounds.tracing import traced_dtype

INITIAL = "initial"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A row to be filled. `source` is a path, or the leaves of a tree by name."""

    name: str
    run: str
    step: int | None
    source: Any


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A checkpoint's leaves and its reference's, or why they could not be read. `key` hashes them."""

    arrays: Sequence[np.ndarray] = ()
    reference: Sequence[np.ndarray] = ()
    key: str = ""
    failure: str = ""


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_same(first: Any, second: Any) -> bool:
    return first == second if _is_path(first) and _is_path(second) else first is second


def _is_array(leaf: Any) -> bool:
    """Of numbers, which NNX's random keys are not."""
    return hasattr(leaf, "dtype") and not is_random_key(leaf)


def _extra_axes(net: Net, tree: Any) -> int | None:
    """0 if this is one parameter tree of the net, 1 if it is a stack of them, and otherwise None."""
    layout = net._graph.layout
    leaves = named_leaves(tree)
    paths = layout.paths_in(leaves)
    if not all(name in paths for name in layout.used):
        return None
    extra = {np.ndim(leaves[paths[name]]) - len(kind.shape) for name, kind in layout.used.items()}
    return extra.pop() if extra in ({0}, {1}) else None


def _file_entries(item: Any) -> list[Entry]:
    return [Entry(str(path), *run_and_step(path), path) for path in find(item)]


def list_entries(net: Net | None, checkpoints: Any) -> list[Entry]:
    if _is_path(checkpoints):
        return _file_entries(checkpoints)
    extra_axes = None if net is None else _extra_axes(net, checkpoints)
    if extra_axes == 1:
        stacks = {name: leaf for name, leaf in named_leaves(checkpoints).items() if _is_array(leaf) and np.ndim(leaf)}
        leaves = {
            name: on_auto_axes(leaf) if is_sharded(leaf, 1) else np.asarray(leaf) for name, leaf in stacks.items()
        }
        count = min(map(len, leaves.values()))
        checkpoints = [{name: leaf[index] for name, leaf in leaves.items()} for index in range(count)]
    elif extra_axes == 0 or not hasattr(checkpoints, "__iter__"):
        checkpoints = [checkpoints]
    entries = []
    named = isinstance(checkpoints, Mapping)
    for name, item in checkpoints.items() if named else enumerate(checkpoints):
        if not _is_path(item):
            entries.append(Entry(str(name), str(name), None, item))
        elif named:
            entries.append(Entry(str(name), *run_and_step(item), item))
        else:
            try:
                found = _file_entries(item)
                # Each shard of a checkpoint leads to the whole of it.
                is_shard = len(found) == 1 and Path(found[0].name) != Path(item) and Path(item).is_file()
                entries += [] if is_shard and any(entry.name == found[0].name for entry in entries) else found
            except (OSError, ValueError):
                entries.append(Entry(str(item), *run_and_step(item), item))
    if not entries:
        raise ValueError("there are no checkpoints to evaluate")
    return entries


class Reader:
    """Reads entries as arrays of fixed types, in the order of `kinds`: the net's leaves, then any spare ones."""

    def __init__(
        self,
        net: Net,
        entries: Sequence[Entry],
        first: Entry,
        reference: Any,
        *,
        subtree: str | None,
        spare: bool,
        hashed: bool,
    ) -> None:
        """`entries` are all those of the table, and `first` is the first of this net."""
        layout = self._layout = net._graph.layout
        self._subtree = subtree
        template = named_leaves(layout.template)
        self._saved_types = {name: getattr(leaf, "dtype", None) for name, leaf in template.items()}
        spares = {name: template[name] for name in layout.unused if spare and _is_array(template.get(name))}
        self.kinds = {
            name: jax.ShapeDtypeStruct(kind.shape, traced_dtype(kind, widen=True))
            for name, kind in {**layout.used, **spares}.items()
        }
        self.identity = isinstance(reference, str) and reference == IDENTITY
        self.is_initial = isinstance(reference, str) and reference == INITIAL
        self._hashed = hashed
        # Checkpoints that are spread over devices stay there, and go through one at a time.
        self.keeps_sharding = any(is_sharded(leaf) for entry in entries for leaf in jax.tree.leaves(entry.source))
        self._last_reference: tuple[Any, list[np.ndarray]] | None = None
        self._reference_of = None
        if reference is not None and not self.identity:
            chooser = _chooser(net, entries, reference)
            self._reference_of = chooser or (lambda _: reference)
            if chooser is None:
                # One reference for all: a fault in it is no single checkpoint's, so it stops the sweep.
                self._reference(first)

    @property
    def has_reference(self) -> bool:
        return self._reference_of is not None

    def _arrays(self, source: Any, *, is_reference: bool = False) -> list[np.ndarray]:
        leaves = read_leaves(source) if _is_path(source) else named_leaves(source)
        leaves = subtree_leaves(leaves, self._subtree, optional=is_reference, wanted=self.kinds)
        found = locate(leaves, {name: kind.shape for name, kind in self._layout.used.items()}, self._layout.unused)
        arrays = []
        for name, kind in self.kinds.items():
            if name not in found or np.shape(found[name]) != kind.shape or np.iscomplexobj(found[name]):
                raise ValueError(f"leaf '{name}' is missing, or is not a real array of shape {kind.shape}")
            if self.keeps_sharding and is_sharded(found[name]):
                arrays.append(on_auto_axes(found[name]).astype(kind.dtype))
                continue
            with np.errstate(over="ignore"):
                arrays.append(np.asarray(typed(name, found[name], self._saved_types.get(name)), kind.dtype, order="C"))
        return arrays

    def _reference(self, entry: Entry) -> list[np.ndarray]:
        if self._reference_of is None:
            return []
        try:
            source = self._reference_of(entry)
            last = self._last_reference
            if last is None or not _is_same(last[0], source):
                last = self._last_reference = source, self._arrays(source, is_reference=True)
        except (OSError, ValueError) as error:
            raise ValueError(f"reference: {error}") from error
        return last[1]

    def load(self, entry: Entry) -> Loaded:
        try:
            arrays, reference = self._arrays(entry.source), self._reference(entry)
        except (OSError, ValueError) as error:
            return Loaded(failure=str(error))
        hasher = hashlib.sha256()
        for array in [*arrays, *reference] if self._hashed else ():
            hasher.update(np.ascontiguousarray(array).data)
        return Loaded(arrays, reference, hasher.hexdigest())


def _chooser(net: Net, entries: Sequence[Entry], reference: Any) -> Callable[[Entry], Any] | None:
    """From an entry to the source of its reference. None if `reference` is itself the source for all."""
    if isinstance(reference, str) and reference == INITIAL:
        initial = {entry.run: entry.source for entry in entries if entry.step == 0}
        if not initial:
            raise ValueError(
                "reference='initial' needs a checkpoint of step 0 in each run, and none has one. Steps are read from "
                "the names of files; for trees in memory, pass the initial tree itself as reference."
            )
        return lambda entry: looked_up(initial, entry, "has no checkpoint of step 0")
    if _is_path(reference) or _extra_axes(net, reference) == 0:
        return None
    if callable(reference):
        return lambda entry: reference(entry.name)
    if isinstance(reference, Mapping) and set(map(str, reference)) & {key for e in entries for key in _keys(e)}:
        by_name = {str(name): source for name, source in reference.items()}
        return lambda entry: looked_up(by_name, entry, "is not among the keys of reference")
    if isinstance(reference, list | tuple) or _extra_axes(net, reference) == 1:
        sources = [entry.source for entry in list_entries(net, reference)]
        if len(sources) != len(entries):
            raise ValueError(f"reference is no tree of this net, nor one for each of the {len(entries)} checkpoints")
        return dict(zip(entries, sources, strict=True)).__getitem__
    return None


def by_net(nets: Any, entries: Sequence[Entry], subtree: str | None) -> dict[Net, list[int]]:
    """Each net's entries. `nets` is one net, a mapping by run, or a function of the checkpoint's name."""
    groups: dict[Net, list[int]] = {}
    by_name = {str(name): net for name, net in nets.items()} if isinstance(nets, Mapping) else None
    by_run: dict[tuple[Net, str], Net] = {}
    for index, entry in enumerate(entries):
        net = nets(entry.name) if callable(nets) else nets
        net = net if by_name is None else looked_up(by_name, entry, "is not among the keys of net")
        check_net(net)
        if not is_connected(net) and (net, entry.run) not in by_run:
            # A checkpoint that cannot be read gets a row that says why.
            with contextlib.suppress(OSError, ValueError):
                leaves = read_leaves(entry.source, lazy=True) if _is_path(entry.source) else named_leaves(entry.source)
                by_run[net, entry.run] = resized(net, subtree_leaves(leaves, subtree))
        groups.setdefault(by_run.get((net, entry.run), net), []).append(index)
    return groups


def _keys(entry: Entry) -> tuple[str, ...]:
    return entry.name, entry.run, Path(entry.run).name


def looked_up(sources: Mapping[str, Any], entry: Entry, fault: str) -> Any:
    for key in _keys(entry):
        if key in sources:
            return sources[key]
    raise ValueError(f"run '{entry.run}' {fault}")
