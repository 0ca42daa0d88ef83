"""A strict certificate for Fashion-MNIST: one dense layer on the scattering transform, at its published settings.

    python benchmarks/certify_scattering.py

The transform is Kymatio's, with two scales, eight angles and two orders. The list of the six ways to treat its
coefficients was fixed before the first run, and is paid for in full. The last line is JSON.
"""

import itertools
import json

import flax.linen as nn
import numpy as np
import torch
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

import jaxbounds as jb

POWERS = {"plain": lambda maps: maps, "root": np.sqrt, "logarithm": lambda maps: np.log(maps + 1e-4)}
CANDIDATES = list(itertools.product(POWERS, [False, True]))
# Any rule may choose among the candidates. This one tries some on a few of the training images.
TRIED, TRIAL_SIZE = [("plain", True), ("root", False), ("root", True)], 4000


def scattered(images):
    transform = ScatteringTorch2D(J=2, shape=(28, 28), L=8)
    return np.abs(np.concatenate([transform(torch.tensor(part)).numpy() for part in images.reshape(-1, 250, 28, 28)]))


def features(maps, power, standardized):
    """Standardizing is within each image, over each three of its 81 maps."""
    groups = POWERS[power](maps).reshape(len(maps), 27, -1)
    if standardized:
        groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    return groups.reshape(len(maps), -1)


def certified(maps, labels, choice):
    x = features(maps, *choice)
    found = jb.training.certify(nn.Dense(10), x, labels, method="pac_bayes", candidates=len(CANDIDATES), progress=False)
    print(f"{choice} on {len(x):,} images: {np.ceil(1e4 * found.bound.check().value) / 1e4:.2%}", flush=True)
    return found


if __name__ == "__main__":
    (maps, y), (test_maps, test_y) = ((scattered(x), y) for x, y in jb.datasets.fashion_mnist())
    best = min(TRIED, key=lambda choice: certified(maps[:TRIAL_SIZE], y[:TRIAL_SIZE], choice).bound.value)
    found = certified(maps, y, best)
    on_test = jb.bounds.pac_bayes(found.net, found.posterior, features(test_maps, *best), test_y)
    figures = {"kl": found.bound.terms["kl"], "train_error": found.bound.empirical_risk}
    figures |= {"test_error": on_test.empirical_risk, "bound": found.bound.value}
    print(json.dumps({"choice": best} | {name: float(value) for name, value in figures.items()}))
