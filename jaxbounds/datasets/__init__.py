"""Data sets as NumPy arrays on the host, and ways to spoil their labels."""

from jaxbounds.datasets._dataset import Dataset, Split
from jaxbounds.datasets._digits import digits
from jaxbounds.datasets._images import cifar10, cifar100, fashion_mnist, mnist, svhn
from jaxbounds.datasets._labels import noisy_labels, random_labels, two_classes
from jaxbounds.datasets._npz import load_npz
from jaxbounds.datasets._synthetic import gaussian_inputs, xor

__all__ = [
    "Dataset",
    "Split",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "gaussian_inputs",
    "load_npz",
    "mnist",
    "noisy_labels",
    "random_labels",
    "svhn",
    "two_classes",
    "xor",
]
