import jax
import numpy as np
import pytest

from jaxbounds._base import Folded, fold, xp


def visit(chunk, counted):
    kept = xp.where(counted, chunk["a"], 0)
    return Folded(rows=2 * chunk["b"], sums=kept.sum(), parts=kept.max())


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("size", [1, 3, 5, 10, 16])
def test_each_row_counts_once(size, traced):
    rows = {"a": np.arange(1, 11, dtype=np.float32), "b": np.arange(20, dtype=np.float32).reshape(10, 2)}

    def run(rows):
        return fold(visit, rows, size)

    found = (jax.jit(run) if traced else run)(rows)
    np.testing.assert_array_equal(found.rows, 2 * rows["b"])
    assert (found.sums, found.parts.max(), len(found.parts)) == (55, 10, -(-10 // size))
