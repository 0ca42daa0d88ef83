"""The PAC-Bayes bound of a last dense layer whose weights are correlated.

The weights' prior is N(0, I). It needs no scale, since scaling all logits changes no prediction, and it is the same in
every orthonormal basis. Along some directions of the features the posterior has a full covariance, across the classes
too. Along all others it keeps the prior's variance. A bias is the weight of a constant feature.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbounds._base import Folded, Params, UnsupportedError, even_size, filtered_jit, fold
from jaxbounds.margins import checked_examples, largest_chunk
from jaxbounds.network import Examples, GraphLayer, Leaves, Net, leaves_of

VERSION = 1
# Each example's logits are drawn this often, unless that makes more numbers than this in all.
_DRAWS, _MOST_NUMBERS = 400, 2.4e8
_CHUNK_ENTRIES = 2**22


class Correlated(NamedTuple):
    """A posterior. A net with one logit has two classes here, and its logit is the second less the first.

    Attributes:
      mean: [features, classes], with a last row for the constant feature if the layer has a bias.
      directions: [features, r]. They are made orthonormal, in this order.
      factor: The lower triangular root of the covariance along those, [classes·r, classes·r].
      constant: The constant feature is 2 to this power.
    """

    mean: np.ndarray
    directions: np.ndarray
    factor: np.ndarray
    constant: Any
    version: Any = VERSION


def is_correlated(posterior: Any) -> bool:
    return isinstance(posterior, Mapping) and "directions" in posterior


def head_of(net: Net) -> GraphLayer:
    """The last layer, if it gives the logits from one vector that its own weights have no part in."""
    graph = net._graph
    head = None if graph.last_step.layer is None else graph.layers[graph.last_step.layer]
    if head is None or head.operator.kind != "dense" or head.positions > 1:
        raise UnsupportedError(
            "a correlated posterior needs a net that ends in a dense layer, with one label an example"
        )
    own = {head.kernel, head.bias}
    shared = {path for value in graph.weight_values if value not in own for path in value.leaves}
    if any(value and value.leaves & shared for value in own) or sum(layer.kernel in own for layer in graph.layers) > 1:
        raise UnsupportedError(f"the last layer, '{head.name}', shares its weights with the features that it reads")
    return head


@filtered_jit
def _read_by_head(net: Net, leaves: Leaves, x: Examples) -> jax.Array:
    graph, weights = net._graph, net._graph.compute_weights(leaves)
    return jax.vmap(lambda example: graph.activations(weights, example)[graph.last_step.layer][0].ravel())(x)  # type: ignore[index]


def features_of(net: Net, params: Params, x: Any) -> np.ndarray:
    """What the last layer reads, as rows."""
    x, leaves = checked_examples(net, x), jax.device_put(leaves_of(net, params))
    size = even_size(len(x), largest_chunk(net, None))
    return fold(lambda chunk, _: Folded(_read_by_head(net, leaves, chunk)), x, size, traced=False).rows


def with_constant(net: Net, features: np.ndarray, power: Any) -> np.ndarray:
    if head_of(net).bias is None:
        return features
    return np.concatenate([features, np.full((len(features), 1), 2.0 ** int(power), features.dtype)], 1)


def checked_posterior(net: Net, given: Mapping[str, Any]) -> Correlated:
    """In float64, with orthonormal directions."""
    if set(given) != set(Correlated._fields) or given["version"] != VERSION:
        raise ValueError(f"a correlated posterior of version {VERSION} has the arrays {', '.join(Correlated._fields)}")
    head, (mean, directions, factor) = head_of(net), (np.asarray(given[n], np.float64) for n in Correlated._fields[:3])
    size, classes, count = head.fan_in + (head.bias is not None), max(2, head.outputs), directions.shape[-1]
    shapes = (size, classes), (size, min(size, count)), (classes * count,) * 2
    if (mean.shape, directions.shape, factor.shape) != shapes:
        raise ValueError(
            f"the posterior does not fit layer '{head.name}': its mean, directions and factor need {shapes}"
        )
    if not all(np.isfinite(part).all() for part in (mean, directions, factor)) or not np.diag(factor).all():
        raise ValueError("the posterior must be finite, and its factor must have no zero on its diagonal")
    basis, triangle = np.linalg.qr(directions)
    return Correlated(mean, basis * np.where(np.diag(triangle) < 0, -1, 1), np.tril(factor), int(given["constant"]))


def divergence(posterior: Correlated) -> float:
    """KL(posterior‖prior) in nats, rounded up."""
    squares = (float(np.square(part, dtype=np.float64).sum()) / 2 for part in (posterior.mean, posterior.factor))
    parts = *squares, -len(posterior.factor) / 2, -float(np.log(abs(np.diag(posterior.factor)), dtype=np.float64).sum())
    return math.fsum(parts) + 1e-12 * sum(map(abs, parts))


def sampled_error(posterior: Correlated, features: np.ndarray, labels: np.ndarray, salt: bytes) -> tuple[float, int]:
    """The share of wrong predictions and their number, from independent draws of each example's logits.

    Nobody can know the draws before the posterior is fixed. A tie, or a logit that is no number, is an error.
    """
    (mean, directions, factor), n = posterior[:3], len(labels)
    classes, count, wrong = mean.shape[1], directions.shape[1], 0
    digest = hashlib.sha256(mean.tobytes() + np.diag(factor).tobytes() + factor.sum(1).tobytes() + salt).digest()
    rng, draws = np.random.default_rng(list(digest)), int(np.clip(_MOST_NUMBERS / (n * classes), 1, _DRAWS))
    covariance = (factor @ factor.T).reshape(classes, count, -1)
    for rows in np.array_split(np.arange(n), math.ceil(n * classes * max(draws, count, classes) / _CHUNK_ENTRIES)):
        whole = features[rows].astype(np.float64)
        leading, spread = whole @ directions, np.zeros((len(rows), classes, classes))
        for own in range(classes):
            with_earlier = (leading @ covariance[own, :, : (own + 1) * count]).reshape(len(rows), own + 1, count)
            spread[:, own, : own + 1] = np.einsum("ncr,nr->nc", with_earlier, leading)
        lengths = np.square(whole).sum(1)
        # The last term is below float64's rounding of the others, and keeps the factorization from failing.
        rest = np.maximum(lengths - np.square(leading).sum(1), 0) + 1e-13 * lengths + 1e-300
        roots = np.linalg.cholesky(spread + rest[:, None, None] * np.eye(classes))
        logits = (whole @ mean)[:, :, None] + roots @ rng.standard_normal((len(rows), classes, draws))
        is_right = (logits < np.take_along_axis(logits, labels[rows, None, None], 1)).sum(1) == classes - 1
        wrong += is_right.size - np.count_nonzero(is_right[lengths > 0])
    return wrong / (n * draws), n * draws
