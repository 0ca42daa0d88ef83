"""Which columns of a table predict the generalization gap."""

from jaxbounds.ranking._intervals import chance_variance, deviations
from jaxbounds.ranking._last_steps import Study, rank_last_steps
from jaxbounds.ranking._rows import gaps
from jaxbounds.ranking._scores import ACROSS, BASELINE, rank_measures
