"""Carries a surrogate's certificate over to another network, by unlabelled inputs."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbounds.bounds._binomial import binomial_upper, mean_upper
from jaxbounds.bounds._on_the_host import fingerprint_of, host_bound
from jaxbounds.bounds._pac_bayes import fresh_key, posterior_arrays
from jaxbounds.extend import Bound, Claim, Net, checked_number, noisy_predictions, predictions, whole_number
from jaxbounds.margins import checked_examples, marks_of, shared_examples, unmasked, warn_of_copies

_ASSUMPTIONS = (
    "the certificate's own assumptions hold, and it pays for any choice among surrogates",
    "for sequences, the mask marks exactly the positions that have a label; with no mask, each has one",
    "the unlabelled inputs are independent draws from the test distribution",
    "they played no part in training either net, and at most chose among the stated number of candidates",
)


def disagreement(
    net: Net,
    params: Any,
    surrogate: Any,
    certificate: Bound,
    x: Any,
    *,
    delta: float = 0.05,
    surrogate_net: Net | None = None,
    candidates: int = 1,
    mask: Any = None,
    key: jax.Array | None = None,
) -> Bound:
    """Certifies your own, unchanged network, from the certificate of a surrogate that mostly predicts the same.

    Your network can be wrong only where the surrogate is, or where the two differ. So the bound is the certificate
    plus binomial_upper(differences, m, δ′) on m unlabelled inputs. A tie in either net is a difference. It runs on
    the host, outside `jit`. Mark: derived.

    Args:
      params: Your network's parameters.
      surrogate: The parameters that the certificate is about, such as `compress(...).params`; or for
        `bounds.pac_bayes` the posterior, from which each input then gets weights of its own.
      certificate: A `Bound` on the surrogate's test error.
      x: Inputs from the test distribution that played no part in training or choosing either net. The
        surrogate's training inputs are refused.
      delta: The probability with which the whole bound may fail. It must exceed the certificate's, and δ′ is the
        rest. So make the certificate with, say, `delta=0.025`.
      surrogate_net: The surrogate's net, if that is different.
      candidates: Among how many pairs of networks, or keys, you will choose by these inputs. A choice among
        surrogates must be paid for in their certificates too.
      mask: For sequences, true at exactly the positions whose label would not be −100. Without it a sequence differs
        if any position does, and each must have a position that counts. Positions that the model masks never count.
      key: Gives other draws from a posterior.

    Returns:
      A `Bound`. Its `empirical_risk` is the certificate's plus the share of differences.
    """
    spare = checked_number("delta", delta, "(0, 1)") - _certified_delta(certificate)
    if spare <= 1e-6 * delta:
        raise ValueError(
            f"the certificate has used a delta of {delta - spare:.3g}, which leaves nothing of delta={delta:g}. "
            f"Make the certificate with delta={delta / 2:g}."
        )
    log_delta, other_net = math.log(spare / whole_number("candidates", candidates, 1)), surrogate_net or net
    is_posterior = isinstance(surrogate, Mapping) and set(surrogate) == {"mean", "scale"} and "kl" in certificate.terms
    if "kl" in certificate.terms and not is_posterior:
        raise ValueError("a PAC-Bayes certificate is about the posterior, not its mean; pass that as the surrogate")
    ours, status = predictions(net, params, x)
    theirs, their_status = predictions(other_net, surrogate["mean"] if is_posterior else surrogate, x)
    if isinstance(ours, jax.core.Tracer) or isinstance(theirs, jax.core.Tracer):
        raise ValueError("differences are counted on the host; call this outside jit, vmap and grad")
    if np.asarray(certificate.fingerprint) != fingerprint_of(
        other_net, [surrogate[k] for k in ("mean", "scale")] if is_posterior else [surrogate]
    ):
        raise ValueError(
            "the certificate is about other weights or another net than the surrogate. Pass what was certified: "
            "for a compression, the decoded parameters; and its net as surrogate_net, if that differs."
        )
    if ours.shape != theirs.shape:
        raise ValueError(f"the nets predict arrays of shapes {ours.shape} and {theirs.shape}, which do not compare")
    marks = marks_of(checked_examples(other_net, x))
    if certificate._trained_on is not None and shared_examples(certificate._trained_on, marks):
        raise ValueError(
            "x holds inputs on which the surrogate was certified, where two nets agree more often than on new ones. "
            "Pass inputs that neither net was trained on; they need no labels."
        )
    warn_of_copies(marks)
    if is_posterior:
        means, scales = posterior_arrays(other_net, surrogate)
        key, rows = fresh_key([*scales, *means], key), np.arange(len(ours))[:, None]
        theirs = noisy_predictions(other_net, surrogate["mean"], surrogate["scale"], x, rows, key)[:, 0]  # type: ignore[assignment]
    differs = (np.asarray(ours) != np.asarray(theirs)) | (np.asarray(ours) < 0)
    share, limit, m = _differences(differs, mask, unmasked(other_net, x), log_delta)
    claim = Claim("bounds.disagreement", "after Bazinet et al. 2026", "derived", _ASSUMPTIONS)
    terms = {"delta": float(delta), "certificate": float(certificate.value), "differences": share, "inputs": m}
    risk, total = float(certificate.empirical_risk) + share, math.nextafter(float(certificate.value) + limit, math.inf)
    return host_bound(
        net, [params], claim, risk, total, int(status) | int(their_status) | int(certificate.status), terms
    )


def _certified_delta(certificate: Any) -> float:
    if not isinstance(certificate, Bound) or np.ndim(certificate.value) or "delta" not in certificate.terms:
        raise ValueError("certificate must be one checkpoint's Bound with the term delta, as bounds.compression gives")
    if "highest_loss" in certificate.terms:
        raise ValueError("the certificate bounds a loss, but only one on the error carries over")
    # It was rounded to float32, perhaps down.
    return float(certificate.terms["delta"]) * (1 + 1e-7)


def _differences(differs: np.ndarray, mask: Any, shown: Any, log_delta: float) -> tuple[float, float, int]:
    """Their mean share, its upper limit, and the number of independent draws."""
    shown = np.ones_like(differs) if shown is None else shown.reshape(differs.shape)
    if mask is None:
        count, m = (int(flags.reshape(len(flags), -1).any(1).sum()) for flags in (differs & shown, shown))
        return count / max(m, 1), binomial_upper(count, m, log_delta=log_delta) if m else 1.0, m
    if (
        np.shape(mask) != differs.shape
        or differs.ndim < 2
        or not np.isin(mask, (0, 1)).all()
        or not np.any(mask * shown)
    ):
        raise ValueError(f"mask is for sequences: booleans of shape {differs.shape}, of which some are true")
    counted = (np.asarray(mask, bool) & shown).reshape(len(differs), -1)
    shares = (differs.reshape(counted.shape) & counted).sum(1)[counted.any(1)] / counted.sum(1)[counted.any(1)]
    share = float(shares.mean())
    return share, mean_upper(share, -log_delta / len(shares)), len(shares)
