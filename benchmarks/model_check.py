"""What it costs `observe` to compare the graph with the model itself, and `observe` beside a plain forward pass.

python benchmarks/model_check.py
"""

import time

import jax
import numpy as np
from _timing import best_times, hardware, print_table

import jaxbounds as jb
from jaxbounds.margins._agreement import is_misread, pairs_for
from jaxbounds.network import leaves_of

CASES = {
    "784-512-512-10, 10,000 examples": (jb.models.MLP((512, 512)), (10_000, 784)),
    "ResNet-20, 1,000 examples": (jb.models.ResNet20(), (1000, 32, 32, 3)),
}


def row(name):
    model, shape = CASES[name]
    x, y = jax.device_put((np.random.default_rng(0).random(shape, np.float32), np.arange(shape[0]) % 10))
    params = jax.jit(model.init)(jax.random.key(0), x[:1])
    net, forward = jb.trace(model, params, x), jax.jit(model.apply)
    arguments = net, leaves_of(net, params), x, np.zeros((len(x), 10), np.float32), pairs_for(len(x))
    contenders = {
        "check": lambda: is_misread(*arguments),
        "observe": lambda: jb.observe(net, params, x, y),
        "forward": lambda: [forward(params, x[start : start + 250]) for start in range(0, len(x), 250)],
    }
    first = {}
    for title, contender in contenders.items():
        start = time.perf_counter()
        jax.block_until_ready(contender())
        first[title] = time.perf_counter() - start
    warm = best_times(contenders)
    shares = (
        f"{warm['check'] / warm['observe']:.1%}",
        f"{first['check']:.1f} of {first['check'] + first['observe']:.1f}",
    )
    return name, f"{warm['observe']:.3f}", f"{warm['observe'] / warm['forward']:.2f}×", *shares


if __name__ == "__main__":
    print(hardware())
    print_table(
        ["model", "`observe`, s", "÷ forward pass", "the check's share", "in the first call, s"], map(row, CASES)
    )
