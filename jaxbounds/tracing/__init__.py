"""From a model to its graph, by way of its jaxpr."""

from jaxbounds.tracing._adapter import parameters_of
from jaxbounds.tracing._digest import function_digest
from jaxbounds.tracing._flax import Linen, Nnx
from jaxbounds.tracing._jaxprs import with_plain_convolutions
from jaxbounds.tracing._libraries import adapt, is_module
from jaxbounds.tracing._models import traced_dtype
from jaxbounds.tracing._reuse import compiled_for
from jaxbounds.tracing._trace import trace
