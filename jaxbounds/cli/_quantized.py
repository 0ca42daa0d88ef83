"""Weights of one byte, with their scales beside them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbounds.cli._axes import NoFigureError, Source


def companions(name: str, names: Sequence[str]) -> list[str]:
    """The arrays beside a quantized one that say how to read it, under the names that quantizing libraries use."""
    module, _, leaf = name.rpartition("/")
    pattern = rf"({re.escape(leaf)}_(scale|zero)\w*|scale_weight|scales|qzeros|SCB)"
    return [
        other
        for other in names
        if other.rpartition("/")[0] == module and re.fullmatch(pattern, other.rpartition("/")[2])
    ]


def is_quantized(leaf: Any) -> bool:
    return leaf.dtype.itemsize == 1 or not jnp.issubdtype(leaf.dtype, jnp.inexact)


def dequantized(leaf: np.ndarray, beside: Mapping[str, np.ndarray], source: Source) -> np.ndarray:
    """A weight of one byte times its scale: one number, or one for each row, column or block."""
    (name, scale), *others = beside.items()
    fault = NoFigureError(f"it is quantized in a way that is not read, with {', '.join(beside)}; convert it to floats")
    if (
        others
        or leaf.dtype.itemsize > 1
        or leaf.dtype == np.uint8
        or not re.search(r"_scale(_inv)?$|scale_weight$", name)
    ):
        raise fault
    if scale.size == 1:
        scale = scale.reshape([1] * leaf.ndim)
    elif scale.ndim == 1 and (source.is_pytorch or leaf.shape.count(len(scale)) == 1) and len(scale) in leaf.shape:
        axis = 0 if source.is_pytorch and len(leaf) == len(scale) else leaf.shape.index(len(scale))
        scale = scale.reshape([-1 if place == axis else 1 for place in range(leaf.ndim)])
    if scale.ndim != leaf.ndim:
        raise fault
    settings = source.config.get("quantization_config")
    stated = isinstance(settings, dict) and settings.get("weight_block_size")
    blocks = [1] * (leaf.ndim - 2) + stated if stated and scale.size > 1 else np.floor_divide(leaf.shape, scale.shape)
    if any(not block or math.ceil(n / block) != k for n, block, k in zip(leaf.shape, blocks, scale.shape, strict=True)):
        raise fault
    places = (
        np.arange(size if count > 1 else 1) // block
        for size, block, count in zip(leaf.shape, blocks, scale.shape, strict=True)
    )
    return leaf.astype(np.float32) * scale.astype(np.float32)[np.ix_(*places)]
