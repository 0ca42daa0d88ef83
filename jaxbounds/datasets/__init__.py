"""Data sets as NumPy arrays on the host, and ways to spoil their labels.

Downloads are checked on every load by SHA-256, and Fashion-MNIST by MD5. The cache is `~/.cache/jaxbounds` on Linux. A
file that is cut short, claims more than it holds, has a label out of range or unpacks past 1 GiB raises a `ValueError`
that names it. Archives are read in memory, and nothing is extracted.

MNIST and Fashion-MNIST are the files `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and the two `t10k-…`, with or
without `.gz`.
"""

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
