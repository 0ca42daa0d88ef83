"""Certificates for Fashion-MNIST: by a short code for a small network, and by PAC-Bayes for a stochastic one.

    python benchmarks/certify_fashion_mnist.py                 # train, and write fashion_mnist.jbz and .npz
    python benchmarks/certify_fashion_mnist.py --check         # only read them, and bound the errors
    python benchmarks/certify_fashion_mnist.py --pretrained    # PAC-Bayes on ResNet-18's features, which it downloads

The last line is JSON: the compression bound's figures, and under "pac_bayes" those of the other. The test images are
used once for each finished network, to report its error.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _image_features import image_features, resnet_features

import jaxbounds as jb
from jaxbounds import compression, datasets, training

BYTES = Path(__file__).with_name("fashion_mnist.jbz")
MEAN = BYTES.with_suffix(".npz")
DELTA = 0.05
# Each architecture is one of a family of this size, which docs/fashion-mnist.md lists.
CANDIDATES, FRONT_END_BITS = 2**72, 96

# None of these costs a bit beyond the bytes, since decoding needs none of them.
SEEDS, EPOCHS, BATCH_SIZE = 2, 150, 250
LEARNING_RATE, BIT_COST, ROBUSTNESS = 0.05, 6.3, 0.5
STEPS = {"mix": 0.375, "mix_bias": 0.125, "readout": 1.0, "readout_bias": 1.0}

SIDE, CELLS, UNITS, CLASSES = 28, 7, 12, 10
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
# What each channel of `features` becomes in a mirror: left-right edges change sign, and the diagonals swap.
MIRRORED = np.array([0, 1, 10, 3, 5, 4, 6, 7, 9, 8, 2, 11, 13, 12, 14, 15, 17, 16, 18])


def stencils() -> np.ndarray:
    """First and second differences in four directions, and a checkerboard, as a [3, 3, 1, 9] kernel."""
    bank = np.zeros((3, 3, 1, 9), np.float32)
    for index, (down, right) in enumerate(DIRECTIONS):
        ends = [1 + down, 1 - down], [1 + right, 1 - right]
        bank[*ends, 0, index] = 1, -1
        bank[*ends, 0, 4 + index], bank[1, 1, 0, 4 + index] = -1, 2
    bank[:, :, 0, 8] = np.outer([1, -2, 1], [1, -2, 1]) / 2
    return bank


def windows() -> np.ndarray:
    """Overlapping triangular averages that take 28 pixels to 7 cells."""
    width = SIDE / CELLS
    centres = (np.arange(CELLS) + 0.5) * width - 0.5
    weights = np.maximum(0, 1 - np.abs(np.arange(SIDE) - centres[:, None]) / width)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def features(images: jax.Array) -> jax.Array:
    """[n, 28, 28, 1] pixels from 0 to 1 → [n, 7, 4, 19]. Nothing here is fitted: no filter, mean or variance."""
    layout = ("NHWC", "HWIO", "NHWC")
    responses = jax.lax.conv_general_dilated(jnp.sqrt(images), stencils(), (1, 1), "SAME", dimension_numbers=layout)

    def pooled(maps: jax.Array) -> jax.Array:
        return jnp.einsum("jw,niwc->nijc", windows(), jnp.einsum("ih,nhwc->niwc", windows(), maps))

    bright, dark = pooled(nn.relu(responses)), pooled(nn.relu(-responses))
    brightness, silhouette = pooled(images), pooled(jnp.minimum(10 * images, 1))
    channels = [brightness, silhouette, bright[..., :8], dark[..., :8], bright[..., 8:] + dark[..., 8:]]
    cells = jnp.sqrt(jnp.concatenate(channels, -1))
    cells = cells - cells.mean((1, 2), keepdims=True)
    return cells[:, :, :4] + cells[:, :, :2:-1][..., MIRRORED]


class Head(nn.Module):
    """All that is learned: a 1×1 convolution, a ReLU and a dense layer."""

    @nn.compact
    def __call__(self, cells: jax.Array) -> jax.Array:
        count, *grid, channels = cells.shape
        mix = self.param("mix", nn.initializers.normal(0.75), (channels, UNITS))
        mix_bias = self.param("mix_bias", nn.initializers.zeros, (UNITS,))
        # Rows, columns, units and classes keep their own axes, so that the code learns how sparse each is.
        readout = self.param("readout", nn.initializers.normal(0.3), (*grid, UNITS, CLASSES))
        readout_bias = self.param("readout_bias", nn.initializers.zeros, (CLASSES,))
        hidden = nn.relu(cells @ mix + mix_bias[None, None, None])
        return hidden.reshape(count, -1) @ readout.reshape(-1, CLASSES) + readout_bias[None]


def traced() -> jb.Net:
    """The whole network, from pixels to logits."""
    images = jax.ShapeDtypeStruct((1, SIDE, SIDE, 1), jnp.float32)
    shapes = jax.eval_shape(lambda x: Head().init(jax.random.key(0), features(x)), images)
    return jb.trace(lambda params, x: Head().apply(params, features(x)), shapes, images)


def bounded_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """(1 − pᵠ)/q. Unlike cross-entropy it spends no bits on examples that will stay wrong."""
    return -jnp.expm1(-ROBUSTNESS * training.cross_entropy(logits, labels)) / ROBUSTNESS


def train(data: datasets.Split, epochs: int, seeds: int) -> bytes:
    """The bytes of the seed with the least bound."""
    cells = jnp.concatenate([jax.jit(features)(chunk) for chunk in np.split(data.x, 600)])
    steps = epochs * (len(cells) // BATCH_SIZE)

    def rate(step: jax.Array) -> jax.Array:
        decay = jnp.interp(step / steps, jnp.array([0, 0.4, 0.65, 0.95, 1]), jnp.array([1, 1, 0.4, 0.2, 0.05]))
        return LEARNING_RATE * jnp.minimum(1, step / 50) * decay

    adam = optax.adam(rate, b2=0.99)
    optimizer = training.quantization_aware(adam, STEPS, steps=steps, bit_cost=BIT_COST / len(cells))
    results = []
    for seed in range(seeds):
        run = training.train(
            Head(), optimizer, cells, data.y, steps=steps, batch_size=BATCH_SIZE, seed=seed, loss=bounded_loss
        )
        head = jb.trace(Head(), run.params, cells)
        code = compression.encode(head, run.params, step=STEPS)
        bound = jb.bounds.compression(head, code, cells, data.y, delta=DELTA, candidates=CANDIDATES)
        print(f"seed {seed}: {len(code)} bytes, error {bound.empirical_risk:.2%}, bound {bound.value:.2%}", flush=True)
        results.append((float(bound.check().value), code))
    return min(results)[1]


def certify(net: jb.Net, code: bytes, data: datasets.Dataset) -> dict[str, Any]:
    bound = jb.bounds.compression(net, code, *data.train, delta=DELTA, candidates=CANDIDATES, trust_constants=True)
    print(bound.check())
    test = jb.observe(net, compression.decode(net, code), *data.test).check()
    return {
        "bits": int(bound.terms["bits"]),
        "train_errors": int(bound.terms["errors"]),
        "test_error": np.count_nonzero(np.asarray(test.margins) <= 0) / test.size,
        "bound": float(bound.value),
    }


def certified_readout(train: Any, test: Any, bits: int, mean: Any = None) -> tuple[Any, dict[str, Any]]:
    """The posterior's mean and its figures. The splits hold features, and `bits` pay for the choice of those."""
    given = {} if mean is None else {"initial": {"params": {"kernel": mean}}, "steps": 0}
    head = nn.Dense(CLASSES, use_bias=False)
    found = training.certify(head, *train, method="pac_bayes", delta=DELTA, candidates=2**bits, **given)
    on_test, mean = jb.bounds.pac_bayes(found.net, found.posterior, *test), found.posterior["mean"]
    return mean, {
        "kl": float(found.bound.terms["kl"]),
        "choice_bits": bits,
        "train_error": float(found.bound.empirical_risk),
        "test_error": float(on_test.empirical_risk),
        "test_error_of_mean": float(((test[0] @ mean).argmax(1) != test[1]).mean()),
        "bound": float(found.bound.check().value),
    }


def pac_bayes(data: datasets.Dataset, path: Path, check: bool) -> dict[str, Any]:
    """The file holds the posterior's mean. Its covariance follows from that and the training set."""
    splits = [
        (np.concatenate([group.reshape(len(x), -1) / 16 for group in image_features(x).values()], 1), y)
        for x, y in data
    ]
    mean, figures = certified_readout(*splits, FRONT_END_BITS, jb.checkpoints.load(path)["mean"] if check else None)
    if not check:
        np.savez(path, mean=mean)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="read the weights without training")
    parser.add_argument("--only", choices=["compression", "pac_bayes"], help="leave the other method out")
    parser.add_argument("--pretrained", action="store_true", help="certify a readout of ResNet-18's features instead")
    parser.add_argument("--bytes", type=Path, default=BYTES, help="the file to write or to check")
    parser.add_argument("--data", type=Path, help="a folder that holds Fashion-MNIST's four files")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    options = parser.parse_args()

    start, data, figures = time.perf_counter(), datasets.fashion_mnist(options.data), {}
    if options.pretrained:
        splits = [(resnet_features(x), y) for x, y in data]
        figures["pretrained"] = certified_readout(*splits, 32)[1]
    if not options.pretrained and options.only != "pac_bayes":
        if not options.check:
            options.bytes.write_bytes(train(data.train, options.epochs, options.seeds))
        figures |= certify(traced(), options.bytes.read_bytes(), data)
    if not options.pretrained and options.only != "compression":
        figures["pac_bayes"] = pac_bayes(
            data, MEAN if options.check else options.bytes.with_suffix(".npz"), options.check
        )
    print(f"\n{time.perf_counter() - start:.0f} s, and {time.process_time():.0f} s of CPU")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
