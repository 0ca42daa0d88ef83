"""The view of a net that most theorems take: matrices and activations applied to a vector, one after another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbounds._base import Status, as_float, flag, log_add, log_sum, safe_log, to_host, xp
from jaxbounds.extend._hypotheses import require, require_chain
from jaxbounds.extend._statistics import log_group_norm
from jaxbounds.extend._weights import Weights
from jaxbounds.margins import COLUMNS, GRAM, OF_POWERS, POWERS, REFERENCE_HIDDEN, Sample
from jaxbounds.network import (
    Activation,
    GraphLayer,
    Kernels,
    Net,
    Reshape,
    Scale,
    Transpose,
    figures,
    known_call,
    matrix_norm,
)


def _scaled(array: jax.Array, factor: float) -> jax.Array:
    """The array times a positive factor. An entry that underflows is raised, so that no norm comes out low."""
    if factor == 1:
        return array
    tiny = float(np.finfo(array.dtype).tiny)
    product = array * max(factor, tiny)
    return xp.where((array != 0) & (abs(product) < tiny), tiny, product)


def _matrix(kernel: jax.Array, bias: Any, before: float, after: float, widened: bool, carry: float | None) -> jax.Array:
    """A layer's matrix, with a row for each unit. `carry` is the weight of a last unit that passes the constant on."""
    matrix = _scaled(kernel, before * after)
    if not widened:
        return matrix.T
    matrix = xp.vstack([matrix, xp.zeros_like(matrix[0]) if bias is None else _scaled(bias, after)])
    constant = np.append(np.zeros(len(kernel)), carry or 0).astype(kernel.dtype)
    return (matrix if carry is None else xp.column_stack([matrix, constant])).T


def _log_group_norm(p: float, q: float, *layer: Any) -> jax.Array:
    return log_group_norm(None, _matrix(*layer).T, None, p, q)


def _log_group_norms(weights: Kernels, chain: "DenseChain", p: float, q: float) -> jax.Array:
    return figures(_log_group_norm, [(p, q, *chain._layer(weights, i), 1.0) for i in range(len(weights.layers))])


def _figure(function: Callable[..., Any], options: frozenset[Any], *layer: Any) -> jax.Array:
    return function(_matrix(*layer), **dict(options))


def _of_matrix(weights: Kernels, chain: "DenseChain", index: int, carry: float, *how: Any) -> jax.Array:
    found = known_call(_figure, (*how, *chain._layer(weights, index), chain._carry(index, carry)))
    return found if weights.is_traced else to_host(np.asarray(found))


def of_matrix(
    function: Callable[..., Any],
    chain: "DenseChain",
    weights: Weights,
    index: int,
    *,
    carry: float = 1.0,
    **options: Any,
) -> jax.Array:
    """The statistic `function(chain.matrix(weights, index, carry=carry), **options)`."""
    return weights._kernels.find(_of_matrix, chain, index, carry, function, frozenset(options.items()))


def _is_relu_like(activation: Activation) -> bool:
    """Positively homogeneous and 1-Lipschitz: ReLU, leaky ReLU or the absolute value. All of them map 1 to 1."""
    return activation.homogeneous and activation.slope == 1


def _interpolate(by_power: jax.Array, reciprocal: float) -> jax.Array:
    """ln (Σ_x ‖x‖_q²)^{1/2} at this 1/q. It is convex in 1/q, so a chord between kept values is never below it."""
    grid = 1 / np.array(POWERS[::-1])
    shares = [float(np.interp(reciprocal, grid, corner)) for corner in np.eye(len(grid))][::-1]
    return xp.stack([share * by_power[index] for index, share in enumerate(shares) if share]).sum()


@dataclasses.dataclass(frozen=True)
class DenseChain:
    """A net as dense layers in a row, from `dense_chain`. Fixed scalar factors are folded into the matrices.

    Attributes:
      widened: Whether the biases count as the weights of a constant unit. The net then reads (x, 1).
      input_scale: The size of the fixed factor before the first layer, which counts as part of the data.
    """

    widened: bool
    input_scale: float
    _layers: tuple[GraphLayer, ...]
    # Before the first layer, between each two, and after the last.
    _activations: tuple[tuple[Activation, ...], ...]
    # The sizes of the fixed factors on each side of each layer, up to the nearest activation.
    _before: tuple[float, ...]
    _after: tuple[float, ...]
    _proved_norms: bool

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of inputs, of each hidden layer's units and of logits. A constant unit counts."""
        return (*(layer.fan_in + self.widened for layer in self._layers), self._layers[-1].outputs)

    @property
    def is_relu(self) -> bool:
        """Whether every activation is positively homogeneous with slope 1."""
        return all(_is_relu_like(activation) for found in self._activations for activation in found)

    def _place(self, gap: int) -> str:
        return f"after layer '{self._layers[gap - 1].name}'" if gap else f"before layer '{self._layers[0].name}'"

    def _hidden(self) -> list[tuple[Activation, str]]:
        """Each activation and its place. Refuses any that is not alone between two layers."""
        for gap, found in enumerate(self._activations):
            fault = f"there is {' then '.join(activation.name for activation in found)} {self._place(gap)}"
            allowed = 1 if 0 < gap < len(self._layers) else 0
            require(len(found) <= allowed, "at most one activation between two layers and none elsewhere", fault)
        return [(found[0], self._place(gap)) for gap, found in enumerate(self._activations) if found]

    def require_relu(self, advice: str = "") -> None:
        """Refuses activations other than ReLU, leaky ReLU and the absolute value, one between each two layers."""
        hypothesis = "positively homogeneous activations of slope 1, such as ReLU"
        for activation, place in self._hidden():
            require(_is_relu_like(activation), hypothesis, f"there is {activation.name} {place}{advice}")

    def require_zero_at_zero(self) -> None:
        """Refuses activations such as the sigmoid, which are not 0 at 0."""
        for gap, found in enumerate(self._activations):
            for each in found:
                require(not each.at_zero, "activations with σ(0) = 0", f"there is {each.name} {self._place(gap)}")

    def require_no_biases(self, case: str = "") -> None:
        """Refuses a layer with a bias. `case` says when the theorem needs that."""
        for layer in self._layers:
            require(layer.bias is None, f"layers without biases{case}", f"layer '{layer.name}' has one")

    def require_two_layers(self) -> None:
        """Refuses a net that has not exactly one hidden layer."""
        fault = f"the net has {len(self._layers)}, ending in layer '{self._layers[-1].name}'"
        require(len(self._layers) == 2, "exactly two layers", fault)

    def matrix(self, weights: Weights, index: int, *, carry: float = 1.0) -> jax.Array:
        """One layer's matrix, with a row for each unit.

        If the chain is widened, `carry` is the weight that passes the constant on: 0 in a difference of two nets.
        """
        return _matrix(*self._layer(weights._kernels, index), self._carry(index, carry))

    def log_group_norms(self, weights: Weights, p: float, q: float) -> jax.Array:
        """`Weights.log_group_norms` of each layer's `matrix`. If widened, the last one too passes the constant on."""
        if set(self._before + self._after) == {1} and not self.widened:
            return weights.log_group_norms(p, q)
        return weights._kernels.find(_log_group_norms, self, p, q)

    def _layer(self, weights: Kernels, index: int) -> tuple[jax.Array, Any, float, float, bool]:
        return weights.kernels[index], weights.biases[index], self._before[index], self._after[index], self.widened

    def _carry(self, index: int, carry: float) -> float | None:
        return None if self._layers[index] is self._layers[-1] else carry

    def log_width_factor(self, p: float, q: float) -> float:
        """ln Ω, the factor that peeling off the hidden layers puts on a Rademacher complexity at given ‖·‖_{p,q}.

        It is Π 2·width^{max(0, 1 − 1/p − 1/q)} for ReLU, and the product of the slopes for odd activations at
        (p, q) = (1, ∞). Other nets are refused.
        """
        activations = [activation for activation, _ in self._hidden()]
        odd = not self.is_relu and all(activation.odd for activation in activations)
        if odd and (p, q) == (1, math.inf):
            return math.fsum(math.log(activation.slope) for activation in activations)
        self.require_relu(". For odd activations take p=1, q=math.inf" if odd else "")
        return math.fsum(math.log(2) + max(0, 1 - 1 / p - 1 / q) * math.log(width) for width in self.widths[1:-1])

    def log_linear_complexity(self, sample: Sample, p: float) -> jax.Array:
        """ln R_lin, which is at least the Rademacher complexity of the unit ℓ_p ball on what the first layer reads."""
        log_scale, log_n = math.log(self.input_scale), sample.log_draws
        if p == 2:
            return self._log_frobenius_norm(sample) - log_n
        if 1 < p < 2:
            plain, with_one = (_interpolate(by_power, 1 - 1 / p) for by_power in sample._totals[OF_POWERS.name])
            log_total = plain + log_scale
            if self.widened:
                # ‖(c·x, 1)‖_q was kept for c = 1 only. It is at most max(c, 1)·‖(x, 1)‖_q, and (c²‖x‖_q² + 1)^{1/2}.
                log_total = xp.minimum(with_one + max(0, log_scale), log_add(log_total, log_n / 2, power=2))
            return log_total - math.log(p - 1) / 2 - log_n
        columns = xp.pad(sample._totals[COLUMNS.name] + log_scale, (0, int(self.widened)), constant_values=log_n / 2)
        if p == 1:
            return math.log(2 * math.log(2 * columns.size)) / 2 + columns.max() - log_n
        return log_sum(columns, power=1 / (1 - 1 / p)) - log_n

    def _log_frobenius_norm(self, sample: Sample) -> jax.Array:
        log_inputs = sample.log_input_norm + math.log(self.input_scale)
        return log_add(log_inputs, sample.log_draws / 2, power=2) if self.widened else log_inputs

    def log_data_norms(self, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """ln of the Frobenius norm of all that the first layer reads, and of an upper bound of its spectral norm.

        `observe` keeps what the second needs for two dense layers on up to 2,048 inputs. Otherwise it is the first.
        """
        frobenius, gram = self._log_frobenius_norm(sample), sample._totals.get(GRAM.name)
        if gram is None:
            return frobenius, frobenius
        scales = np.append(np.full(len(gram) - 1, self.input_scale), self.widened).astype(gram.dtype)
        scaled = (gram * scales[None] * scales[:, None]).astype(sample._dtype)
        largest = matrix_norm(scaled, upper=True, proved=self._proved_norms)
        # In any order of summation an entry errs by at most n·eps·|X|ᵀ|X|, whose norm is at most ‖X‖_F².
        info = np.finfo(sample._dtype)
        rounding = 2 * frobenius + math.log((sample.size + 8) * float(info.eps))
        underflow = math.log(2 * sample.size * len(gram) * float(info.tiny)) + 2 * max(0, math.log(self.input_scale))
        spectral = log_add(safe_log(largest), rounding, underflow) / 2
        return frobenius, xp.where(spectral < frobenius, spectral, frobenius)

    @functools.cached_property
    def kink(self) -> float:
        """The largest |σ(1) + σ(−1)|/2 of its activations, which is ½ for ReLU."""
        with jax.ensure_compile_time_eval():
            pairs = [each.function(as_float(np.array([1, -1]))) for found in self._activations for each in found]
        return max((abs(float(np.asarray(pair).sum())) / 2 for pair in pairs), default=0.0)

    def log_reference_activations(self, sample: Sample, reference: Weights | None) -> tuple[jax.Array, jax.Array]:
        """For two layers: ln of the hidden activations' norm at the reference, and a flag if `observe` had another."""
        self.require_two_layers()
        nothing = xp.full_like(sample.log_activation_norms, -np.inf)
        if reference is None:
            return nothing[1], np.int32(Status.OK)  # type: ignore[return-value]
        status = flag(sample._reference_fingerprint != reference.fingerprint, Status.WRONG_SAMPLE)
        status |= flag(REFERENCE_HIDDEN.name not in sample._totals, Status.WRONG_SAMPLE)
        observed = sample._totals.get(REFERENCE_HIDDEN.name, nothing)[1]
        # The sample saw the activations times the fixed factor that the chain counts as part of the second matrix.
        return observed - math.log(self._before[1]), status


@functools.lru_cache(maxsize=16)
def dense_chain(net: Net, *, widened: bool = False) -> DenseChain:
    """Gives the net as a `DenseChain`, or refuses it.

    Args:
      widened: If the net has biases, count them as the weights of a constant unit. Otherwise they are left out.
    """
    graph = net._graph
    require_chain(net)
    for layer in graph.layers:
        require(
            layer.operator.kind == "dense", "dense layers", f"layer '{layer.name}' is a {layer.operator.label} layer"
        )
        fault = f"layer '{layer.name}' acts at {layer.positions} positions"
        require(layer.positions == 1, "layers applied to one vector", fault)
    graph.require_gains()

    activations: list[list[Activation]] = [[]]
    before: list[float] = []
    after: list[float] = []
    factor = 1.0
    for index, node in enumerate(graph.nodes[1:], 1):
        operation = node.operation
        if node.layer is not None:
            before, after, factor = [*before, factor], [*after, 1.0], 1.0
            activations.append([])
        elif isinstance(operation, Activation):
            if after:
                after[-1], factor = after[-1] * factor, 1.0
            activations[-1].append(operation)
        elif isinstance(operation, Scale) and operation.factor.size == 1 and 0 < operation.gain < math.inf:
            factor *= operation.gain
        elif isinstance(operation, Transpose) and (not before or max(node.shape) == math.prod(node.shape)):
            pass  # Reordering the input's entries changes no norm; reordering units would mismatch their weights.
        elif not isinstance(operation, Reshape):
            advice = "" if before else ". If this is preprocessing, apply it to x and leave it out of the model"
            fault = f"there is '{operation.label or 'transpose'}' {graph.place(index)}{advice}"
            require(False, "only dense layers, activations and fixed scalar factors", fault)
    after[-1] *= factor
    widened = widened and any(layer.bias is not None for layer in graph.layers)
    factors = (1.0, *before[1:]), tuple(after)
    return DenseChain(widened, before[0], graph.layers, tuple(map(tuple, activations)), *factors, graph.proved_norms)
