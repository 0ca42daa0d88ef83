"""JAX's loops, which run in Python when they start from NumPy's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxbounds._base import any_in_jax


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if any_in_jax([state]):
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def scan(step: Callable[[Any, Any], Any], state: Any, items: np.ndarray) -> Any:
    """The stacked results of `lax.scan`."""
    if any_in_jax([state]):
        return lax.scan(step, state, items)[1]
    results = []
    for item in items:
        state, result = step(state, item)
        results.append(result)
    return np.stack(results)
