"""A user's data set in an npz file."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import listed
from jaxbounds._io import (
    MAX_BYTES,
    array_names,
    array_shapes,
    by_meaning,
    file_format,
    local_path,
    read_npz,
    reading,
    split_and_rest,
)
from jaxbounds.datasets._dataset import Split

_ADVICE = "name them x and y, or x_train, y_train, x_test and y_test"


def load_npz(
    path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES, inputs: Sequence[str] | None = None
) -> tuple[Split, Split | None]:
    """Reads examples and labels from an npz file, exactly as they were saved: nothing is scaled or converted.

    The names may be x/y, images/labels, inputs/targets or features/labels, in any case, alone or with `train` and
    `test` on either side. Validation data serve as the test set if there is no other. Arrays saved by `numpy.savez`
    are memory-mapped, so they need not fit in memory, and their checksums are not read.

    If no array has a name for inputs, all arrays beside the labels are the inputs, and `x` is a dict of them: a file
    of `input_ids`, `attention_mask` and `labels` needs no renaming.

    Args:
      path: The file.
      max_bytes: Refuse arrays larger than this in all; 16 GiB by default.
      inputs: The arrays that make up `x`, as a dict in this order. Leave `train` and `test` out of their names.

    Returns:
      `(train, test)`, each `(x, y)`. `test` is None if the file has one set only, whatever that is called.

    Raises:
      ValueError: The file is damaged, too large or pickled, its names are unknown or ambiguous, or it has further
        arrays for each example and `inputs` is not given.

    Examples:
      >>> import tempfile, numpy as np
      >>> from jaxbounds import datasets
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     np.savez_compressed(f"{folder}/data.npz", images=np.ones((3, 8, 8)), labels=[0, 1, 1])
      ...     (x, y), test = datasets.load_npz(f"{folder}/data.npz")
      >>> x.shape, y, test
      ((3, 8, 8), array([0, 1, 1]), None)
    """
    path = local_path(path, "a data set is mapped into memory from a disk")
    with reading(path):
        if file_format(path) != "npz":
            raise ValueError("it is not an npz file; write one with numpy.savez(path, x=inputs, y=labels)")
        pairs = _pairs(array_names(path), [inputs] if isinstance(inputs, str) else inputs)
        arrays = read_npz(path, max_bytes, names=jax.tree.leaves(pairs), mapped=True)
        train, *others = (_split(arrays, *pair) for pair in pairs)
        if inputs is None:
            _require_none_dropped(array_shapes(path), pairs)
    return train, others[0] if others else None


def _pairs(names: Collection[str], inputs: Sequence[str] | None) -> list[tuple[Any, str]]:
    """The names of the inputs and labels: for training, then for testing if there are any."""
    found = by_meaning(names)
    splits = [split for split in ("train", "test", "validation") if (split, "x") in found or (split, "y") in found]
    if not splits or (len(splits) > 1 and "train" not in splits):
        raise ValueError(f"none of its arrays ({listed(names, 10)}) is named as training data; {_ADVICE}")

    def only(split: str, role: str, words: str) -> str:
        matches = found.get((split, role), [])
        if not matches:
            raise ValueError(f"it has no {split} {words} among {listed(names, 10)}; {_ADVICE}")
        if len(matches) > 1:
            raise ValueError(f"it is ambiguous: each of {listed(matches)} could be the {split} {words}; keep one")
        return matches[0]

    def inputs_of(split: str) -> Any:
        others = [
            name for name in names if split_and_rest(name)[0] == split and name not in found.get((split, "y"), ())
        ]
        if inputs is None and (not others or any(role == "x" for _, role in found)):
            return only(split, "x", "inputs")
        by_key = {split_and_rest(name)[1]: name for name in others}
        if len(by_key) < len(others):
            raise ValueError(f"it is ambiguous: two of {listed(others, 10)} could be the same {split} input; keep one")
        if absent := [key for key in inputs or () if key not in by_key]:
            raise ValueError(f"it has no {split} input {listed(absent)} among {listed(names, 10)}")
        return {key: by_key[key] for key in inputs or by_key}

    return [(inputs_of(split), only(split, "y", "labels")) for split in splits[:2]]


def _require_none_dropped(shapes: Mapping[str, tuple[int, ...]], pairs: Sequence[tuple[Any, str]]) -> None:
    """An array with a row for each example may be a mask, without which the model would compute something else."""
    known = {*jax.tree.leaves(pairs), *jax.tree.leaves(by_meaning(shapes))}
    sizes = {shapes[labels][:1] for _, labels in pairs}
    if dropped := [name for name, shape in shapes.items() if name not in known and shape[:1] in sizes]:
        raise ValueError(
            f"it also has {listed(dropped)}, with a row for each example. Name the arrays that the model reads, with "
            "inputs= or --inputs"
        )


def _split(arrays: Mapping[str, np.ndarray], x_names: Any, y_name: str) -> Split:
    for name in (y_name, *jax.tree.leaves(x_names)):
        array = arrays[name]
        if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            raise ValueError(f"'{name}' holds {array.dtype}, not numbers; labels must be class numbers from 0")
        if not array.ndim or not array.size:
            raise ValueError(f"'{name}' has shape {array.shape}, so it holds no examples")
        if len(array) != len(arrays[y_name]):
            raise ValueError(
                f"'{name}' has shape {array.shape} and '{y_name}' {arrays[y_name].shape}; the examples must come first"
            )
    x: Any = arrays[x_names] if isinstance(x_names, str) else {key: arrays[name] for key, name in x_names.items()}
    return Split(x, arrays[y_name])
