"""The data, the loss and the part of a checkpoint that a command line names."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jaxbounds import datasets
from jaxbounds.cli._code import load_function
from jaxbounds.margins import Loss

Subtree = Annotated[str | None, typer.Option(help="Look only below this path of a checkpoint, such as ema_params.")]

_SCALED_BYTES = 2**22
_SHAPE = re.compile(r"(\d+(?:x\d+)*)(?::(float32|int32|uint8|bool))?")


def _differences(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    if outputs.size != targets.size:
        raise ValueError("there must be one target for each output")
    return (outputs - targets.reshape(outputs.shape)).reshape(len(outputs), -1)


_LOSSES: dict[str, Loss] = {
    "mse": lambda outputs, targets: jnp.square(_differences(outputs, targets)).mean(1),
    "mae": lambda outputs, targets: jnp.abs(_differences(outputs, targets)).mean(1),
}


def json_object(text: str, option: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(f"""{option} must be a JSON object, such as '{{"width": 64}}', not {text}""")
    return parsed


def load_loss(name: str | None) -> Loss | None:
    if name is not None and name not in _LOSSES and ":" not in name:
        raise ValueError(f"--loss must be {', '.join(_LOSSES)} or file.py:function, not {name}")
    return None if name is None else _LOSSES.get(name) or load_function(name)


@dataclasses.dataclass(frozen=True)
class _Divided:
    """Batches of divided inputs, so that data on disk are never in memory at once."""

    split: datasets.Split
    divisor: float

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        x, y = self.split
        size = max(1, _SCALED_BYTES // x[:1].nbytes)
        for start in range(0, len(x), size):
            yield x[start : start + size].astype(np.float32) / np.float32(self.divisor), y[start : start + size]


class Samples(NamedTuple):
    """`train` and `test` as `evaluate` takes them, and a batch of one `example` to trace with."""

    example: Any
    train: Any = None
    test: Any = None

    def by_position(self) -> "Samples":
        """With the members of a dict of inputs as a tuple."""
        splits = (split and (tuple(split.x.values()), split.y) for split in (self.train, self.test))
        return Samples(tuple(self.example.values()), *splits)


def read_samples(
    data: Path, test_file: Path | None, inputs: Sequence[str] | None, divisor: float | None, max_bytes: int
) -> Samples:
    """From npz files or, with no data, from the shape of one input."""
    if divisor is not None and not 0 < divisor < np.inf:
        raise ValueError(f"--divide-by must be a positive number, not {divisor}")
    if (shape := _SHAPE.fullmatch(str(data))) and not data.exists():
        return Samples(np.zeros((1, *map(int, shape[1].split("x"))), shape[2] or np.float32))
    train, test = datasets.load_npz(data, max_bytes=max_bytes, inputs=inputs)
    if test_file is not None:
        only, held_out = datasets.load_npz(test_file, max_bytes=max_bytes, inputs=inputs)
        test = held_out or only
    train, test = (split and _unwrapped(split) for split in (train, test))  # type: ignore[assignment]
    if divisor is None:
        x: Any = train.x
        example = {key: np.asarray(a[:1]) for key, a in x.items()} if isinstance(x, dict) else np.asarray(x[:1])
        return Samples(example, train, test)
    if isinstance(train.x, dict):
        raise ValueError(
            f"--divide-by cannot tell which of the inputs {', '.join(train.x)} to divide; save them divided"
        )
    return Samples(
        next(iter(_Divided(train, divisor)))[0][:1], _Divided(train, divisor), test and _Divided(test, divisor)
    )


def _unwrapped(split: datasets.Split) -> datasets.Split:
    """A file's one input is an array, whatever it is called."""
    x: Any = split.x
    return split._replace(x=next(iter(x.values()))) if isinstance(x, dict) and len(x) == 1 else split
