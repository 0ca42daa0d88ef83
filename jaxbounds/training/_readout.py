"""Fits the correlated posterior of a last dense layer. It need not be exact: the bound holds for any posterior.

It minimises β·errors + KL, where β is the bound's own rate of exchange, by turns in the mean and in the covariance.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxbounds.bounds import kl_upper

ROUNDS = 9
# The side of the covariance, which is shared among the classes.
_MOST_CORRELATED = 4500
_EVALUATIONS = 12
# The features are scaled to this root mean square length, which suits the first round and changes no prediction.
_LENGTH = 1.7


class _Examples(NamedTuple):
    """`leading` holds each class's features along the directions, and `rest` the variance from all the others."""

    features: np.ndarray
    labels: np.ndarray
    directions: np.ndarray
    members: Sequence[np.ndarray]
    leading: Sequence[np.ndarray]
    rest: np.ndarray


def constant_for(features: np.ndarray) -> int:
    """The power of two for the constant feature: about a quarter of the others' length."""
    return round(math.log2(_length(features) / 4))


def _length(features: np.ndarray) -> float:
    return math.sqrt(np.einsum("nd,nd->", features, features, dtype=np.float64) / len(features)) or 1.0


def fit_readout(
    features: np.ndarray, labels: np.ndarray, classes: int, mean: np.ndarray | None, advance: Callable[[int], None]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the directions and the factor. Given a mean, it fits only the covariance."""
    from scipy import linalg

    examples = _prepared(features, labels, classes)
    (n, size), count, is_given = features.shape, examples.directions.shape[1], mean is not None
    mean = np.zeros((size, classes), np.float32) if mean is None else mean.astype(np.float32)
    identity = np.eye(classes * count, dtype=np.float32)
    precision, beta = identity + _stiffness(examples, np.full((n, classes), 1 / classes, np.float32)), 0.6
    for number in range(ROUNDS):
        root = _root(precision)
        inverse = np.tril(linalg.lapack.spotri(root, lower=True)[0])
        covariance = inverse + np.tril(inverse, -1).T
        deviations = _deviations(examples, covariance.reshape(classes, count, classes, count))
        mean = mean if is_given else _moved(examples, mean, root, deviations, beta)
        advance(1)
        if number == ROUNDS - 1:
            break
        errors, scores, slopes = _smooth_errors(examples.features @ mean, labels, deviations)
        kl = (np.square(mean).sum() + np.trace(covariance) - len(root)) / 2 + np.log(np.diag(root)).sum()
        risk = float(np.clip(errors / n, 1 / n, 1 - 2 / n))
        bound = min(kl_upper(risk, (max(float(kl), 0) + math.log(n)) / n), 1 - 1 / n)
        beta = math.log(bound * (1 - risk) / (risk * (1 - bound)))
        # The exact weight has `scores` for this blend, and makes the precision indefinite.
        weights = beta * slopes * np.maximum(0.15 + 0.5 * scores, -0.15) / deviations**2
        precision = (precision + identity + _stiffness(examples, weights.astype(np.float32))) / 2
    return mean, examples.directions, _root(covariance.astype(np.float64)).astype(np.float32)


def _root(matrix: np.ndarray) -> np.ndarray:
    """The Cholesky factor, of the matrix with a larger diagonal if need be."""
    from scipy import linalg

    for share in (0, *np.geomspace(1e-6, 1e3, 10)):
        try:
            return linalg.cholesky(matrix + np.diag(float(share) * abs(np.diag(matrix))), lower=True)
        except linalg.LinAlgError:
            continue
    raise ValueError("the posterior could not be fitted, since its covariance is not positive")


def _prepared(features: np.ndarray, labels: np.ndarray, classes: int) -> _Examples:
    features = (features / _length(features) * _LENGTH).astype(np.float32, copy=False)
    directions = _principal(features[:: math.ceil(len(features) / 20_000)], max(1, _MOST_CORRELATED // classes))
    leading, members = features @ directions, [np.flatnonzero(labels == label) for label in range(classes)]
    whole, part = (np.einsum("nd,nd->n", each, each, dtype=np.float64) for each in (features, leading))
    return _Examples(features, labels, directions, members, [leading[m] for m in members], np.maximum(0, whole - part))


def _principal(rows: np.ndarray, count: int) -> np.ndarray:
    """About the leading principal directions, by subspace iteration."""
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], min(*rows.shape, count + count // 2)), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    along = (rows @ basis).astype(np.float64)
    return basis @ np.linalg.eigh(along.T @ along)[1][:, ::-1][:, :count].astype(np.float32)


def _stiffness(examples: _Examples, weights: np.ndarray) -> np.ndarray:
    """Σ over examples and rival classes of weight · ccᵀ ⊗ φφᵀ, where c is the true class less the rival."""
    classes, count = len(examples.members), examples.directions.shape[1]
    blocks = np.zeros((classes, count, classes, count), np.float32)
    for own, rival in itertools.permutations(range(classes), 2):
        weight = weights[examples.members[own], rival]
        rows = examples.leading[own][near := np.abs(weight) > 1e-4]
        block = (weight[near, None] * rows).T @ rows
        for i, j in itertools.product((own, rival), repeat=2) if len(rows) else ():
            blocks[i, :, j] += block if i == j else -block
    return blocks.reshape(classes * count, -1)


def _deviations(examples: _Examples, covariance: np.ndarray) -> np.ndarray:
    """[n, classes]: the standard deviation of the true logit less each other one."""
    variances, each = np.repeat(2 * examples.rest[:, None], len(covariance), 1), np.arange(len(covariance))
    for own, (members, rows) in enumerate(zip(examples.members, examples.leading, strict=True)):
        blocks = covariance[own, :, own] + covariance[each, :, each] - 2 * covariance[:, :, own]
        variances[members] += np.einsum("cnd,nd->nc", rows @ blocks, rows)
    # The true class has no variance against itself, and with no other directions nothing else would keep it from 0.
    return np.sqrt(np.maximum(variances, 1e-12))


def _smooth_errors(logits: np.ndarray, labels: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, ...]:
    """The expected errors if the rivals were independent, the margins in deviations, and the errors' fall with each."""
    from scipy.special import log_ndtr

    own = np.arange(len(labels)), labels
    scores = (logits[own][:, None] - logits) / deviations
    scores[own] = 30
    logs = log_ndtr(scores)
    right = logs.sum(1, keepdims=True)
    return -np.expm1(right).sum(), scores, np.exp(right - logs - scores**2 / 2) / math.sqrt(2 * math.pi)


def _moved(examples: _Examples, start: np.ndarray, root: np.ndarray, deviations: np.ndarray, beta: float) -> np.ndarray:
    """L-BFGS on the mean, with the posterior's precision as the preconditioner."""
    from scipy import linalg, optimize

    directions, own = examples.directions, (np.arange(len(examples.labels)), examples.labels)
    # With no margin, nearly every draw is wrong among many classes, and that error has next to no slope.
    is_lost = not start.any() and start.shape[1] > 10

    def preconditioned(array: np.ndarray, trans: str) -> np.ndarray:
        array = array.astype(np.float32).reshape(start.shape)
        along = (directions.T @ array).T
        solved = linalg.solve_triangular(root, along.ravel(), trans, lower=True, check_finite=False)
        return array + directions @ (solved.reshape(along.shape) - along).T

    def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
        mean = start + preconditioned(move, "T")
        errors, scores, slopes = _smooth_errors(examples.features @ mean, examples.labels, deviations)
        if is_lost:
            errors, slopes = np.square(np.maximum(3 - scores, 0)).sum() / 2, np.maximum(3 - scores, 0)
            errors, slopes = errors / start.shape[1], slopes / start.shape[1]
        slopes /= deviations
        slopes[own] = -slopes.sum(1)
        gradient = beta * (slopes.T.astype(np.float32) @ examples.features).T + mean
        return beta * errors + np.square(mean).sum() / 2, preconditioned(gradient, "N").ravel().astype(np.float64)

    options = {"maxfun": _EVALUATIONS, "maxiter": _EVALUATIONS}
    found = optimize.minimize(objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
    return start + preconditioned(found.x, "T")
