"""The spectrum of the loss's Hessian: its top, its sum and its density. No matrix is ever formed."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxbounds._base import (
    Claim,
    Estimate,
    Params,
    Report,
    Result,
    Status,
    checked_number,
    describe,
    flag,
    is_concrete,
    whole_number,
)
from jaxbounds.curvature._door import claim, estimate, make_estimate, random_signs
from jaxbounds.curvature._objective import Chunk, Objective
from jaxbounds.linalg import quadrature, top_of_spectrum
from jaxbounds.margins import Loss
from jaxbounds.network import Net, compute, with_arrays

# Each chunk gets a probe of its own. Their errors then cancel, as they do not for one probe on the whole sample.
_PROBED_EXAMPLES = 64
_FEWEST_PASSES = 8
_GRID_POINTS = 1024


def top_eigenvalue(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    gauss_newton: bool = False,
    tolerance: float = 1e-3,
    steps: int = 200,
    key: jax.Array | None = None,
    batch_size: int | None = None,
) -> Estimate:
    """Finds how sharply the loss bends in its worst direction: the largest eigenvalue of its Hessian.

    It is the largest with its sign, not the largest in magnitude. The Hessian is that of the mean loss, in every
    trainable weight that the net reads. Lanczos's method approaches it from below, with a pass for each step.

    It stops when a larger eigenvalue would have to be nearly orthogonal to the random start. For the worst spectrum
    about one start in a hundred is that unlucky, and the value is then low.

    Args:
      x: The inputs, as for `observe`. They go to the device whole, and through the net in chunks.
      y: Their labels.
      loss: As for `observe`. By default the cross-entropy.
      gauss_newton: Take JᵀHJ in place of the Hessian, where J is the Jacobian of the outputs and H the loss's Hessian
        in them.
      tolerance: The relative error at which the search stops.
      steps: The most steps. A search that has not converged by then is flagged, and leaves the term `reached`.
      key: Chooses the start. None is a fixed key.
      batch_size: Examples in a chunk.

    Returns:
      An `Estimate` with the terms `error`, by which the eigenvalue may be higher, and `steps`. Its gradient is 0.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.zeros((2, 1))}, jnp.array([[6.0, 0.0], [0.0, 2.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(f"{jb.curvature.top_eigenvalue(net, params, x, [1, 0]):.3f}")
      4.500
    """
    options = {"tolerance": checked_number("tolerance", tolerance, "(0, 1)"), "steps": whole_number("steps", steps, 1)}
    return estimate(_top, net, params, x, y, loss, batch_size, gauss_newton=gauss_newton, key=key, **options)


def _top(objective: Objective, *, gauss_newton: bool, key: jax.Array, tolerance: float, steps: int) -> Estimate:
    start = jax.random.normal(key, objective.weights.shape, objective.weights.dtype)
    top = top_of_spectrum(objective.product(gauss_newton=gauss_newton), start, tolerance, steps)
    status = flag(~top.converged, Status.NOT_CONVERGED)
    terms = {"error": top.reach, "steps": top.steps, "reached": top.value}
    return make_estimate(claim("top_eigenvalue", ""), top.value, status, **terms)


def trace(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    gauss_newton: bool = False,
    tolerance: float = 0.01,
    probes: int = 256,
    key: jax.Array | None = None,
    batch_size: int | None = None,
) -> Estimate:
    """Estimates how much the loss bends in all directions together: the trace of its Hessian, also by layer.

    Each pass gives vᵀHv for random signs v, which are drawn anew for each 64 examples. The other arguments are those
    of `top_eigenvalue`.

    The chunks' errors cancel within one pass, so it needs far fewer passes than with one v for the whole sample. It
    stops on its own estimate of the standard error, which is rough after few passes.

    Args:
      tolerance: Stop when the standard error is this share of the estimate, but not before 8 passes. With 0, make all.
      probes: The most passes. If they do not reach the tolerance, the standard error shows it.

    Returns:
      An `Estimate` with the terms `standard_error`, `probes`, `by_layer` and `standard_error_by_layer`. Weights that
      several layers share are split evenly among them, and `outside_layers` is the part of those in none.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.zeros((2, 1))}, jnp.array([[6.0, 0.0], [0.0, 2.0]])
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> print(f"{jb.curvature.trace(net, params, x, [1, 0]):.3f}")
      5.000

    References:
      Hutchinson, A stochastic estimator of the trace of the influence matrix, 1990.
    """
    options = {"tolerance": checked_number("tolerance", tolerance, "[0, 1)"), "most": whole_number("probes", probes, 2)}
    return estimate(_trace, net, params, x, y, loss, batch_size, gauss_newton=gauss_newton, key=key, **options)


def _trace(objective: Objective, *, gauss_newton: bool, key: jax.Array, tolerance: float, most: int) -> Estimate:
    owners = _owners(objective)

    def one_pass(key: jax.Array) -> jax.Array:
        def diagonal(chunk: Chunk) -> Any:
            leaves = enumerate(objective.moving.items())
            keys = jax.random.split(jax.random.fold_in(key, chunk.start), len(objective.moving))
            probe = {path: random_signs(keys[i], leaf).reshape(leaf.shape) for i, (path, leaf) in leaves}
            return jax.tree.map(jnp.multiply, probe, objective.chunk_product(chunk, gauss_newton=gauss_newton)(probe))

        parts = objective.sum_over_chunks(diagonal, min(objective.largest_chunk, _PROBED_EXAMPLES))
        total = ravel_pytree(jax.tree.map(jnp.sum, parts))[0].sum()
        by_layer = [sum(((parts[path] * share).sum() for path, share in own.items()), 0 * total) for own in owners]
        return jnp.stack([total, *by_layer])

    def errors(count: jax.Array, deviation: jax.Array) -> jax.Array:
        return deviation / jnp.sqrt(count * jnp.maximum(count - 1, 1))

    def more(state: Any) -> Any:
        count, mean, deviation = state
        # Welford's update, on the root of the sum of squares, which does not underflow.
        step, count = one_pass(jax.random.fold_in(key, count.astype(jnp.int32))) - mean, count + 1
        return count, mean + step / count, jnp.hypot(deviation, step * jnp.sqrt((count - 1) / count))

    def unsettled(state: Any) -> jax.Array:
        count, mean, deviation = state
        loose = (errors(count, deviation)[0] > tolerance * jnp.abs(mean[0])) | (tolerance == 0)
        return (count < most) & ((count < _FEWEST_PASSES) | loose)

    zeros = jnp.zeros(1 + len(owners), objective.weights.dtype)
    count, mean, deviation = lax.while_loop(unsettled, more, (zeros[0], zeros, zeros))
    error = errors(count, deviation)
    terms = {"standard_error": error[0], "probes": count.astype(jnp.int32), "outside_layers": mean[0] - mean[1:].sum()}
    terms |= {"by_layer": mean[1:], "standard_error_by_layer": error[1:]}
    found = make_estimate(claim("trace", "Hutchinson 1990"), mean[0], **terms)
    return dataclasses.replace(found, layer_names=objective.net.layer_names)


def _owners(objective: Objective) -> list[dict[str, Any]]:
    """For each layer, its share of each entry of the leaves behind it."""
    graph, moving = objective.net._graph, objective.moving
    values = [[value for value in (layer.kernel, layer.bias) if value is not None] for layer in graph.layers]
    paths = [sorted(frozenset().union(*(value.leaves for value in own)) & moving.keys()) for own in values]
    uses = collections.Counter(path for own in paths for path in own)
    # At generic weights, where no derivative vanishes by chance.
    generic = {path: 2 + jnp.sin(jnp.arange(w.size, dtype=w.dtype)).reshape(w.shape) for path, w in moving.items()}

    def reads(index: int) -> dict[str, Any]:
        def size(tree: dict[str, jax.Array]) -> jax.Array:
            leaves = with_arrays(objective.net, objective.leaves, tree)
            arrays = compute(values[index], graph.bind_arguments(leaves.arrays))
            return jnp.stack([(array**3).sum() for array in arrays]).sum()

        slopes = jax.grad(size)(generic) if any(uses[path] > 1 for path in paths[index]) else {}
        return {p: (slopes[p] != 0).astype(slopes[p].dtype) if uses[p] > 1 else 1.0 for p in paths[index]}

    read = list(map(reads, range(len(values))))
    readers = {path: jnp.maximum(sum(own[path] for own in read if path in own), 1) for path in uses}
    return [{path: mask / readers[path] for path, mask in own.items()} for own in read]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Density(Result):
    """The result of `spectral_density`.

    Attributes:
      value: The density at each point of `grid`. Its integral is 1.
      grid: Evenly spaced eigenvalues that cover the spectrum.
      eigenvalues: The nodes of the quadrature, [probes, steps].
      weights: The share of all eigenvalues that each node stands for. They add up to 1.
      terms: The density's `standard_error` over the probes, and the `width` of the Gaussian that smooths it.
    """

    value: jax.Array
    grid: jax.Array
    eigenvalues: jax.Array
    weights: jax.Array
    status: jax.Array
    terms: Mapping[str, jax.Array]
    claim: Claim = dataclasses.field(metadata={"static": True})

    _masked = ("value", "grid", "eigenvalues", "weights")

    def _is_undefined(self) -> jax.Array:
        return jnp.isnan(self.value).any()

    def _report(self) -> Report:
        if not is_concrete(self) or self.status.ndim:
            return Report(f"{self.claim.name}, of shape {self.value.shape}")
        ends = f"eigenvalues from {self.eigenvalues.min():.4g} to {self.eigenvalues.max():.4g}"
        return Report(f"{self.claim.name}: {describe(self.status) if self.status else ends}")


def spectral_density(
    net: Net,
    params: Params,
    x: Any,
    y: Any,
    *,
    loss: Loss | None = None,
    gauss_newton: bool = False,
    steps: int = 64,
    probes: int = 4,
    key: jax.Array | None = None,
    batch_size: int | None = None,
) -> Density:
    """Estimates how all the Hessian's eigenvalues are spread. `plot.spectral_density` draws the result.

    The method is stochastic Lanczos quadrature. The other arguments are those of `top_eigenvalue`.

    Args:
      steps: Passes over the data for each probe. More resolve finer detail.
      probes: Random start vectors. More lower the noise.

    Returns:
      A result whose `value` is the density on its `grid`. Its `eigenvalues` and `weights` give any mean over the
      spectrum: `(weights * f(eigenvalues)).sum()`. The largest of them are the Hessian's top eigenvalues.

    References:
      Ghorbani, Krishnan, Xiao, An investigation into neural net optimization via Hessian eigenvalue density, 2019.
    """
    options = {"steps": whole_number("steps", steps, 1), "probes": whole_number("probes", probes, 1)}
    return estimate(_density, net, params, x, y, loss, batch_size, gauss_newton=gauss_newton, key=key, **options)


def _density(objective: Objective, *, gauss_newton: bool, key: jax.Array, steps: int, probes: int) -> Density:
    product, like = objective.product(gauss_newton=gauss_newton), objective.weights
    nodes, weights = lax.map(
        lambda key: quadrature(product, random_signs(key, like), min(steps, like.size)), jax.random.split(key, probes)
    )
    low, high = nodes.min(), nodes.max()
    width = jnp.maximum(high - low, jnp.abs(nodes).max() / 10) / 200
    width = jnp.where(width == 0, 1, width)
    grid = jnp.linspace(low - 5 * width, high + 5 * width, _GRID_POINTS, dtype=like.dtype)
    bumps = jnp.exp(-(((grid[None, None] - nodes[..., None]) / width) ** 2) / 2) / (width * math.sqrt(2 * math.pi))
    each = (weights[..., None] * bumps).sum(1)
    terms = {"standard_error": (each * width).std(0, ddof=1) / (width * math.sqrt(probes)), "width": width}
    about = claim("spectral_density", "Ghorbani, Krishnan, Xiao 2019")
    return Density(each.mean(0), grid, nodes, weights / probes, jnp.int32(0), terms, about)
