"""The committed certificate. None of this needs the data set."""

import hashlib

import jax
import numpy as np
import pytest

import jaxbounds as jb
from benchmarks import certify_fashion_mnist as benchmark


@pytest.fixture(scope="module")
def net():
    return benchmark.traced()


def test_committed_bytes_keep_decoding_to_the_same_weights(net):
    data = benchmark.BYTES.read_bytes()
    params = jb.compression.decode(net, data)
    weights = b"".join(np.asarray(leaf, "<f4").tobytes() for leaf in jax.tree.leaves(params))
    assert hashlib.sha256(weights).hexdigest() == "4c02853af5dc8294405286ad239ab4ab95b11fc7d0e5d693401bdf318f3ab0c8"
    assert jb.compression.encode(net, params, step=benchmark.STEPS) == data


def test_the_network_is_blind_to_mirroring(net):
    params = jb.compression.decode(net, benchmark.BYTES.read_bytes())
    images = np.random.default_rng(0).random((2, 28, 28, 1), np.float32)
    logits = net.apply(params, np.concatenate([images, images[:, :, ::-1]]))
    np.testing.assert_allclose(logits[:2], logits[2:], atol=1e-3)
    assert np.abs(logits[0] - logits[1]).max() > 0.01


def test_the_designed_front_end_sees_one_image_at_a_time_and_not_its_mirroring():
    images = np.random.default_rng(0).random((50, 28, 28, 1), np.float32)
    images[49] = images[0, :, ::-1]
    for group in benchmark.image_features(images).values():
        np.testing.assert_allclose(group[0], group[49], atol=1e-4)
        assert np.abs(group[0] - group[1]).max() > 0.01
