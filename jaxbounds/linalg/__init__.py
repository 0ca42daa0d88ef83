"""Norms and spectra of matrices and convolutions: arrays in, arrays out, with leading axes as batch axes."""

from jaxbounds.linalg._cap import capped
from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._conv._methods import host_conv_norm, operator_norm, operator_norm_upper
from jaxbounds.linalg._conv._norms import conv_norm, conv_norm_upper, conv_singular_values
from jaxbounds.linalg._decompose import gram_eigenpairs
from jaxbounds.linalg._host import host_norm, host_singular_values
from jaxbounds.linalg._lanczos import Matvec, scramble, top_eigenpair
from jaxbounds.linalg._matrices import over_batch
from jaxbounds.linalg._power_law import FEWEST_VALUES, PowerLaw, fit_power_law, host_power_law, power_law_exponent
from jaxbounds.linalg._products import gram, matmul, unit
from jaxbounds.linalg._schatten import schatten_norm, without_noise
from jaxbounds.linalg._schatten_cover import log_cover_sizes, schatten_log_covering_number
from jaxbounds.linalg._singular_values import singular_values
from jaxbounds.linalg._spectral_norm import spectral_norm
from jaxbounds.linalg._spectral_norm_upper import spectral_norm_upper
from jaxbounds.linalg._symmetric import Extreme, quadrature, top_of_spectrum
from jaxbounds.linalg._truncate._basis import Cut, checked_cut, given_option, leading_basis
from jaxbounds.linalg._truncate._split import Split, assemble, split, split_at, truncate
from jaxbounds.linalg._watch import Watched, rough_norms

__all__ = [
    "Split",
    "conv_norm",
    "conv_norm_upper",
    "conv_singular_values",
    "power_law_exponent",
    "schatten_log_covering_number",
    "schatten_norm",
    "singular_values",
    "spectral_norm",
    "spectral_norm_upper",
    "split",
    "truncate",
]
