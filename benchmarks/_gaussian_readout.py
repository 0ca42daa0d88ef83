"""A PAC-Bayes certificate for one dense layer on fixed features, with a posterior whose weights are correlated.

The prior of the weights is N(0, I). It needs no scale, since scaling all logits changes no prediction. It is also the
same in every orthonormal basis, so the posterior may use the one that suits the data. Along the features' leading
principal directions it has a full covariance, across the classes too. Along all others it keeps the prior's variance.
"""

import itertools
import math
import zlib
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import log_ndtr

import jaxbounds as jb

CLASSES = 10
# These cost nothing in the bound, except that δ pays for keeping the best of up to TRIES runs of draws.
DIRECTIONS, ROUNDS, DRAWS, TRIES = 450, 9, 400, 1024
PAIRS = list(itertools.combinations(range(CLASSES), 2))


class Examples(NamedTuple):
    features: np.ndarray  # [n, size]
    leading: np.ndarray  # [n, directions]: the features along the directions whose variance the posterior changes
    rest: np.ndarray  # [n]: the variance of each logit that comes from all the others
    labels: np.ndarray


class Posterior(NamedTuple):
    mean: np.ndarray  # [size, classes]
    directions: np.ndarray  # [size, directions], orthonormal
    covariance: np.ndarray  # [classes, directions, classes, directions]


def certified_readout(train, test, *, delta, bits, mean=None):
    """The posterior's mean and its figures. `train` and `test` are (features, labels); `bits` pay for the features."""
    posterior = fit(*train, DIRECTIONS, ROUNDS, mean, report=lambda line: print(line, flush=True))
    rng, kl = np.random.default_rng(zlib.crc32(posterior.mean.tobytes())), divergence(posterior)
    error = sampled_error(posterior, *train, DRAWS, rng)
    return posterior.mean, {
        "kl": kl,
        "choice_bits": bits,
        "train_error": error,
        "test_error": sampled_error(posterior, *test, DRAWS, rng),
        "test_error_of_mean": float(((test[0] @ posterior.mean).argmax(1) != test[1]).mean()),
        "bound": certificate(error, kl, len(train[1]), DRAWS, delta=delta, bits=bits, tries=TRIES),
    }


def examples_of(features, labels, directions):
    leading = features @ directions
    whole, part = (np.einsum("nd,nd->n", each, each, dtype=np.float64) for each in (features, leading))
    return Examples(features, leading, np.maximum(0, whole - part), labels)


def divergence(posterior):
    """KL(posterior‖prior) in nats, in float64."""
    size = CLASSES * posterior.directions.shape[1]
    covariance = posterior.covariance.reshape(size, size).astype(np.float64)
    log_determinant = 2 * np.log(np.diag(np.linalg.cholesky(covariance))).sum()
    return float((posterior.mean.astype(np.float64) ** 2).sum() + np.trace(covariance) - size - log_determinant) / 2


def sampled_error(posterior, features, labels, draws, rng):
    """The share of wrong predictions, with `draws` independent draws of each example's logits. A tie is an error."""
    examples, n, wrong = examples_of(features, labels, posterior.directions), len(labels), 0
    leading = examples.leading
    covariances = examples.rest[:, None, None] * np.eye(CLASSES)
    for a, b in itertools.combinations_with_replacement(range(CLASSES), 2):
        covariances[:, a, b] += np.einsum("nd,nd->n", leading @ posterior.covariance[a, :, b].copy(), leading)
        covariances[:, b, a] = covariances[:, a, b]
    means, factors = features @ posterior.mean, np.linalg.cholesky(covariances)
    for rows in np.array_split(np.arange(n), math.ceil(n * draws / 100_000)):
        logits = means[rows, :, None] + factors[rows] @ rng.standard_normal((len(rows), CLASSES, draws))
        own = np.take_along_axis(logits, labels[rows, None, None], 1)
        wrong += np.count_nonzero((logits < own).sum(1) < CLASSES - 1)
    return wrong / (n * draws)


def certificate(error, kl, n, draws, *, delta, bits, tries):
    """Half of δ is for `tries` runs of draws, and half for the sample and `bits` of choices."""
    gibbs = jb.bounds.kl_upper(error, math.log(2 * tries / delta) / (n * draws))
    return float(jb.bounds.kl_upper(gibbs, (kl + bits * math.log(2) + math.log(4 * math.sqrt(n) / delta)) / n))


def fit(features, labels, size, rounds, mean=None, report=lambda line: None):
    """Minimises β·errors + KL, with β the bound's own rate of exchange. Given a mean, it fits only the covariance.

    Nothing here needs to be exact, since the certificate holds for any posterior.
    """
    n, given, some = len(labels), mean is not None, features[:20_000]
    mean = np.asarray(mean) if given else None
    basis = np.linalg.eigh((some.T @ some).astype(np.float64))[1][:, ::-1].astype(np.float32)
    size = min(size, len(basis))
    examples = examples_of(features, labels, directions := basis[:, :size].copy())
    members = [np.flatnonzero(labels == label) for label in range(CLASSES)]
    leading = [examples.leading[rows] for rows in members]
    identity = np.eye(CLASSES * size, dtype=np.float32)
    precision, beta = identity + _stiffness(leading, members, np.full((n, CLASSES), 0.1, np.float32)), 0.6
    coordinates = np.zeros((len(basis), CLASSES), np.float32)
    for number in range(rounds):
        factor = scipy.linalg.cholesky(precision, lower=True)
        inverse = np.tril(scipy.linalg.lapack.spotri(factor, lower=True)[0])
        covariance = (inverse + np.tril(inverse, -1).T).reshape(CLASSES, size, CLASSES, size)
        deviations = _deviations(leading, members, examples.rest, covariance)
        if not given:
            coordinates = _mean(basis, examples, coordinates, factor, deviations, beta)
            mean = basis @ coordinates
        error, scores, slopes = _smooth_error(features @ mean, labels, deviations)
        kl = divergence(posterior := Posterior(mean, directions, covariance))
        bound = float(jb.bounds.kl_upper(error / n, kl / n))
        report(f"round {number}: error about {error / n:.2%}, KL {kl:.0f}, bound about {bound:.2%}")
        if number < rounds - 1:
            beta = math.log(bound * (n - error) / (error * (1 - bound)))
            # The exact weight has `scores` for this blend, and makes the precision indefinite.
            weights = beta * slopes * np.maximum(0.15 + 0.5 * scores, -0.15) / deviations**2
            precision = (precision + identity + _stiffness(leading, members, weights.astype(np.float32))) / 2
    return posterior


def _stiffness(leading, members, weights):
    """Σ over examples and rival classes of weight · ccᵀ ⊗ φφᵀ, where c is the true class less the rival."""
    size = leading[0].shape[1]
    blocks = np.zeros((CLASSES, size, CLASSES, size), np.float32)
    for a, b in PAIRS:
        block = np.zeros((size, size), np.float32)
        for own, rival in ((a, b), (b, a)):
            weight = weights[members[own], rival]
            rows = leading[own][near := np.abs(weight) > 1e-4]
            block += (weight[near, None] * rows).T @ rows
        for i, j in itertools.product((a, b), repeat=2):
            blocks[i, :, j] += block if i == j else -block
    return blocks.reshape(CLASSES * size, -1)


def _deviations(leading, members, rest, covariance):
    """[n, classes]: the standard deviation of the true logit less each other one."""
    variances = np.repeat(2 * rest[:, None], CLASSES, 1)
    for a, b in PAIRS:
        block = covariance[a, :, a] + covariance[b, :, b] - covariance[a, :, b] - covariance[b, :, a]
        for own, rival in ((a, b), (b, a)):
            variances[members[own], rival] += np.einsum("nd,nd->n", leading[own] @ block, leading[own])
    # The true class has no variance against itself, and with no other directions nothing else would keep it from 0.
    return np.sqrt(np.maximum(variances, 1e-12))


def _smooth_error(logits, labels, deviations):
    """The expected errors if the rivals were independent, the margins in deviations, and the errors' fall with each."""
    own = np.arange(len(labels)), labels
    scores = (logits[own][:, None] - logits) / deviations
    scores[own] = 30
    logs = log_ndtr(scores)
    right = logs.sum(1, keepdims=True)
    return -np.expm1(right).sum(), scores, np.exp(right - logs - scores**2 / 2) / math.sqrt(2 * math.pi)


def _mean(basis, examples, start, factor, deviations, beta, evaluations=12):
    """L-BFGS on the mean's coordinates, with the posterior's precision as the preconditioner."""
    size, own = examples.leading.shape[1], (np.arange(len(examples.labels)), examples.labels)

    def preconditioned(array, trans):
        array = array.astype(np.float32).reshape(start.shape)
        head = scipy.linalg.solve_triangular(factor, array[:size].T.ravel(), trans, lower=True, check_finite=False)
        return np.concatenate([head.reshape(CLASSES, size).T, array[size:]])

    def objective(move):
        coordinates = start + preconditioned(move, "T")
        logits = examples.features @ (basis @ coordinates)
        error, _, slopes = _smooth_error(logits, examples.labels, deviations)
        slopes /= deviations
        slopes[own] = -slopes.sum(1)
        gradient = beta * (slopes.T.astype(np.float32) @ examples.features @ basis).T + coordinates
        return beta * error + (coordinates**2).sum() / 2, preconditioned(gradient, "N").ravel().astype(np.float64)

    options = {"maxfun": evaluations, "maxiter": evaluations}
    found = scipy.optimize.minimize(objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
    return start + preconditioned(found.x, "T")
