"""A layer of the graph."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import numpy as np

from jaxbounds._base import as_float
from jaxbounds.network._operations import Shape
from jaxbounds.network._operators import Operator
from jaxbounds.network._program import Value


@dataclasses.dataclass(frozen=True, eq=False)
class GraphLayer:
    """One use of a weight, with the scales and shifts that follow it folded in.

    Attributes:
      node: Its index among the network's nodes.
      kernel: The effective kernel, as a value of the weight program.
      bias: Likewise the effective bias, of shape [outputs].
      input_shape: The shape of what it reads, for one example.
    """

    name: str
    operator: Operator
    node: int
    kernel: Value
    bias: Value | None
    input_shape: Shape
    output_shape: Shape

    @property
    def outputs(self) -> int:
        """Rows of the filter matrix: units or output channels."""
        return self.kernel.shape[-1]

    @property
    def fan_in(self) -> int:
        """Columns of the filter matrix: the weights of one unit."""
        return math.prod(self.kernel.shape[:-1])

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Its groups or experts, and the inputs and outputs of each one's matrix."""
        return self.operator.groups, self.fan_in, self.outputs // self.operator.groups

    @property
    def positions(self) -> int:
        """At how many positions of one example the filter matrix is applied."""
        return math.prod(self.output_shape) // self.outputs

    @property
    def rows(self) -> Shape:
        """The shape of a number for each position that it reads."""
        return self.operator.rows(self.input_shape)

    @property
    def parameter_count(self) -> int:
        return self.outputs * (self.fan_in + (self.bias is not None))

    @property
    def stacking_key(self) -> Hashable:
        """Equal for layers whose weights can be stacked and treated alike."""
        return self.operator, self.kernel.shape, self.bias is None

    def apply(self, kernel: jax.Array, bias: jax.Array | None, x: jax.Array) -> jax.Array:
        kernel, x = as_float(kernel), as_float(x)
        dtype = np.result_type(kernel.dtype, x.dtype)
        y = self.operator.apply(kernel.astype(dtype), x.astype(dtype))
        return y if bias is None else y + bias.astype(dtype).reshape(self.operator.channels(y.shape))
