"""The result of a bound that is worked out in float64 on the host."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbounds.extend import Bound, Claim, Net, as_arrays, bound, safe_log
from jaxbounds.margins import checked_examples, marks_of, some_marks, warn_of_copies
from jaxbounds.network import bind


def fingerprint_of(net: Net, trees: Sequence[Any]) -> Any:
    """Of one parameter tree, or of a posterior's mean and scale."""
    hashes = (int(bind(net, tree).fingerprint) for tree in trees)  # type: ignore[arg-type]
    return np.uint32(functools.reduce(lambda a, b: (31 * a + b) % 2**32, hashes))


def host_bound(
    net: Net,
    trees: Sequence[Any],
    claim: Claim,
    risk: float,
    limit: float,
    status: int,
    terms: Mapping[str, float],
    highest: float = 1,
    *,
    trained_on: Any = None,
) -> Bound:
    """A bound on the net with these `trees`. `limit` is rounded up to float32. With a status, the numbers are NaN."""
    with np.errstate(all="ignore"):
        found = bound(risk, safe_log(max(limit - risk, 0)), largest=highest, terms=terms)
    exact = {
        "value": np.float64(limit),
        "log_value": safe_log(max(limit, 0)),
        "fingerprint": fingerprint_of(net, trees),
    }
    marks = None if trained_on is None else marks_of(checked_examples(net, trained_on))
    if marks is not None and limit < highest:
        warn_of_copies(marks)
    found = dataclasses.replace(found, claim=claim, layer_names=net.layer_names, _trained_on=some_marks(marks), **exact)
    return as_arrays(found._flagged(status), np.float32)
