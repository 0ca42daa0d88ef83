"""One checkpoint's weights as a formula sees them, with everything computed from them computed once."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbounds._base import Params, as_numpy, checked_number, to_host
from jaxbounds.extend import _statistics
from jaxbounds.linalg import PowerLaw
from jaxbounds.network import (
    Kernels,
    Kind,
    Net,
    Operator,
    figures,
    filter_matrix,
    is_connected,
    known_call,
    log_path_norms,
    match_reference,
)

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One layer, with the weights that it really applies: masks, LoRA updates and batch norm are folded in.

    Attributes:
      kernel: The filter matrix, [units, fan_in], in which a row is one unit's incoming weights. A convolution's
        columns run over its taps, and within each over its input channels. A diagonal layer has a vector of factors.
      bias: One number for each unit, or None.
      name: As in `net.layer_names`.
      kind: "dense", "conv", "embedding" or "diagonal".
      positions: At how many positions of one example the filter matrix is applied.
      input_size: How many numbers of one example it reads. An embedding counts as reading one-hot vectors.
      taps: The places in a convolution's window; otherwise 1.
      groups: A convolution's number of feature groups; otherwise 1.
      reads_twice: Whether one patch can hold the same input twice, as when a kernel wraps round its input.
      gives_logits: Whether its outputs are the logits themselves, at most reshaped.
      frozen: Whether its kernel is a constant of the model, the same for all parameters.
    """

    kernel: jax.Array
    bias: jax.Array | None
    name: str = dataclasses.field(metadata=_STATIC)
    kind: Kind = dataclasses.field(metadata=_STATIC)
    positions: int = dataclasses.field(metadata=_STATIC)
    input_size: int = dataclasses.field(metadata=_STATIC)
    taps: int = dataclasses.field(metadata=_STATIC)
    groups: int = dataclasses.field(metadata=_STATIC)
    reads_twice: bool = dataclasses.field(metadata=_STATIC)
    gives_logits: bool = dataclasses.field(metadata=_STATIC)
    frozen: bool = dataclasses.field(metadata=_STATIC)

    @property
    def units(self) -> int:
        """The filter matrix's number of rows."""
        return self.kernel.shape[-1 if self.kind == "diagonal" else -2]

    @property
    def fan_in(self) -> int:
        """The number of one unit's weights."""
        return 1 if self.kind == "diagonal" else self.kernel.shape[-1]


@functools.lru_cache(maxsize=8)
def outline(net: Net) -> tuple[Layer, ...]:
    """`Weights.layers` with shapes in place of the arrays, for the formulas that read no single weight."""

    def kind(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    last = net._graph.last_step.layer if is_connected(net) else None
    return tuple(
        Layer(
            kind(layer.outputs, layer.fan_in) if layer.operator.is_matrix else kind(layer.outputs),
            None if layer.bias is None else kind(layer.outputs),
            layer.name,
            layer.operator.kind,
            layer.positions,
            layer.operator.input_size(layer.input_shape, layer.kernel.shape),
            math.prod(layer.kernel.shape[:-2]),
            layer.operator.groups,
            layer.operator.reads_twice,
            index == last,
            not layer.kernel.leaves,
        )
        for index, layer in enumerate(net._graph.layers)
    )


def _as_shown(operator: Operator, kernel: jax.Array) -> jax.Array:
    return filter_matrix(kernel) if operator.is_matrix else kernel[0]


def _on_shown(function: Callable[..., jax.Array], operator: Operator, kernel: jax.Array, bias: Any) -> jax.Array:
    return function(_as_shown(operator, kernel), bias)


class Weights:
    """What a formula receives in place of `net` and `params`. Its arrays have an entry for each layer.

    Each norm and spectrum is computed once, also among the columns of `evaluate`. Another formula shares them too if
    you call it as `other(weights.net, weights)`.

    Attributes:
      dtype: float32, or float64 for float64 parameters.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self.net, self.dtype = kernels, kernels.net, kernels.dtype
        self._differences: dict[Weights, Weights] = {}

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        """A `Layer` for each layer. A Python loop over them compiles once for each; `each` does not."""
        weights = self._kernels
        return tuple(
            dataclasses.replace(shown, kernel=known_call(_as_shown, (layer.operator, kernel)), bias=bias)
            for shown, layer, kernel, bias in zip(
                outline(self.net), weights.layers, weights.kernels, weights.biases, strict=True
            )
        )

    @property
    def shifts(self) -> tuple[tuple[jax.Array, int], ...]:
        """What the net adds outside its layers, such as a class token: each array, and at how many positions."""
        graph, arrays = self.net._graph, self._kernels.shifts
        arrays = arrays if self._kernels.is_traced else {value: as_numpy(a) for value, a in arrays.items()}  # type: ignore[misc]
        return tuple(
            (arrays[shift.amount], math.prod(graph.nodes[index].shape) // math.prod(shift.amount.shape))
            for index, shift in graph.shifts.items()
        )

    @property
    def params(self) -> Params:
        """The parameter tree, for functions such as `observe` and `net.apply`. Arrays that the net ignores are 0."""
        if self._kernels.leaves is None:
            raise ValueError("these weights are a difference or the identity, which no parameter tree stands for")
        layout = self.net._graph.layout
        return layout.tree(dict(zip(layout.used, self._kernels.leaves.arrays, strict=True)))

    @property
    def fingerprint(self) -> jax.Array | None:
        """A 32-bit hash of the net and the parameters, or None for a difference."""
        return self._kernels.fingerprint

    def apply(self, x: Any) -> jax.Array:
        """The logits of a batch, from the net with these weights."""
        x = jax.tree.map(jnp.asarray, self.net._graph.inputs.match(x))
        return self.net._graph.logits(self._kernels.values, x)

    def minus(self, reference: Any) -> "Weights":
        """These weights less those of a reference: None for zero, "identity", a parameter tree or `Weights`."""
        if (reference := self._bind(reference)) is None:
            return self
        if reference not in self._differences:
            self._differences[reference] = Weights(self._kernels.minus(reference._kernels))
        return self._differences[reference]

    def _bind(self, reference: Any) -> "Weights | None":
        if reference is None or isinstance(reference, Weights):
            return reference
        return Weights(self._kernels.reference(match_reference(self.net, reference)))

    def each(self, function: Callable[[jax.Array, jax.Array | None], jax.Array]) -> jax.Array:
        """Applies `function(kernel, bias)` to each layer, and compiles it once for each distinct shape.

        The arguments are those of a `Layer`. It may give a number, or a vector; shorter vectors are filled with zeros.
        """
        layers = zip(self._kernels.layers, self._kernels.kernels, self._kernels.biases, strict=True)
        return figures(_on_shown, [(function, layer.operator, kernel, bias) for layer, kernel, bias in layers])

    @property
    def singular_values(self) -> jax.Array:
        """A row of descending values for each filter matrix, filled with zeros. A diagonal layer's are its factors'."""
        return self._kernels.by_layer(_statistics.spectrum)

    @property
    def power_laws(self) -> PowerLaw:
        """For each layer, WeightWatcher's fit: its `exponent`, `smallest` and `largest` σ, and `distance`, or NaN.

        A convolution's spectrum pools those of its taps' matrices, each times √(taps/2). A diagonal layer has none.
        """
        return PowerLaw(*self._kernels.find(_statistics.power_laws).T)

    @property
    def norms(self) -> jax.Array:
        """Estimates of the operator norms. They may be slightly low, so a bound must not use them."""
        return self._kernels.find(_statistics.norms)

    @property
    def upper_norms(self) -> jax.Array:
        """Upper bounds of the operator norms."""
        return self._kernels.by_layer(_statistics.upper_norm, self.net._graph.proved_norms)

    def log_group_norms(self, p: float, q: float) -> jax.Array:
        """ln of the ℓ_q norm, over the units, of the ℓ_p norms of their weights; at p = q = 2, the Frobenius norm."""
        p, q = checked_number("p", p, "[1, inf]"), checked_number("q", q, "[1, inf]")
        return self._kernels.by_layer(_statistics.log_group_norm, p, q)

    @property
    def log_norms_21(self) -> jax.Array:
        """ln of the ℓ₂ norm over input channels, summed over taps and units."""
        return self._kernels.by_layer(_statistics.log_norm_21)

    def log_bias_norms(self, p: float) -> jax.Array:
        """ln of the biases' ℓ_p norms; −inf where a layer has none."""
        return self._kernels.by_layer(_statistics.log_bias_norm, p)

    def log_path_norms(self, p: float, *, input_weight: float = 1.0) -> tuple[jax.Array, jax.Array]:
        """ln (Σ_paths Π|w|^p)^{1/p} over the paths from an input, which counts as `input_weight`, or from a bias.

        Returns:
          That of the paths which end at each logit, and that of all which end at each layer's outputs.
        """
        return self._kernels.find(log_path_norms, checked_number("p", p, "[1, inf)"), input_weight)


def filter_norms(weights: Weights) -> jax.Array:
    """Estimates of the filter matrices' largest singular values, which for a convolution are not `norms`."""
    has_taps = any(layer.kind == "conv" for layer in outline(weights.net))
    return weights._kernels.by_layer(_statistics.filter_norm) if has_taps else weights.norms


def biased_singular_values(weights: Weights) -> jax.Array:
    """`singular_values` of the filter matrices, each with its bias as one more column."""
    has_bias = any(bias is not None for bias in weights._kernels.biases)
    return weights._kernels.by_layer(_statistics.biased_spectrum) if has_bias else weights.singular_values


def end_to_end_singular_values(weights: Weights, reference: Weights | None) -> jax.Array:
    """Those of the matrix that a linear net applies, less that of its reference."""
    found = _statistics.end_to_end_spectrum(weights._kernels, reference and reference._kernels)
    return found if weights._kernels.is_traced else to_host(found)
