"""How long a user waits for the first answer: CPU seconds in a fresh process, with no compilation cache on disk.

    python benchmarks/first_calls.py [mlp] [evaluate] [gpt2] [resnet18] [train] [demo]

Each task runs three times, each time in a process of its own, and the median counts. Its unit is measured in that
process too. ResNet-18 is timm/resnet18.a1_in1k, a download of 47 MB; the other weights are random.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import hardware, print_table

import jaxbounds as jb

RNG = np.random.default_rng(0)


def seconds(function):
    """CPU seconds, and those on the clock."""
    start = time.process_time(), time.perf_counter()
    jax.block_until_ready(function())
    return time.process_time() - start[0], time.perf_counter() - start[1]


def random_params(model, x):
    kinds = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.device_put(jax.tree.map(lambda kind: RNG.standard_normal(kind.shape, np.float32) / 50, kinds))


def small_mlp():
    """With the first call of its jitted gradient."""
    model, x, y = jb.models.MLP((64, 64)), RNG.standard_normal((500, 100), np.float32), RNG.integers(10, size=500)
    params = random_params(model, x)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    return model, params, x, y, seconds(lambda: jax.jit(jax.grad(loss))(params, x, y))[0]


def mlp():
    model, params, x, y, unit = small_mlp()

    def calls():
        net = jb.trace(model, params, x[:1])
        sample = jb.observe(net, params, x, y)
        of_weights = jb.spectral_norms, jb.measures.lipschitz, jb.measures.spectral_complexity
        of_sample = jb.rates.spectral_margin, jb.bounds.spectral_margin, jb.bounds.rank_sparse, jb.bounds.holdout
        return [f(net, params) for f in of_weights], [f(net, params, sample) for f in of_sample]

    return *seconds(calls), unit


def evaluate():
    model, params, x, y, unit = small_mlp()
    net = jb.trace(model, params, x[:1])
    return *seconds(lambda: jb.evaluate(net, [params], train=(x, y), progress=False).size), unit


def gpt2():
    model, (x, y) = jb.models.GPT2(), RNG.integers(100, size=(2, 2, 32), dtype=np.int32)
    params = random_params(model, x)
    net = jb.trace(model, params, x)
    return *seconds(lambda: jb.observe(net, params, x, y)), seconds(lambda: jax.jit(model.apply)(params, x))[0]


def resnet18():
    from huggingface_hub import hf_hub_download

    model = jb.models.ResNet18()
    params = jb.models.load_resnet(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net = jb.trace(model, params, np.zeros((1, 224, 224, 3), np.float32))
    return *seconds(lambda: jb.spectral_norms(net, params)), None


def train():
    _, _, x, y, unit = small_mlp()

    def run(seed):
        return jb.training.train(jb.models.MLP((64, 64)), optax.adam(1e-3), x, y, steps=10, seed=seed).params

    run(0)
    return *seconds(lambda: run(1)), unit


def demo():
    with tempfile.TemporaryDirectory() as folder:
        command, start = [sys.executable, "-m", "jaxbounds", "demo", "--output", f"{folder}/m.png"], time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, None


TASKS = {
    "mlp": "100-64-64-10 MLP, 500 examples: `trace`, `observe`, norms, two measures, a rate and three bounds",
    "evaluate": "`evaluate` on it, with the default columns",
    "train": "a second `training.train` of it, 10 steps",
    "gpt2": "`observe` on GPT-2, 2 × 32 tokens; the unit is the jitted model's first call",
    "resnet18": "ResNet-18's 21 operator norms at 224×224",
    "demo": "`jaxbounds demo`, imports included",
}


def row(task):
    command, environment = [sys.executable, __file__, "--child", task], {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    runs = (subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True) for _ in range(3))
    cpu, clock, units = zip(*(json.loads(run.stdout) for run in runs), strict=True)
    ratio = "" if None in units else f"{np.median(np.divide(cpu, units)):.1f}"
    return TASKS[task], f"{np.median(cpu):.2f}", f"{np.median(clock):.2f}", ratio


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        # The compiler's own start belongs to no task.
        jax.jit(jnp.sin)(1.0).block_until_ready()
        print(json.dumps(globals()[sys.argv[2]]()))
    else:
        print(hardware())
        print_table(["first calls", "CPU seconds", "on the clock", "units"], map(row, sys.argv[1:] or TASKS))
