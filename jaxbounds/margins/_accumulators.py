"""What a pass can gather for the formulas, besides each example's scores."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import any_in_jax, log_add, log_norm, log_sum, precise, stop_gradient, xp
from jaxbounds.margins._padding import without_padding
from jaxbounds.network import Examples, Graph, as_rows

POWERS = (2, 3, 4, 5, 6, 11, np.inf)
"""The q for which the inputs' ℓ_q norms are kept: the duals of p = 2, 3/2, 4/3, 5/4, 6/5, 11/10 and 1."""
_MOST_INPUTS_OF_A_GRAM_MATRIX = 2048


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """A figure of the whole sample.

    Attributes:
      power: The figure is a logarithm, of the ℓ_p norm of its chunks' figures for this p. For None it is their sum.
      of_inputs: Gives a chunk's figure from its inputs as rows, which are zero where they do not count, and from which
        count. It is the same for every checkpoint. The figures that depend on the weights come from the pass itself.
      applies: Whether any formula can read it for this graph.
    """

    name: str
    power: float | None
    of_inputs: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    applies: Callable[[Graph], bool] = lambda graph: True


def _by_power(rows: jax.Array, counted: jax.Array) -> jax.Array:
    """(Σ_x ‖x‖_q²)^{1/2} for each q of `POWERS`, and below it the same for the inputs (x, 1)."""
    logs = [log_norm(rows, 1, power=q) for q in POWERS]
    with_one = [xp.where(counted, log_add(log, 0.0, power=q), -np.inf) for log, q in zip(logs, POWERS, strict=True)]
    return log_sum(xp.asarray([logs, with_one]), 2, power=2)


def _gram(rows: jax.Array, counted: jax.Array) -> jax.Array:
    """Σ (x, 1)·(x, 1)ᵀ, from which the data matrix's spectral norm follows."""
    rows = precise(xp.concatenate([stop_gradient(rows), counted[:, None].astype(rows.dtype)], 1))
    return jnp.matmul(rows.T, rows, precision=jax.lax.Precision.HIGHEST) if any_in_jax([rows]) else rows.T @ rows


def _has_one_hidden_layer(graph: Graph) -> bool:
    return graph.is_dense and len(graph.layers) == 2


def _has_a_gram_matrix(graph: Graph) -> bool:
    inputs = sum(math.prod(kind.shape) for kind in graph.inputs.kinds.values())
    return _has_one_hidden_layer(graph) and inputs <= _MOST_INPUTS_OF_A_GRAM_MATRIX


INPUT_NORM = Accumulator("input_norm", 2, lambda rows, _: log_sum(log_norm(rows, 1), power=2))
LARGEST_INPUT = Accumulator("largest_input", np.inf, lambda rows, _: log_norm(rows, 1).max())
LARGEST_ENTRY = Accumulator("largest_entry", np.inf, lambda rows, _: log_norm(rows, power=np.inf))
ACTIVATIONS = Accumulator("activations", 2)
PATCHES = Accumulator("patches", np.inf)
OF_EVERY_SAMPLE = INPUT_NORM, LARGEST_INPUT, LARGEST_ENTRY, ACTIVATIONS, PATCHES

OF_POWERS = Accumulator("by_power", 2, _by_power, lambda graph: graph.is_dense)
COLUMNS = Accumulator("columns", 2, lambda rows, _: log_norm(rows, 0), lambda graph: graph.is_dense)
GRAM = Accumulator("gram", None, _gram, _has_a_gram_matrix)
REFERENCE_HIDDEN = Accumulator("reference_hidden", 2, None, _has_one_hidden_layer)
ACCUMULATORS = OF_POWERS, COLUMNS, GRAM, REFERENCE_HIDDEN
"""Those that are gathered only for the formulas that ask for them."""


def input_figures(accumulators: Collection[Any], x: Examples, counted: jax.Array, padding: Any) -> dict[str, jax.Array]:
    rows = as_rows(without_padding(x, padding))
    rows = xp.where(counted[:, None], rows, np.zeros((), rows.dtype))
    return {each.name: each.of_inputs(rows, counted) for each in accumulators}


def merged(accumulators: Collection[Accumulator], parts: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The logarithms among the figures, from those of each chunk."""
    merge = functools.partial(log_sum, axis=0)
    return {each.name: merge(parts[each.name], power=each.power) for each in accumulators if each.power is not None}
