"""The column of each checkpoint's disagreement with its twins: those of other runs with the same settings."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbounds.margins import differing_shares, predictions, unmasked
from jaxbounds.network import Leaves, Net
from jaxbounds.sweeps._sources import Entry, Reader

DISAGREEMENT = "measures.disagreement"


@np.errstate(invalid="ignore")
def disagreements(
    net: Net, reader: Reader, entries: Mapping[int, Entry], x: Any, settings: Mapping[str, Any], batch_size: int | None
) -> dict[int, float]:
    """By entry. From each other run it takes the checkpoint of the same step, or else that run's last."""
    groups: dict[str, dict[str, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, entry in entries.items():
        groups[repr(sorted(settings.get(entry.run, {}).items()))][entry.run].append(index)
    found, counted = {}, unmasked(net, x)
    for runs in (runs for runs in groups.values() if len(runs) > 1):
        classes = {i: _classes(net, reader, entries[i], x, batch_size) for own in runs.values() for i in own}
        for index, ours in classes.items():
            others = (
                _twin(entries, own, entries[index].step) for run, own in runs.items() if run != entries[index].run
            )
            twins = [theirs for other in others if (theirs := classes[other]) is not None]
            shares = [np.nanmean(differing_shares(ours, theirs, counted)) for theirs in twins if ours is not None]
            found[index] = float(np.mean(shares)) if shares else math.nan
    return found


def _twin(entries: Mapping[int, Entry], own: Sequence[int], step: int | None) -> int:
    return max(own, key=lambda i: (entries[i].step == step, entries[i].step is None, entries[i].step or 0))


def _classes(net: Net, reader: Reader, entry: Entry, x: Any, batch_size: int | None) -> np.ndarray | None:
    loaded = reader.load(entry)
    if loaded.failure:
        return None
    leaves: Any = tuple(loaded.arrays[: len(net._graph.arguments)])
    classes, status = predictions(net, Leaves(leaves), x, batch_size=batch_size)
    return None if status else np.asarray(classes)
