"""The Occam bound of a network that is given as bytes."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxbounds._codec import decode
from jaxbounds.bounds._binomial import binomial_upper, mean_upper
from jaxbounds.bounds._on_the_host import host_bound
from jaxbounds.extend import (
    Bound,
    Claim,
    Net,
    checked_number,
    checked_range,
    count_errors,
    require_no_hidden_weights,
    require_unseen,
    whole_number,
)

_CLAIM = Claim(
    "bounds.compression",
    "Langford 2005, the Occam's razor bound",
    "restated",
    (
        "the network in use is the decoded one, not the one that was compressed",
        "the examples are independent draws from the test distribution, not augmented copies",
        "the architecture, its constants, the preprocessing and the reference are one of the stated number of "
        "candidates, which were fixed before the data was seen",
    ),
)


def compression(
    net: Net,
    data: bytes,
    x: Any,
    y: Any,
    *,
    delta: float = 0.05,
    reference: Any = None,
    candidates: int = 1,
    trust_constants: bool = False,
    trust_reference: bool = False,
    batch_size: int | None = None,
    loss: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    loss_range: tuple[float, float] | None = None,
) -> Bound:
    """Bounds the test error of a compressed network by the length of its bytes.

    The decoded network's test error ≤ binomial_upper(its training errors, n, δ·2^−bits), with probability 1 − δ.

    Here bits = 8·len(data) + ⌈log₂ candidates⌉. The format is prefix-free, so the bound holds for all byte strings at
    once, however they were found. This function decodes the bytes and counts the errors itself; a tie between logits
    is an error. It holds for any network, and runs on the host, outside `jit`.

    Args:
      net: The result of `trace`. Batch statistics and other module state must be inside its parameters.
      data: The bytes, from `compression.compress` or `compression.encode`.
      x: The training inputs.
      y: Their labels.
      delta: The probability, over the draw of the sample, with which the bound may fail.
      reference: The tree that the bytes were written against, such as the initial parameters. It is not paid for, so
        it must not depend on the data.
      candidates: The number of all architectures that could have been chosen, times that of the references' seeds.
        The default says that there was no choice. With no reference, seeds and training options cost nothing.
      trust_constants: Vouches that the frozen layers and the arrays that the model closes over do not depend on the
        data. Without it, a net that has any is refused.
      trust_reference: Vouches that a reference which equals the decoded weights never saw this data, as pretrained
        weights may not have. Without it, such a reference is refused if it clearly beats every constant prediction.
      batch_size: As for `observe`.
      loss: For regression, as for `observe`. The bound is then on its mean. For regression and for sequences, whose
        losses are not just 0 or 1, `kl_upper` takes the place of `binomial_upper`.
      loss_range: The lowest and the highest that any loss can be, fixed beforehand. A loss outside it is flagged.

    Returns:
      A `Bound` whose `terms` hold `bits`, which is `code_bits` + `choice_bits`, and the count of `errors`.

    Examples:
      >>> import jax.numpy as jnp, jaxbounds as jb
      >>> params, x = {"w": jnp.eye(2)}, jnp.tile(jnp.eye(2), (500, 1))
      >>> net = jb.trace(lambda p, x: x @ p["w"], params, x)
      >>> bound = jb.bounds.compression(net, jb.compression.encode(net, params, step=1), x, x.argmax(1))
      >>> print(bound.terms["bits"], f"{bound.value:.4f}")
      24 0.0194

    References:
      Langford, Tutorial on practical prediction theory for classification, 2005.
      Lotfi et al., PAC-Bayes compression bounds so tight that they can explain generalization, 2022.
    """
    choice_bits = checked_choices(net, delta, candidates, trust_constants)
    decoded, code_bits = decode(net, data, reference=reference), 8 * len(bytes(data))
    errors, n, status = count_errors(net, decoded, x, y, batch_size=batch_size, loss=loss, loss_range=loss_range)
    low, high = (0, 1) if loss_range is None else checked_range(loss_range)
    shares = (math.nan,) * 2 if status else (errors / n, occam_limit(errors, n, code_bits + choice_bits, delta))
    risk, limit = (low + (high - low) * share for share in shares)
    counts = {"bits": code_bits + choice_bits, "code_bits": code_bits, "choice_bits": choice_bits, "errors": errors}
    of_loss = {} if loss_range is None else {"highest_loss": high}
    terms = {"delta": float(delta), **counts, "examples": n, **of_loss}
    bound = host_bound(net, [decoded], _CLAIM, risk, limit, status, terms, high, trained_on=x)
    if not trust_reference:
        require_unseen(net, decoded, reference, bound, x, y, loss=loss, loss_range=loss_range)
    return bound


def checked_choices(net: Net, delta: float, candidates: int, trust_constants: bool) -> int:
    """Checks all that a certificate takes for granted, and returns the bits that name one of the candidates."""
    checked_number("delta", delta, "(0, 1)")
    require_no_hidden_weights(net, trust_constants=trust_constants)
    return (whole_number("candidates", candidates, 1) - 1).bit_length()


def occam_limit(errors: float, n: int, bits: float, delta: float) -> float:
    """`errors` is an `int` where each loss is 0 or 1, and otherwise a sum of losses from 0 to 1."""
    log_delta = math.log(delta) - bits * math.log(2)
    if isinstance(errors, int):
        return binomial_upper(errors, n, log_delta=log_delta)
    return mean_upper(errors / n, -log_delta / n)
