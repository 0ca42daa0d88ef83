"""Operator norms and spectra of convolutions."""

from jaxbounds.linalg._conv._geometry import ConvGeometry
from jaxbounds.linalg._conv._methods import host_conv_norm, operator_norm, operator_norm_upper
from jaxbounds.linalg._conv._norms import conv_norm, conv_norm_upper, conv_singular_values
