"""`jaxbounds selfcheck`: this device's results beside float64 on the host."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import typer

import jaxbounds as jb
from jaxbounds._base import EXACT_ERROR, device_error, function_errors
from jaxbounds.cli._output import plain_console, text_table


class Check(NamedTuple):
    """The error, relative to the largest expected magnitude, must lie between `lowest` and `highest`."""

    name: str
    function: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    expected: np.ndarray
    lowest: float
    highest: float


def _svd(w: np.ndarray) -> Any:
    return np.linalg.svd(w.astype(np.float64), full_matrices=False)


def _matrix_checks(rng: np.random.Generator) -> Iterator[Check]:
    w = rng.standard_normal((4, 256, 384), np.float32)
    left, values, right = _svd(w)
    yield Check("spectral_norm", jb.linalg.spectral_norm, (w,), values[:, 0], -1e-4, 1e-4)
    yield Check("spectral_norm_upper", jb.linalg.spectral_norm_upper, (w,), values[:, 0], 0, 1e-3)
    yield Check("singular_values", jb.linalg.singular_values, (w[0],), values[0], -1e-4, 1e-4)
    head = (left[0, :, :8] * values[0, :8]) @ right[0, :8]
    yield Check("truncate", lambda w: jb.linalg.truncate(w, 8), (w[0],), head, -2e-3, 2e-3)


def _convolution_checks(rng: np.random.Generator) -> Iterator[Check]:
    side, kernel = 10, rng.standard_normal((3, 3, 4, 6), np.float32)
    shifts = np.stack([np.eye(side, k=offset) for offset in (-1, 0, 1)])
    operator = np.einsum("aij,bkl,abcd->ikdjlc", shifts, shifts, kernel).reshape(side * side * 6, -1)
    norm = _svd(operator)[1][0]
    yield Check("conv_norm", lambda k: jb.linalg.conv_norm(k, (side, side)), (kernel,), norm, -1e-3, 1e-3)
    yield Check("conv_norm_upper", lambda k: jb.linalg.conv_norm_upper(k, (side, side)), (kernel,), norm, 0, 0.15)


def _network_checks(rng: np.random.Generator) -> Iterator[Check]:
    def model(params: Any, x: Any) -> Any:
        hidden = x @ params[0]
        return (hidden * (hidden > 0)) @ params[1]

    params = [rng.standard_normal(shape, np.float32) / 16 for shape in ((256, 256), (256, 10))]
    x, y = rng.standard_normal((2000, 256), np.float32), rng.integers(10, size=2000)
    net, exact = jb.trace(model, params, x), [w.astype(np.float64) for w in params]
    logits, own = model(exact, x), np.eye(10, dtype=bool)[y]
    margins = logits[own] - np.where(own, -np.inf, logits).max(1)
    yield Check("margins", lambda *a: jb.observe(net, *a).margins, (params, x, y), margins, -1e-5, 1e-5)  # type: ignore[arg-type, return-value]

    # The bound's capacity term with nothing rounded; its norms are each rounded up by at most 1%.
    norms, distances = [_svd(w)[1][0] for w in exact], [np.linalg.norm(w, axis=0).sum() for w in exact]
    complexity = ((distances[0] * norms[1]) ** (2 / 3) + (norms[0] * distances[1]) ** (2 / 3)) ** 1.5
    capacity = 48 * np.sqrt(np.log(2 * 256**2)) * complexity * np.linalg.norm(x.astype(np.float64)) / len(x)

    def capacity_term(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        bound = jb.bounds.spectral_margin(net, params, jb.observe(net, params, x, y), margin=1)
        return jax.numpy.exp(bound.terms["log_capacity_term"])

    yield Check("bounds.spectral_margin", capacity_term, (params, x, y), capacity, 0, 0.035)


def _function_checks(rng: np.random.Generator) -> Iterator[Check]:
    """The elementary functions, at more points than each bound tries them: none may be worse than it allows for."""
    points = np.exp(rng.uniform(-4, 4, 2**16)).astype(np.float32)

    def share_of_allowance() -> jax.Array:
        worst = jax.numpy.stack(list(function_errors(points).values())).max()
        return 1 + worst / jax.numpy.maximum(device_error(), EXACT_ERROR)

    yield Check("functions ÷ allowance", share_of_allowance, (), np.ones(()), 0, 1)


def all_checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    for group in (_matrix_checks, _convolution_checks, _network_checks, _function_checks):
        yield from group(rng)


def _run(check: Check) -> list[Any]:
    function, arguments, seconds = jax.jit(check.function), jax.device_put(check.arguments), []
    for _ in range(2):
        start = time.perf_counter()
        found = np.asarray(function(*arguments), np.float64)
        seconds.append(time.perf_counter() - start)
    errors = np.ravel((found - check.expected) / np.abs(check.expected).max())
    within = (errors >= check.lowest) & (errors <= check.highest)
    worst = errors[np.argmax(np.abs(errors)) if within.all() else np.argmin(within)]
    timings = f"{seconds[0]:.1f}", f"{1e3 * seconds[1]:.1f}"
    return [
        check.name,
        f"{worst:+.0e}",
        f"{check.lowest:g} to {check.highest:g}",
        *timings,
        "ok" if within.all() else "FAILED",
    ]


def selfcheck() -> None:
    """Compare this device's results with float64 on the host, and time them.

    Exits with 3 if any result is outside its tolerance.
    """
    console, device, rows = plain_console(), jax.devices()[0], []
    console.print(
        f"{device.device_kind} ({device.platform}), JAX {jax.__version__}, float32 against float64 on the host"
    )
    with plain_console(stderr=True).status("") as status:
        for check in all_checks():
            status.update(check.name)
            rows.append(_run(check))
    headings = ["check", "error", "allowed", "first, s", "next, ms", "result"]
    console.print(text_table(headings, rows, text_columns=["result"]))
    failed = [row[0] for row in rows if row[-1] != "ok"]
    console.print(f"Do not trust this device for {', '.join(failed)}." if failed else "All checks passed.")
    if failed:
        raise typer.Exit(3)
