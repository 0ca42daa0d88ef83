"""A small optax loop for experiments. The analysis never depends on it: any other loop's weights do as well."""

from jaxbounds.training._certify import certify
from jaxbounds.training._loop import Run, train
from jaxbounds.training._losses import cross_entropy
from jaxbounds.training._low_rank import LowRankDense
from jaxbounds.training._penalties import StatefulPenalty, convex_net_penalty, path_norm_penalty, schatten_penalty
from jaxbounds.training._posterior import train_posterior
from jaxbounds.training._projection import limit_spectral_norms, spectral_projection
from jaxbounds.training._quantization import code_length, quantization_aware
from jaxbounds.training._spectral_penalties import spectral_complexity_penalty, spectral_penalty

__all__ = [
    "LowRankDense",
    "Run",
    "StatefulPenalty",
    "certify",
    "code_length",
    "convex_net_penalty",
    "cross_entropy",
    "limit_spectral_norms",
    "path_norm_penalty",
    "quantization_aware",
    "schatten_penalty",
    "spectral_complexity_penalty",
    "spectral_penalty",
    "spectral_projection",
    "train",
    "train_posterior",
]
