"""Times `spectral_norm` and `spectral_norm_upper` against JAX's SVD, PyTorch and SciPy, with errors against float64.

    python benchmarks/matrix_norms.py                                    # everything, in several minutes
    python benchmarks/matrix_norms.py --shapes 256x128x128 --kinds gaussian trained
    python benchmarks/matrix_norms.py --without jax torch                # the SVDs take most of the time

PyTorch comes with the `benchmark` extra. It runs on the GPU if JAX does and it can. SciPy runs on the host.

Low-rank matrices have rank 8. Clustered ones have eight values within 0.1% of the largest, and crowded ones have no gap
anywhere. Trained ones are checkpoints of an MLP's first layer on the digits. Matrices that are solved in step wait for
the slowest.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import best_times, hardware, print_table, torch_tensor
from scipy.sparse.linalg import LinearOperator, eigsh

from jaxbounds import datasets, linalg

Shape = tuple[int, int, int]
SHAPES = ["64x512x784", "16x1024x1024", "256x128x128", "1024x32x32"]
PEERS = ["jax", "torch", "eigsh"]


def gaussian(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def low_rank(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Products of Gaussian factors, of rank 8."""
    count, rows, columns = shape
    return gaussian(rng, (count, rows, 8)) @ gaussian(rng, (count, 8, columns))


def clustered(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Eight singular values within 0.1% of 1, and the others between 0 and 0.9."""
    values = rng.uniform(0, 0.9, (shape[0], min(shape[1:])))
    values[:, :8] = rng.uniform(0.999, 1, (shape[0], 8))
    return with_spectra(rng, shape, values)


def crowded(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Singular values that crowd towards the largest with no gap anywhere: the slowest case for Lanczos."""
    return with_spectra(rng, shape, np.cos(rng.uniform(0, np.pi / 2, (shape[0], min(shape[1:])))))


def with_spectra(rng: np.random.Generator, shape: Shape, values: np.ndarray) -> np.ndarray:
    left, right = (np.linalg.qr(gaussian(rng, (side, values.shape[1])))[0] for side in shape[1:])
    return np.stack([(left * rng.permutation(row).astype(np.float32)) @ right.T for row in values])


def trained(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Checkpoints of the first layer of an MLP, from 1,024 steps of Adam on the digits resized to fit it."""
    count, rows, columns = shape
    (images, labels), _ = datasets.digits()
    height = max(side for side in range(1, int(columns**0.5) + 1) if columns % side == 0)
    x = jax.image.resize(images, (len(images), height, columns // height, 1), "linear").reshape(-1, columns)
    y = jnp.asarray(labels)
    optimizer = optax.adam(1e-3)

    def loss(weights: Any, batch: jax.Array) -> jax.Array:
        logits = jax.nn.relu(x[batch] @ weights[0].T) @ weights[1].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[batch]).mean()

    def step(state: Any, batch: jax.Array) -> tuple[Any, None]:
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(weights, batch), moments)
        return (optax.apply_updates(weights, updates), moments), None

    def stage(state: Any, batches: jax.Array) -> tuple[Any, jax.Array]:
        state, _ = jax.lax.scan(step, state, batches)
        return state, state[0][0]

    weights = [rng.standard_normal(size, np.float32) / size[1] ** 0.5 for size in [(rows, columns), (10, rows)]]
    batches = rng.integers(len(x), size=(count, max(1, 1024 // count), 32))
    return np.array(jax.lax.scan(stage, (weights, optimizer.init(weights)), batches)[1])


KINDS = {"gaussian": gaussian, "low-rank": low_rank, "clustered": clustered, "trained": trained, "crowded": crowded}


def float64_norms(matrices: np.ndarray) -> np.ndarray:
    wide = (w.astype(np.float64) if w.shape[0] <= w.shape[1] else w.T.astype(np.float64) for w in matrices)
    return np.sqrt([np.linalg.eigvalsh(w @ w.T)[-1] for w in wide])


def eigsh_norm(w: np.ndarray) -> float:
    w = w if w.shape[0] <= w.shape[1] else w.T
    operator = LinearOperator((len(w), len(w)), matvec=lambda x: w @ (w.T @ x), dtype=w.dtype)
    return np.sqrt(eigsh(operator, k=1, tol=1e-4, return_eigenvectors=False)[0])


def contenders(matrices: np.ndarray, peers: list[str]) -> dict[str, Callable[[], Any]]:
    on_device = jnp.asarray(matrices)

    def compiled(function: Callable[[jax.Array], jax.Array]) -> Callable[[], jax.Array]:
        return partial(jax.jit(function).lower(on_device).compile(), on_device)

    calls: dict[str, Callable[[], Any]] = {
        "estimate": compiled(linalg.spectral_norm),
        "vmap": compiled(jax.vmap(linalg.spectral_norm)),
        "upper": compiled(linalg.spectral_norm_upper),
    }
    if "jax" in peers:
        calls["jax"] = compiled(jax.vmap(partial(jnp.linalg.norm, ord=2)))
    if "torch" in peers:
        import torch

        tensor = torch_tensor(matrices)
        calls["torch"] = lambda: torch.linalg.matrix_norm(tensor, ord=2).cpu()
        calls["torch transposed"] = lambda: torch.linalg.matrix_norm(tensor.mT, ord=2).cpu()
    if "eigsh" in peers:
        calls["eigsh"] = lambda: [eigsh_norm(w) for w in matrices]
    return calls


def measure(matrices: np.ndarray, peers: list[str], budget: float) -> tuple[list[str], list[str]]:
    """A row of the table of times and a row of the table of errors."""
    results: dict[str, Any] = {}

    def recorded(name: str, call: Callable[[], Any]) -> Any:
        results[name] = call()
        return results[name]

    calls = {name: partial(recorded, name, call) for name, call in contenders(matrices, peers).items()}
    seconds = best_times(calls, rounds=4, budget=budget, pause=0.08)
    if "torch" in peers:
        seconds["torch"] = min(seconds["torch"], seconds["torch transposed"])
    truth = float64_norms(matrices)
    errors = {name: np.asarray(result, np.float64) / truth - 1 for name, result in results.items()}

    times = [f"{1e3 * seconds[name]:,.1f}" for name in ["estimate", "vmap", "upper"]]
    times += [f"{1e3 * seconds[peer]:,.0f} ({seconds[peer] / seconds['estimate']:.1f}×)" for peer in peers]
    if "jax" in peers:
        times.append(f"{seconds['jax'] / seconds['upper']:.1f}×")
    worst = [f"{np.max(np.abs(errors[name])):.0e}" for name in ["estimate", *peers]]
    return times, [*worst, f"{errors['upper'].min():+.1e} to {errors['upper'].max():+.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="COUNTxROWSxCOLUMNS")
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS)
    parser.add_argument("--budget", type=float, default=3, help="seconds after which a contender is not run again")
    options = parser.parse_args()
    peers = [peer for peer in PEERS if peer not in options.without]
    error_rows = []

    def time_row(shape: str, kind: str) -> list[str]:
        count, rows, columns = map(int, shape.split("x"))
        times, errors = measure(KINDS[kind](np.random.default_rng(0), (count, rows, columns)), peers, options.budget)
        label = [shape.replace("x", "×"), kind]
        error_rows.append(label + errors)
        return label + times

    print(f"{hardware()}\n\nMilliseconds a batch; in brackets, as a multiple of spectral_norm's time.\n")
    header = ["batch", "kind", "spectral_norm", "in vmap", "upper", *peers] + ["jax / upper"] * ("jax" in peers)
    print_table(header, (time_row(shape, kind) for shape in options.shapes for kind in options.kinds))
    print("\nLargest relative error against float64.\n")
    print_table(["batch", "kind", "spectral_norm", *peers, "upper"], error_rows)


if __name__ == "__main__":
    main()
