"""Spectral norms, margins and generalization bounds for JAX and Flax models.

In every namespace, `net` is the result of `trace`, and `params` is a parameter tree of that model.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxbounds import bounds, curvature, extend, linalg, measures, rates
from jaxbounds._base import Bound, Claim, Measure, Status, UnsupportedError
from jaxbounds.bounds import certified_radii
from jaxbounds.edits import factorize, rebalance, split_layers, truncate, truncation_curve
from jaxbounds.extend import activations, layers
from jaxbounds.margins import Sample, disagreement, margin, margin_error, observe, ramp_risk
from jaxbounds.measures import (
    effective_ranks,
    group_norm_regime,
    singular_values,
    soft_ranks,
    spectral_norms,
    stable_ranks,
    unit_capacities,
    unit_impacts,
)
from jaxbounds.network import Net, matrices, monitor
from jaxbounds.ranking import rank_measures
from jaxbounds.rates import all_layer_margins, input_margins, normalized_margins, spectral_log_covering_number
from jaxbounds.reports import report
from jaxbounds.sweeps import evaluate, stack, sweep
from jaxbounds.tables import read_table
from jaxbounds.tracing import trace

if TYPE_CHECKING:
    from jaxbounds import checkpoints, compression, constructions, datasets, models, plot, stability, training

__version__ = "0.1.0"

__all__ = [
    "Bound",
    "Claim",
    "Measure",
    "Net",
    "Sample",
    "Status",
    "UnsupportedError",
    "activations",
    "all_layer_margins",
    "bounds",
    "certified_radii",
    "checkpoints",
    "compression",
    "constructions",
    "curvature",
    "datasets",
    "disagreement",
    "effective_ranks",
    "evaluate",
    "extend",
    "factorize",
    "group_norm_regime",
    "input_margins",
    "layers",
    "linalg",
    "margin",
    "margin_error",
    "matrices",
    "measures",
    "models",
    "monitor",
    "normalized_margins",
    "observe",
    "plot",
    "ramp_risk",
    "rank_measures",
    "rates",
    "read_table",
    "rebalance",
    "report",
    "singular_values",
    "soft_ranks",
    "spectral_log_covering_number",
    "spectral_norms",
    "split_layers",
    "stability",
    "stable_ranks",
    "stack",
    "sweep",
    "trace",
    "training",
    "truncate",
    "truncation_curve",
    "unit_capacities",
    "unit_impacts",
]


def __getattr__(name: str) -> ModuleType:
    # The outer packages bring in Flax, optax and matplotlib, so they load on first use.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
