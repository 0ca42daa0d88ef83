"""Other labels for a data set: those of two classes, or ones that a network can only memorise."""

import numpy as np
from numpy.typing import ArrayLike

from jaxbounds._base import checked_number
from jaxbounds.datasets._dataset import Dataset, Split


def two_classes(dataset: Dataset, negative: int, positive: int, *, signed: bool = True) -> Dataset:
    """Keep the examples of two classes, in their order.

    Args:
        dataset: The training and test sets.
        negative: The class to label −1.
        positive: The class to label 1.
        signed: If False, label them 0 and 1, for a model with two logits.

    Returns:
        A new data set, with int32 labels.

    Examples:
        >>> from jaxbounds import datasets
        >>> sorted(set(datasets.two_classes(datasets.digits(), 3, 8).train.y.tolist()))
        [-1, 1]
    """
    (_, labels), _ = dataset
    if np.ndim(labels) != 1:
        raise ValueError(f"the labels have shape {np.shape(labels)}, but must be one an example.")
    if negative == positive or not np.isin([negative, positive], labels).all():
        raise ValueError(
            f"the classes are {negative!r} and {positive!r}, but must be two of {np.unique(labels).tolist()}."
        )

    def subset(x: np.ndarray, y: np.ndarray) -> Split:
        kept = (y == negative) | (y == positive)
        return Split(x[kept], np.where(y[kept] == positive, 1, -1 if signed else 0).astype(np.int32))

    return Dataset(*(subset(np.asarray(x), np.asarray(y)) for x, y in dataset))


def random_labels(y: ArrayLike, *, seed: int = 0) -> np.ndarray:
    """Draw a new label for each example, independently and uniformly from the classes that occur in `y`.

    Args:
        y: One label an example, shaped [n].
        seed: The same seed gives the same labels.

    Returns:
        A new array of `y`'s shape and dtype.

    Examples:
        >>> from jaxbounds import datasets
        >>> y = datasets.digits().train.y
        >>> bool((datasets.random_labels(y) == y).mean() < 0.15)
        True
    """
    labels = _as_labels(y)
    return np.random.RandomState(seed).choice(np.unique(labels), size=labels.shape)


def noisy_labels(y: ArrayLike, fraction: float, *, seed: int = 0) -> np.ndarray:
    """Make round(fraction·n) labels wrong: each moves to another class that occurs in `y`, chosen uniformly.

    Args:
        y: One label an example, shaped [n].
        fraction: The share of labels to change, from 0 to 1.
        seed: With one seed, a larger fraction keeps the changes of a smaller one.

    Returns:
        A new array of `y`'s shape and dtype.

    Examples:
        >>> from jaxbounds import datasets
        >>> y = datasets.digits().train.y
        >>> float((datasets.noisy_labels(y, 0.2) != y).mean())
        0.2
    """
    classes, index = np.unique(_as_labels(y), return_inverse=True)
    fraction = checked_number("fraction", fraction, "[0, 1]")
    if len(classes) < 2:
        raise ValueError("y holds fewer than two classes, so no label can be made wrong.")
    random = np.random.RandomState(seed)
    changed = random.permutation(len(index)) < round(fraction * len(index))
    return classes[(index + np.where(changed, random.randint(1, len(classes), len(index)), 0)) % len(classes)]


def _as_labels(y: ArrayLike) -> np.ndarray:
    labels = np.asarray(y)
    if labels.ndim != 1:
        raise ValueError(
            f"y has shape {labels.shape}, but must hold one label an example. If one-hot, take its argmax."
        )
    return labels
