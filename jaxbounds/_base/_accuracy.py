"""How exact this device's logarithm, exponential, reciprocal and root are. It is measured there.

JAX documents that on TPU v2 to v5e a float32 logarithm is off by up to 4,034 units in the last place, and an
exponential or a reciprocal by up to 198. So each bound's program, and on an accelerator each process, tries `log`,
`log1p`, `exp`, the reciprocal and the root at 64 points, against float64. If all are within 8 units, as on a CPU, the
other allowances cover them. Otherwise ε is taken as 4,096 units, or twice the worst error seen if that is more, and
`device_allowance(logs, units)` adds ε·(2·Σ|logs| + units) wherever logarithms are combined. `jaxbounds selfcheck` tries
65,536 points against that ε. The tests simulate such a logarithm; no TPU has run this.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbounds._base._host import any_in_jax, stop_gradient, xp

ULP = float(np.finfo(np.float32).eps)
# The other allowances cover functions that are this good.
EXACT_ERROR = 8 * ULP
# JAX's docs give 4,034 for the logarithms of TPU v2 to v5e, and at most 198 for the other three.
_DOCUMENTED_ERROR = 4096 * ULP
_POINTS = np.geomspace(1 / 64, 64, 64).astype(np.float32)


def function_errors(points: np.ndarray = _POINTS) -> dict[str, jax.Array]:
    """The largest relative error of each function at these points, in float32, against float64 on the host."""
    # Behind a barrier, or the compiler would work them out on the host.
    x, exact = lax.optimization_barrier(jnp.asarray(points)), points.astype(np.float64)
    pairs = {
        "log": (jnp.log(x), np.log(exact)),
        "log1p": (jnp.log1p(x), np.log1p(exact)),
        "exp": (jnp.exp(-x), np.exp(-exact)),
        "reciprocal": (1 / x, 1 / exact),
        "sqrt": (jnp.sqrt(x), np.sqrt(exact)),
    }
    found, wanted = zip(*pairs.values(), strict=True)
    target = np.stack(wanted).astype(np.float32)
    return dict(zip(pairs, (jnp.abs(jnp.stack(found) - target) * (1 / np.abs(target))).max(1), strict=True))


@jax.jit
def device_error() -> jax.Array:
    """A bound on those functions' relative error: 0 where they are as good as a CPU's, or else the worst known."""
    worst = jnp.stack(list(function_errors().values())).max()
    return jnp.where(worst <= EXACT_ERROR, 0, jnp.maximum(2 * worst, _DOCUMENTED_ERROR))


@functools.cache
def _known_error() -> float:
    return 0.0 if jax.default_backend() == "cpu" else float(device_error())


def error_beside(logs: Any) -> Any:
    """`device_error`, in a program or on the host. There too it counts, since the device may have made the `logs`."""
    return device_error().astype(logs.dtype) if any_in_jax([logs]) else _known_error()


def device_allowance(logs: jax.Array, units: float) -> jax.Array:
    """What to add to a logarithm that was computed from `logs`, for a device whose functions are inexact, as a TPU's.

    It is ε·(2·Σ|logs| + units), where ε is the functions' relative error. That is measured; on a CPU it is 0.
    """
    sizes = abs(xp.where(xp.isfinite(logs), logs, 0))
    return stop_gradient(error_beside(logs) * (2 * sizes.sum() + units))
