"""Data as people have it, turned into checked inputs and targets on the host."""

import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxbounds._base import as_array, chunks_of, even_size, listed
from jaxbounds.margins import Loss, Targets, checked_data, checked_examples
from jaxbounds.network import Examples, Net, entries_of

_HASHED_ENTRIES = 2**22
_INPUT_KEYS = ("x", "X", "image", "images", "input", "inputs")
_LABEL_KEYS = ("y", "Y", "label", "labels", "target", "targets")
_NO_DROP = (
    "None is dropped for you, since it might be a mask, a weight or the true labels. If the model reads it, trace the "
    "net with all its inputs; otherwise pass only (x, y)."
)


@dataclasses.dataclass(frozen=True)
class Data:
    """`labels` are as they were given, for a column of the user's."""

    x: Examples
    targets: Targets
    labels: np.ndarray

    @property
    def draws(self) -> int:
        return len(self.x) if self.targets.counted is None else int(self.targets.counted.sum())

    def digest(self) -> str:
        arrays, (targets, *_) = jax.tree.leaves(self.x), jax.tree.leaves(self.targets)
        hasher = hashlib.sha256(repr([array.shape for array in arrays]).encode() + targets.tobytes())
        if not np.array_equal(self.labels, targets):
            hasher.update(self.labels.tobytes())
        for array in arrays:
            for rows, counted in chunks_of(array, even_size(len(array), _HASHED_ENTRIES // entries_of(array))):
                hasher.update(np.ascontiguousarray(rows[counted], np.result_type(rows.dtype, np.float32)).data)
        return hasher.hexdigest()


def read_data(net: Net, given: Any, role: str, loss: Loss | None = None, classes: bool = False) -> Data:
    """From one batch, or an iterable of batches, which is read once."""
    try:
        x, y = _pair(net, given) if _is_one_batch(net, given) else _joined(net, given)
        targets = jax.device_get(checked_data(net, x, y, loss, classes=classes, norms=role == "train")[1])
        return Data(x, targets, np.asarray(as_array(y) if loss is None else targets.values))
    except ValueError as error:
        raise ValueError(f"{role}: {error}") from error


def read_samples(
    nets: Iterable[Net], given: Mapping[str, Any], loss: Loss | None, classes: bool
) -> dict[Net, dict[str, Data]]:
    """Each net's data by role. Batches are read once, and the other nets are checked against what was read."""
    first, *others = nets
    read = {role: read_data(first, data, role, loss, classes) for role, data in given.items() if data is not None}
    pairs = {role: (first._graph.inputs.tree(data.x), data.labels) for role, data in read.items()}
    return {first: read} | {
        net: {role: read_data(net, pairs[role], role, loss, classes) for role in read} for net in others
    }


def _is_one_batch(net: Net, given: Any) -> bool:
    """Tells (x, y) from a list of two batches: its first member is the net's input, or at least no batch."""
    if not isinstance(given, tuple | list) or not given:
        return isinstance(given, Mapping)
    for x, *_ in _readings(net, given):
        with contextlib.suppress(ValueError):
            checked_examples(net, x)
            return True
    first = given[0]
    if isinstance(first, Mapping):
        return not any(key in first for key in _LABEL_KEYS)
    is_batch = isinstance(first, tuple | list) and any(hasattr(part, "shape") for part in jax.tree.leaves(first))
    return not is_batch or (len(given) == 2 and hasattr(given[1], "shape"))


def _readings(net: Net, batch: Any) -> Iterator[tuple[Any, ...]]:
    """A tuple as (x, y, further members). The members of a tuple of inputs may stand in it one by one."""
    inputs = net._graph.inputs
    count = len(inputs.structure.children())
    if not inputs.is_array and len(batch) > count and not isinstance(batch[0], tuple | list | Mapping):
        yield tuple(batch[:count]), *batch[count:]
    elif len(batch) in (2, 3):
        yield tuple(batch)


def _pair(net: Net, batch: Any) -> tuple[Examples, Any]:
    if isinstance(batch, Mapping):
        x, y = _by_keys(net, batch)
    elif reading := next(_readings(net, batch), None) if isinstance(batch, tuple | list) else None:
        x, y, *others = reading
        if not all(map(_holds_text, others)):
            raise ValueError(f"a batch has {len(batch)} members, more than the net's inputs and the labels. {_NO_DROP}")
    else:
        raise ValueError(
            f"expected a pair (x, y), a dict with labels, or an iterable of those, not this {type(batch).__name__}"
        )
    return jax.tree.map(np.asarray, checked_examples(net, x)), y


def _by_keys(net: Net, batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The inputs are under one of the usual keys, or they are all the other numbers, as Hugging Face has them."""
    inputs = net._graph.inputs
    own = {path.partition("/")[0] for path in inputs.kinds}
    labels = [key for key in _LABEL_KEYS if key in batch and key not in own]
    rest = {k: v for k, v in batch.items() if k not in labels and not _holds_text(v)}
    found = [key for key in _INPUT_KEYS if key in rest and key not in own] or (list(rest) if inputs.is_array else [])
    if len(labels) != 1 or len(found) > 1 or not rest:
        raise ValueError(
            f"cannot tell inputs and labels among the keys {list(batch)}; pass a pair (x, y), or trace the net with "
            "a dict of all the inputs"
        )
    if dropped := [str(key) for key in rest if key not in (found or own)]:
        raise ValueError(f"a batch holds {listed(dropped)} besides the net's inputs and the labels. {_NO_DROP}")
    return rest[found[0]] if found else rest, batch[labels[0]]


def _holds_text(member: Any) -> bool:
    """Such as file names, which no model reads."""
    first = jax.tree.leaves(member)[:1]
    return all(isinstance(a, str | bytes) or (isinstance(a, np.ndarray) and a.dtype.kind in "OSU") for a in first)


def _joined(net: Net, batches: Any) -> tuple[Examples, np.ndarray]:
    """Batches may come only once, or shuffled anew each time, so they are written to temporary files."""
    if (
        not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__"))
        or isinstance(batches, str)
        or hasattr(batches, "dtype")
    ):
        raise ValueError(
            f"expected a pair (x, y) or an iterable of such batches, not a {type(batches).__name__}; "
            "datasets.load_npz reads a file"
        )
    inputs, labels, dtypes = net._graph.inputs, list[np.ndarray](), list[np.dtype[Any]]()
    with contextlib.ExitStack() as stack:
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in inputs.kinds]
        for number, batch in enumerate(batches):
            if all(np.shape(leaf)[:1] == (0,) for leaf in jax.tree.leaves(batch)):
                continue
            try:
                x, y = _pair(net, batch)
            except ValueError as error:
                raise ValueError(f"batch {number}: {error}") from error
            arrays, y = jax.tree.leaves(x), np.asarray(as_array(y))
            if y.shape[:1] != (len(x),) or (labels and y.shape[1:] != labels[0].shape[1:]):
                raise ValueError(f"batch {number} has inputs of shape {arrays[0].shape}, but labels of shape {y.shape}")
            dtypes = dtypes or [array.dtype for array in arrays]
            for array, dtype, spool in zip(arrays, dtypes, spools, strict=True):
                if array.dtype != dtype and not (array.dtype.kind == dtype.kind == "f" and dtype.itemsize >= 4):
                    raise ValueError(f"batch {number} has inputs of type {array.dtype}, but the first has {dtype}")
                spool.write(array.astype(dtype, copy=False).tobytes())
                spool.flush()
            labels.append(y)
        if not labels:
            raise ValueError("the sample is empty: there are no batches. A generator can be read only once.")
        y, kinds = np.concatenate(labels), zip(spools, dtypes, inputs.kinds.values(), strict=True)
        return inputs.bundle(
            [np.memmap(file, dtype, "r", shape=(len(y), *kind.shape)) for file, dtype, kind in kinds]
        ), y
