"""Spreading work over all devices, of one host or of several, by JAX's own sharding."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

AXIS = "jaxbounds"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def in_a_row(devices: Sequence[Any]) -> Mesh | None:
    """A mesh of these devices, or None if there is only one."""
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,)) if len(devices) > 1 else None


def from_all_hosts(item: Any) -> list[Any]:
    """Each host's `item`, which JSON must be able to write. Every host must make the same call."""
    if jax.process_count() == 1:
        return [item]
    text = json.dumps(item).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Lengths are rounded up, since each new one compiles again.
    padded = np.frombuffer(text.ljust(max(1024, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
