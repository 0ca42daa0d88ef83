"""How the loss bends round the weights. Each function takes `(net, params, x, y, *, …)` and passes over the data."""

from jaxbounds.curvature._door import Observed, make_estimate
from jaxbounds.curvature._flatness import fisher_rao, flatness, sharpness
from jaxbounds.curvature._hessian import spectral_density, top_eigenvalue, trace
from jaxbounds.curvature._jiang import jiang
from jaxbounds.curvature._objective import Objective, Trainable, activations_of

__all__ = ["fisher_rao", "flatness", "sharpness", "spectral_density", "top_eigenvalue", "trace"]
