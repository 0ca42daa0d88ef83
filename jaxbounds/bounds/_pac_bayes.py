"""The PAC-Bayes bound of a network whose weights are drawn from a Gaussian."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbounds._base import UnsupportedError, listed
from jaxbounds.bounds._binomial import mean_upper
from jaxbounds.bounds._compression import checked_choices
from jaxbounds.bounds._correlated import (
    checked_posterior,
    divergence,
    features_of,
    head_of,
    is_correlated,
    sampled_error,
    with_constant,
)
from jaxbounds.bounds._on_the_host import host_bound
from jaxbounds.extend import (
    Bound,
    Claim,
    Net,
    Status,
    Weights,
    checked_number,
    class_labels,
    count_errors,
    formula,
    require_unseen,
    whole_number,
)
from jaxbounds.margins import IGNORED, over_draws
from jaxbounds.network import tree_of

_CLAIM = Claim(
    "bounds.pac_bayes",
    "Seeger 2002; Maurer 2004; Langford, Caruana 2002",
    "restated",
    (
        "the network in use draws fresh weights from the posterior for each prediction, and keeps them in float32",
        "the examples are independent draws from the test distribution, and none of them shaped the reference",
        "the architecture, its constants, the preprocessing, the reference and any prior_scale that was given are one "
        "of the stated number of candidates",
        "this posterior, key and number of draws are one of the stated number of attempts",
    ),
)
# The prior's scales are powers of this.
_LOG_STEP = math.log(2) / 4
_SMALLEST_SCALE = 1e-30
# A correlated posterior is drawn so often that this many cost next to nothing.
_FREE_ATTEMPTS = 1024


def pac_bayes(
    net: Net,
    posterior: Mapping[str, Any],
    x: Any,
    y: Any,
    *,
    delta: float = 0.05,
    reference: Any = None,
    prior_scale: float | None = None,
    candidates: int = 1,
    attempts: int = 1,
    draws: int = 20_000,
    examples_per_draw: int = 16,
    key: jax.Array | None = None,
    trust_constants: bool = False,
    trust_reference: bool = False,
) -> Bound:
    """Bounds the test error of a stochastic network, which draws its weights from a Gaussian for each prediction.

    The bound is kl_upper(q, (KL + choices + ln(4√n/δ))/n), where KL is the posterior's divergence from the prior.
    q is an upper limit of the stochastic network's training error, from random draws; each step has half of δ. It
    runs on the host, outside `jit`. `training.train_posterior` finds a posterior. Mark: restated.

    Args:
      net: The result of `trace`. Batch statistics and other module state must be inside its parameters.
      posterior: `{"mean": params, "scale": params}`, with each weight's mean and standard deviation. A weight with
        a scale of 0 must equal the reference. Or the `posterior` of `training.certify(method="pac_bayes")`: the
        reference then holds the frozen weights, and `prior_scale`, `draws` and `examples_per_draw` are not used.
      x: The training inputs, without any that the reference was trained on.
      y: Their labels.
      delta: The probability, over the sample and the draws, with which the bound may fail.
      reference: The prior's mean: None for zero, or a tree that is initial, pretrained, or trained on other examples.
      prior_scale: The prior's standard deviation, fixed beforehand. By default each leaf gets its best power of
        2^{1/4}, and that choice is paid for.
      candidates: As for `bounds.compression`: the architectures, references and prior scales to choose among.
      attempts: How many calls, with other posteriors, keys or draws, you will choose among by their results.
      draws: How many times the weights are drawn. 20,000 add about 0.7 points to an error of 15%.
      examples_per_draw: On how many random examples each draw is tried.
      key: Gives other draws. They follow from it and a hash of the posterior, so that a check repeats them.
      trust_constants: As for `bounds.compression`.
      trust_reference: Likewise, for a reference that equals the posterior's mean.

    Returns:
      A `Bound` whose terms hold `kl` and `choices`, in nats, and `training_error_limit`, which is q.

    References:
      Maurer, A note on the PAC-Bayesian theorem, 2004. Langford, Caruana, (Not) bounding the true error, 2002.
    """
    choices = checked_choices(net, delta, candidates, trust_constants) * math.log(2)
    attempts, draws = whole_number("attempts", attempts, 1), whole_number("draws", draws, 1)
    size = draws, whole_number("examples_per_draw", examples_per_draw, 1)
    prior_scale = None if prior_scale is None else checked_number("prior_scale", prior_scale, "(0, inf)")
    if isinstance(reference, str):
        raise ValueError(f"for pac_bayes, reference must be None or a parameter tree, not {reference!r}")
    if is_correlated(posterior):
        return _of_last_layer(net, posterior, x, y, delta, reference, choices, attempts, key, trust_constants)
    means, scales = posterior_arrays(net, posterior)
    trees = posterior["mean"], posterior["scale"]
    centres = [0 * mean for mean in means] if reference is None else _arrays(net, reference)
    labels = class_labels(net, x, y)
    counted = np.flatnonzero((labels != IGNORED).reshape(len(labels), -1).any(1))
    n, status = len(counted), count_errors(net, posterior["mean"], x, y).status
    status |= 0 if all(np.isfinite(a).all() for a in (*means, *scales, *centres)) else Status.NONFINITE_WEIGHTS
    if status:
        return host_bound(net, trees, _CLAIM, math.nan, math.nan, status, {"delta": float(delta), "kl": math.nan})
    parts = [_divergence(*leaf, prior_scale) for leaf in zip(means, scales, centres, strict=True)]
    kl, choices = math.fsum(part[0] for part in parts), choices + math.fsum(part[1] for part in parts)

    for_rows, for_weights = jax.random.split(fresh_key([*means, *scales], key))
    rows = counted[np.random.default_rng(np.asarray(jax.random.bits(for_rows, (4,)))).integers(n, size=size)]

    def errors(found: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found, wanted = (each.reshape(*rows.shape, -1) for each in (found, labels[rows]))
        return (((found != wanted) & (wanted != IGNORED)).sum(2) / (wanted != IGNORED).sum(2)).mean(1)

    risk = float(over_draws(net, posterior["mean"], posterior["scale"], x, rows, for_weights, errors).mean())
    bound = _certificate(net, trees, x, n, (risk, draws, attempts), kl, choices, delta)
    if not trust_reference:
        require_unseen(net, posterior["mean"], reference, bound, x, y)
    return bound


def _certificate(net: Net, trees: Any, x: Any, n: int, sampled: Any, kl: float, choices: float, delta: float) -> Bound:
    """`sampled` holds the share of errors, the number of draws behind it, and the attempts."""
    if n < 8:
        raise ValueError(f"the PAC-Bayes theorem needs at least 8 examples, not {n}")
    risk, draws, attempts = sampled
    training = mean_upper(risk, math.log(2 * attempts / delta) / draws)
    limit = mean_upper(training, (kl + choices + math.log(4 * math.sqrt(n) / delta)) / n)
    terms = {"delta": float(delta), "kl": kl, "choices": choices, "training_error_limit": training}
    return host_bound(net, trees, _CLAIM, risk, limit, 0, terms | {"draws": draws, "examples": n}, trained_on=x)


def require_vouched_encoder(net: Net, trust_constants: bool) -> None:
    head = head_of(net)
    own = head.kernel.leaves | (head.bias.leaves if head.bias else frozenset())
    if (frozen := [path for path in net._graph.layout.used if path not in own]) and not trust_constants:
        raise UnsupportedError(
            f"the bound pays for the last layer alone, and not for {listed(frozen)}. If those were fixed without "
            "looking at the training data, as pretrained weights are, say so with trust_constants=True."
        )


def _of_last_layer(
    net: Net,
    given: Any,
    x: Any,
    y: Any,
    delta: float,
    reference: Any,
    choices: float,
    attempts: int,
    key: jax.Array | None,
    trust_constants: bool,
) -> Bound:
    posterior, labels = checked_posterior(net, given), class_labels(net, x, y)
    require_vouched_encoder(net, trust_constants)
    if reference is None and len(net.layer_names) > 1:
        raise ValueError("the layers before the last need their weights: pass the reference that certify gave")
    frozen = tree_of(net, {}) if reference is None else reference
    # It runs the model itself too, to check the graph.
    status = count_errors(net, frozen, x, y).status
    if status:
        return host_bound(net, [frozen], _CLAIM, math.nan, math.nan, status, {"delta": float(delta), "kl": math.nan})
    features = with_constant(net, features_of(net, frozen, x), posterior.constant)
    salt = b"" if key is None else np.asarray(jax.random.bits(key, (4,))).tobytes()
    sampled = *sampled_error(posterior, features, labels, salt), max(attempts, _FREE_ATTEMPTS)
    choices += 0 if head_of(net).bias is None else _nats_of_power(posterior.constant)
    return _certificate(net, [frozen], x, len(labels), sampled, divergence(posterior), choices, delta)


def _nats_of_power(j: int) -> float:
    """The shares 1/(1.5·(|j| + 1)·(|j| + 2)) of all whole j add up to 1."""
    return math.log(1.5 * (abs(j) + 1) * (abs(j) + 2))


@formula(mask_arrays=False)
def _read(weights: Weights) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(weights.params) if isinstance(leaf, jax.Array)]


def _arrays(net: Net, tree: Any) -> list[np.ndarray]:
    """The leaves in the net's own order, with zeros for those that it does not read."""
    leaves = _read(net, tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ValueError("a posterior is checked on the host; call this outside jit, vmap and grad")
    is_key = [jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
    return [np.asarray(jax.random.key_data(a) if k else a) for a, k in zip(leaves, is_key, strict=True)]


def posterior_arrays(net: Net, posterior: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    if not isinstance(posterior, Mapping) or set(posterior) != {"mean", "scale"}:
        raise ValueError('a posterior must be {"mean": params, "scale": params}, as training.train_posterior gives it')
    means, scales = _arrays(net, posterior["mean"]), _arrays(net, posterior["scale"])
    # Only floats are drawn.
    drawn = [jnp.issubdtype(mean.dtype, jnp.floating) for mean in means]
    scales = [scale.astype(np.float64) * is_drawn for scale, is_drawn in zip(scales, drawn, strict=True)]
    # Noise below float32's normal range would be paid for, but flushed to 0 in the draws.
    if any(((scale < _SMALLEST_SCALE) & (scale != 0)).any() for scale in scales):
        raise ValueError(f"each of the posterior's scales must be 0, or at least {_SMALLEST_SCALE:g}")
    return means, scales


def fresh_key(arrays: Sequence[np.ndarray], key: jax.Array | None) -> jax.Array:
    """A key that nobody can know before the arrays are fixed, and so one that training never used."""
    arrays = arrays if key is None else [*arrays, np.asarray(jax.random.bits(key, (4,)))]
    digest = hashlib.sha256(b"".join(array.astype("<f8").tobytes() for array in arrays)).digest()
    return jax.random.wrap_key_data(jnp.asarray(np.frombuffer(digest[:8], "<u4")), impl="threefry2x32")


def _divergence(mean: np.ndarray, scale: np.ndarray, centre: np.ndarray, prior: float | None) -> tuple[float, float]:
    """One leaf's KL, and the nats that name its prior. A leaf that stays at the reference has a prior of scale 0."""
    offset = mean.astype(np.float64) - centre.astype(np.float64)
    flag = math.log(2) if mean.size else 0.0
    if not scale.any() and not offset.any():
        return 0.0, flag
    if not scale.all():
        raise ValueError(
            f"a leaf of shape {mean.shape} has a scale of 0 somewhere, which makes its divergence infinite. Give "
            "each of its weights a positive scale, or leave the whole leaf at the reference, as for batch statistics."
        )
    squares, logs = float(np.sum(offset**2 + scale**2)), float(np.log(scale).sum())

    def kl(log_prior: float) -> float:
        parts = mean.size * (log_prior - 0.5), -logs, squares * math.exp(-2 * log_prior) / 2
        return math.fsum(parts) + 1e-12 * sum(map(abs, parts))

    if prior is not None:
        return kl(math.log(prior)), flag
    best = round(math.log(squares / mean.size) / 2 / _LOG_STEP)
    costs = ((kl(j * _LOG_STEP), flag + _nats_of_power(j)) for j in range(best - 2, best + 3))
    return min(costs, key=sum)
