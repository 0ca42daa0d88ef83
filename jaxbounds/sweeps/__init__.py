"""Many checkpoints at once."""

from jaxbounds.sweeps._choice import choose_columns
from jaxbounds.sweeps._data import read_data
from jaxbounds.sweeps._evaluate import evaluate
from jaxbounds.sweeps._sweep import stack, sweep
