"""Times `linalg.truncate` against truncation by a full SVD in PyTorch and in JAX, with errors against float64.

    python benchmarks/truncation.py
    python benchmarks/truncation.py --shapes 512x784 --kinds gaussian --rank 8

The target is 2.5 times PyTorch's speed at rank 32. PyTorch comes with the `benchmark` extra; it is given the matrix and
its transpose, and the faster counts. On a GPU its time includes copying the result to the host.

The decaying spectrum is σ_j = j^{−1/2}. The steep one, j^{−2}, puts the cut so low that it takes several stages. The
ten ranks are spread up to the given rank, and are computed by one call under `vmap`.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from _timing import best_times, hardware, print_table, torch_tensor

from jaxbounds import linalg

# Singular values by index. The steep spectrum puts the cut too low for one Gram matrix to resolve.
SPECTRA = {"gaussian": None, "decaying": lambda index: index**-0.5, "steep": lambda index: index**-2.0}


def make_matrix(kind: str, rows: int, columns: int) -> np.ndarray:
    w = np.random.default_rng(0).standard_normal((rows, columns), dtype=np.float32)
    if (spectrum := SPECTRA[kind]) is None:
        return w
    left, values, right = np.linalg.svd(w, full_matrices=False)
    return (left * spectrum(np.arange(1, len(values) + 1, dtype=np.float32))) @ right


def by_svd(svd, w, rank):
    left, values, right = svd(w, full_matrices=False)
    return (left[:, :rank] * values[:rank]) @ right[:rank]


def measure(w: np.ndarray, rank: int, rounds: int) -> list[str]:
    on_device, tensor = jnp.asarray(w), torch_tensor(w)
    transposed = tensor.T.contiguous()
    calls = {
        "static": partial(linalg.truncate, on_device, rank),
        "traced": partial(jax.jit(linalg.truncate), on_device, rank),
        "ten": partial(jax.jit(jax.vmap(linalg.truncate, (None, 0))), on_device, rank * np.arange(1, 11) // 10),
        "torch": lambda: by_svd(torch.linalg.svd, tensor, rank).cpu(),
        "torch transposed": lambda: by_svd(torch.linalg.svd, transposed, rank).cpu(),
        "jax": partial(jax.jit(lambda w: by_svd(jnp.linalg.svd, w.T, rank).T), on_device),
    }
    seconds = best_times(calls, rounds=rounds, pause=0.1)
    peer = min(seconds["torch"], seconds["torch transposed"])
    truth = by_svd(np.linalg.svd, w.astype(np.float64), rank)
    errors = [np.linalg.norm(np.asarray(calls[name]()) - truth) / np.linalg.norm(truth) for name in ("static", "torch")]
    ours = [f"{1e3 * seconds[name]:.0f} ({peer / seconds[name]:.1f}×)" for name in ("static", "traced")]
    ours.append(f"{seconds['ten'] / seconds['static']:.1f}×")
    return [*ours, f"{1e3 * peer:.0f}", f"{1e3 * seconds['jax']:.0f}", *(f"{error:.0e}" for error in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["512x784", "768x3072"], metavar="ROWSxCOLUMNS")
    parser.add_argument("--kinds", nargs="+", default=list(SPECTRA), choices=SPECTRA)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()

    def row(shape: str, kind: str) -> list[str]:
        w = make_matrix(kind, *map(int, shape.split("x")))
        return [shape.replace("x", "×"), kind, *measure(w, options.rank, options.rounds)]

    print(f"{hardware()}\n\nMilliseconds at rank {options.rank}; in brackets, the speed-up over PyTorch.\n")
    header = ["matrix", "spectrum", "truncate", "traced rank", "ten ranks ÷ one", "PyTorch SVD", "JAX SVD"]
    header += ["error", "PyTorch's error"]
    print_table(header, (row(shape, kind) for shape in options.shapes for kind in options.kinds))


if __name__ == "__main__":
    main()
