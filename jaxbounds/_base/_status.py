"""Flags for bad values, which cannot raise under `jit`."""

import enum

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbounds._base._host import jit_in_jax, xp


class Status(enum.IntFlag):
    """Bits of a result's `status`. With any of them set, the result's value is NaN."""

    OK = 0
    NONFINITE_WEIGHTS = 1
    NONFINITE_OUTPUTS = 2
    BAD_LABEL = 4
    NO_POSITIVE_MARGIN = 8
    WRONG_SAMPLE = 16
    BAD_OPTION = 32
    UNDEFINED = 64
    MISREAD = 128
    NOT_CONVERGED = 256
    SEEN_REFERENCE = 512


_MEANINGS = {
    Status.NONFINITE_WEIGHTS: (
        "the weights or the reference hold NaN or infinity, or leave the float range once their scales are folded in"
    ),
    Status.NONFINITE_OUTPUTS: "the inputs, the logits or the losses hold NaN or infinity",
    Status.BAD_LABEL: (
        "a label is not one of the network's classes, no position of any sequence counts, the labels repeat the "
        "inputs, or padding has a label (in a sequence, shift the labels and give padding the label -100)"
    ),
    Status.NO_POSITIVE_MARGIN: "no example has a positive margin, so there is no default margin; pass margin=",
    Status.WRONG_SAMPLE: (
        "the sample was observed with other parameters or another reference; call observe again, with the same params "
        "and reference="
    ),
    Status.BAD_OPTION: (
        "an option is out of range: margin must be positive, delta between 0 and 1, and every loss within loss_range"
    ),
    Status.UNDEFINED: "the computation gave NaN",
    Status.NOT_CONVERGED: "a search did not converge within its steps, or its target lies outside the range searched",
    Status.SEEN_REFERENCE: (
        "the reference equals the weights, or shares frozen layers with them, and the net predicts the labels better "
        "than any constant does, so the reference may have been trained on this data. Pass the weights from before "
        "training; an NNX state is a view, so copy it first with jax.tree.map(jnp.copy, state). If these weights never "
        "saw this data, as pretrained ones may not have, say so with trust_reference=True"
    ),
    Status.MISREAD: (
        "the traced net and the model disagree on this data, so no number can be trusted: the model depends on its "
        "batch, overflows in its own precision or is swamped by rounding, or jaxbounds has misread it"
    ),
}


@jit_in_jax("status")
def flag(condition: ArrayLike, status: Status) -> jax.Array:
    """Gives `status` where `condition` holds and 0 elsewhere, also under `jit`. Combine flags with `|`."""
    return xp.where(condition, np.int32(status), np.int32(0))


def describe(status: ArrayLike) -> str:
    """One concrete status in words."""
    bits = int(np.asarray(status))
    return "; ".join(meaning for bit, meaning in _MEANINGS.items() if bits & bit) or "ok"


def raise_if_flagged(name: str, status: ArrayLike) -> None:
    """Raises `ValueError` for the first non-zero entry of a concrete status."""
    codes = np.asarray(status)
    for index in np.ndindex(codes.shape):
        if codes[index]:
            where = f" of checkpoint {', '.join(map(str, index))}" if index else ""
            raise ValueError(f"{name}{where}: {describe(codes[index])}")
