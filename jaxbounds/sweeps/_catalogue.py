"""The package's own columns, in the order of a table."""

import functools
from collections.abc import Callable
from typing import Any

from jaxbounds import bounds, curvature, measures, rates
from jaxbounds.curvature import Observed
from jaxbounds.extend import Sample, Weights, formula
from jaxbounds.margins import COLUMNS, GRAM, REFERENCE_HIDDEN, Accumulator, Loss
from jaxbounds.sweeps._column import Column


def _own(name: str, function: Callable[..., Any], *asks: Accumulator, may_be_empty: bool = False) -> Column:
    return Column(name, function, asks=asks, may_be_empty=may_be_empty, is_ours=True)


def _measured(rate: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(rate, measured=True)


def _of_curvature(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @formula(name=f"curvature.{function.__name__}", mask_arrays=False)
    def column(weights: Weights, sample: Sample, x: Any, y: Any, *, loss: Loss | None = None) -> Any:
        return function(weights.net, weights.params, x, Observed(y, sample), loss=loss, **options)

    return column


_OF_THE_NAMESPACES = (
    _own("measures.distance", measures.distance),
    _own("measures.group_norm", measures.group_norm),
    _own("measures.group_norm_product", measures.group_norm_product),
    _own("measures.lipschitz", measures.lipschitz),
    _own("measures.path_norm", measures.path_norm),
    _own("measures.power_law_exponent", measures.power_law_exponent, may_be_empty=True),
    _own("measures.schatten_product", measures.schatten_product),
    _own("measures.spectral_complexity", measures.spectral_complexity),
    _own("measures.weighted_exponent", measures.weighted_exponent, may_be_empty=True),
    # The margin that `evaluate` is given is one between logits.
    _own("rates.all_layer_margin", functools.partial(rates.all_layer_margin, margin=None)),
    _own("rates.frobenius_product", rates.frobenius_product),
    _own("rates.group_norm", rates.group_norm),
    _own("rates.initialization_distance", rates.initialization_distance),
    _own("rates.l1_product", rates.l1_product),
    _own("rates.low_rank_layers", rates.low_rank_layers),
    _own("rates.pac_bayes_spectral", rates.pac_bayes_spectral),
    _own("rates.parameter_count", rates.parameter_count),
    _own("rates.path_norm", rates.path_norm),
    _own("rates.rank_sparse", rates.rank_sparse),
    _own("rates.size_independent", rates.size_independent),
    _own("rates.spectral_margin", rates.spectral_margin),
    _own("rates.unit_wise", rates.unit_wise, REFERENCE_HIDDEN),
    _own("bounds.convex_net", bounds.convex_net, GRAM),
    _own("bounds.group_norm", bounds.group_norm),
    _own("bounds.holdout", bounds.holdout),
    _own("bounds.path_norm", bounds.path_norm, COLUMNS),
    _own("bounds.rank_sparse", bounds.rank_sparse),
    _own("bounds.spectral_margin", bounds.spectral_margin),
    _own("bounds.spectral_margin_original", bounds.spectral_margin_original),
    _own("bounds.unit_wise", bounds.unit_wise, REFERENCE_HIDDEN),
)
_OF_MEASURED_GAINS = (
    _own("measures.measured_lipschitz", rates.measured_lipschitz),
    _own("measures.measured_spectral_complexity", rates.measured_spectral_complexity),
    _own("rates.measured_spectral_margin", _measured(rates.spectral_margin)),
    _own("rates.measured_pac_bayes_spectral", _measured(rates.pac_bayes_spectral)),
    _own("rates.measured_rank_sparse", _measured(rates.rank_sparse)),
    _own("rates.measured_low_rank_layers", _measured(rates.low_rank_layers)),
)
_OF_DISTANCES = (
    _own("measures.input_margin", rates.median_input_margin),
    _own("measures.all_layer_margin", rates.median_all_layer_margin),
    _own("rates.input_margin", rates.input_margin),
)
# Wrapped, so that the functions themselves still give the columns `measures.spectral_norms.NAME` and so on.
_OF_EACH_LAYER = (
    _own("layers.spectral_norm", functools.partial(measures.spectral_norms)),
    _own("layers.stable_rank", functools.partial(measures.stable_ranks)),
)
# These pass over the data many times, and so run only when they are asked for.
_COSTLY = (
    _own("curvature.top_eigenvalue", _of_curvature(curvature.top_eigenvalue)),
    _own("curvature.trace", _of_curvature(curvature.trace)),
    _own("curvature.fisher_rao", _of_curvature(curvature.fisher_rao)),
    _own("curvature.flatness", _of_curvature(curvature.flatness)),
    _own("curvature.relative_flatness", _of_curvature(curvature.flatness, relative=True)),
    _own("curvature.sharpness", _of_curvature(curvature.sharpness)),
    _own("curvature.relative_sharpness", _of_curvature(curvature.sharpness, relative=True)),
    _own("jiang", curvature.jiang),
)

_ALL = (*_OF_THE_NAMESPACES, *_OF_MEASURED_GAINS, *_OF_DISTANCES, *_OF_EACH_LAYER, *_COSTLY)
BUILTIN = {column.name: column for column in _ALL}
OF_DISTANCES = {"rates.all_layer_margin", *(column.name for column in _OF_DISTANCES)}
MEASURED = OF_DISTANCES | {column.name for column in _OF_MEASURED_GAINS}
"""Those that stand in for the others where a net has no worst-case gains."""
