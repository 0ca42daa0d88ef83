"""Arrays as users hand them over."""

from typing import Any

import jax
import numpy as np

from jaxbounds._base._host import as_numpy


def as_array(given: Any) -> Any:
    """JAX's and NumPy's arrays as they are, and all else as NumPy's. A PyTorch tensor in half precision is widened."""
    if isinstance(given, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return given
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() and given.element_size() < 4 else given
    return np.asarray(given)


def would_wrap(array: Any) -> bool:
    """Whether it holds whole numbers that JAX, which narrows them to 32 bits, would turn into others."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or not array.size:
        return False
    narrow = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return narrow.bits < 8 * array.itemsize and not narrow.min <= int(array.min()) <= int(array.max()) <= narrow.max


def as_targets(given: Any) -> Any:
    """The targets of a loss, as floats if they are too large for JAX's whole numbers."""
    array = as_array(given)
    return as_numpy(array).astype(np.float64) if would_wrap(array) else array
