"""Finding a model's leaves among all that a checkpoint holds."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxbounds._base import differences, listed
from jaxbounds.checkpoints._keys import Key, below, by_key, joined, split_name
from jaxbounds.checkpoints._state import WRAPPER, may_be_copy, may_be_weight, without_training_state


def locate(
    leaves: Mapping[str, Any], required: Mapping[str, tuple[int, ...]], optional: Collection[str] = ()
) -> dict[str, Any]:
    """The leaves named in `required`, and those in `optional` that exist, under the model's own names.

    Raises:
      ValueError: The leaves are another model's, or hold this one twice with nothing to choose by.
    """
    names = [*required, *optional]
    if set(required) <= set(leaves) <= set(names):
        found = {name: name for name in leaves}
    else:
        found = _search(leaves, required, names)
    ours = _unreplicated({name: leaves[theirs] for name, theirs in found.items()}, required)
    for name, shape in required.items():
        if np.shape(ours[name]) != tuple(shape):
            raise ValueError(
                f"the checkpoint does not match the model: '{found[name]}' has shape "
                f"{np.shape(ours[name])}, where the model has {tuple(shape)}"
            )
    return dict(ours)


def _unreplicated(leaves: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
    """One copy of the leaves, if each that is in `shapes` has the same further axis in front, as after `pmap`."""
    held = [(np.shape(leaves[name]), tuple(shape)) for name, shape in shapes.items()]
    axes = {ours[:1] for ours, _ in held}
    if len(axes) != 1 or axes & {(), (0,)} or any(ours[1:] != shape for ours, shape in held):
        return leaves
    (axis,) = axes
    for name in shapes:
        copies = np.asarray(leaves[name])
        if any(copy.tobytes() != copies[0].tobytes() for copy in copies[1:]):
            raise ValueError(
                f"the checkpoint does not match the model: each leaf has a further leading axis of {axis[0]}, as "
                f"jax.pmap or a stack of models leaves it, and the copies of '{name}' differ. Load it without `like`, "
                "and take one with jax.tree.map(lambda leaf: leaf[0], tree), or average the batch statistics"
            )
    return {name: leaf[0, ...] if np.shape(leaf)[:1] == axis else leaf for name, leaf in leaves.items()}


def _search(leaves: Mapping[str, Any], required: Collection[str], names: Collection[str]) -> dict[str, str]:
    """For each of the model's names, what the checkpoint calls it."""
    held, wanted = by_key(leaves), by_key(names)
    # Linen's `params` level may be absent or renamed, so the search is for what lies below it.
    below_params = {key[1:]: name for key, name in wanted.items() if len(key) > 1 and key[0] == "params"}
    core = below_params or wanted
    root = _root(held, core)
    parent = root[:-1]
    beside = [parent, *sorted({key[: len(root)] for key in held if key[: len(parent)] == parent} - {root})]
    beside = [place for place in beside if not may_be_copy(place)]

    found = {name: held[root + key] for key, name in core.items() if root + key in held}
    # Batch statistics lie beside the parameters, or one level down in a sibling.
    for key, name in wanted.items():
        is_parameter = bool(below_params) and key[:1] == ("params",)
        if name not in found and not is_parameter and (below_params or root[-1:] == ("params",)):
            places = [
                place for place in beside if place + key in held and (place == parent or "params" not in place[-1])
            ]
            if len(places) == 1 or parent in places:
                found[name] = held[places[0] + key]

    missing = [name for name in required if name not in found]
    arrays = {key: leaves[name] for key, name in held.items()}
    extra = [held[key] for key in _unclaimed(arrays, root, core, set(map(split_name, found.values())))]
    if missing or extra:
        raise ValueError(f"the checkpoint does not match the model: {differences(missing, extra)}")
    return found


def _root(held: Collection[Key], core: Collection[Key]) -> Key:
    """The level of the checkpoint below which most of the model's keys lie."""
    hits = collections.Counter(key[:cut] for key in held for cut in range(len(key) + 1) if key[cut:] in core)
    # Copies of a model have its structure, so only their names can choose among them.
    originals = {prefix: count for prefix, count in hits.items() if not may_be_copy(prefix)}
    if hits and not originals:
        raise ValueError(
            f"the model's leaves are only under {listed([joined(prefix) for prefix in hits])}, which is optimiser "
            "state or an average. To use that, name it as the subtree"
        )
    # What is called `params` is the model, and what lies beside it is a snapshot.
    levels = {prefix[: prefix.index("params")] for prefix in originals if "params" in prefix}
    originals = {
        prefix: count
        for prefix, count in originals.items()
        if not any(_is_beside_params(prefix, level) for level in levels)
    }
    best = [prefix for prefix, count in originals.items() if count == max(originals.values())]
    if len(best) > 1:
        raise ValueError(
            f"the checkpoint is ambiguous: the model fits under each of {listed([joined(p) for p in best])}. "
            "Name one as the subtree"
        )
    return best[0] if best else ()


def _is_beside_params(prefix: Key, level: Key) -> bool:
    return len(prefix) > len(level) and prefix[: len(level)] == level and prefix[len(level)] != "params"


def _unclaimed(held: Mapping[Key, Any], root: Key, core: Collection[Key], claimed: Collection[Key]) -> list[Key]:
    """The checkpoint's model leaves that ours lacks. A part of a larger model must not pass for the whole."""
    if "params" in root:
        level = root[: root.index("params")]
        scopes = [(*level, "params"), (*level, "batch_stats")]
    else:
        scopes = [root[: next((i for i, part in enumerate(root) if not WRAPPER.fullmatch(part)), len(root))]]
    extra, model = [], {key: held.get(root + key) for key in core}
    for scope in scopes:
        inside = below({key: leaf for key, leaf in held.items() if key not in claimed}, scope)
        kept = without_training_state(inside, model, may_be_copy)
        extra += [scope + key for key, leaf in kept.items() if may_be_weight(key, leaf)]
    return extra
