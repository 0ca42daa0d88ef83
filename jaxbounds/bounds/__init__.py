"""Guarantees on the test error, with every constant kept.

The norm-based ones take `(net, params, sample, *, margin=None, delta=0.05, …)` and return a `Bound`. `holdout` needs
examples that training never saw, `compression` takes the network as bytes, `pac_bayes` takes a Gaussian over its
weights, and `disagreement` carries a certificate over to another network.

`sample` and `margin` are as for the `rates`. `delta` is the probability, over the draw of the sample, with which the
bound may fail. `reference` is None for zero, "identity", or a parameter tree that was fixed before the data was seen.
One that equals weights which clearly beat every constant prediction is refused, unless `trust_reference=True` vouches
that they never saw this data.
"""

from jaxbounds.bounds._bartlett import spectral_margin, spectral_margin_original
from jaxbounds.bounds._binomial import binomial_upper, kl_upper, mean_upper
from jaxbounds.bounds._compression import checked_choices, compression, occam_limit
from jaxbounds.bounds._correlated import Correlated, features_of, head_of, with_constant
from jaxbounds.bounds._disagreement import disagreement
from jaxbounds.bounds._holdout import holdout
from jaxbounds.bounds._ledent import rank_sparse
from jaxbounds.bounds._neyshabur_2015 import convex_net, group_norm, log_convex_norm, log_convex_price, path_norm
from jaxbounds.bounds._neyshabur_2018 import unit_wise
from jaxbounds.bounds._pac_bayes import pac_bayes, require_vouched_encoder
from jaxbounds.bounds._radii import certified_radii

__all__ = [
    "binomial_upper",
    "compression",
    "convex_net",
    "disagreement",
    "group_norm",
    "holdout",
    "kl_upper",
    "pac_bayes",
    "path_norm",
    "rank_sparse",
    "spectral_margin",
    "spectral_margin_original",
    "unit_wise",
]
