"""The main programs, compiled for eight H100s that are only described. `make test-h100` installs the compiler."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxbounds as jb
from jaxbounds import linalg, training
from jaxbounds.linalg import _lanczos
from tests.nets import mlp

pytest.importorskip("jax_cuda13_plugin")

# NVIDIA's figures for the H100 SXM5 with 80 GB.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352 * 10**9,
    "device_memory_size": 79 * 2**30,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


@functools.cache
def devices():
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" gpu_device_info {{{figures}}} dnn_version_info {{major: 9 minor: 12}}'
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x8").devices


def on_one(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(devices()[0]))


def on_eight(*shape, split=None, dtype=np.float32):
    axes = PartitionSpec(*("devices" if axis == split else None for axis in range(len(shape))))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(Mesh(np.array(devices()), ["devices"]), axes))


def compiled(function, *arguments):
    """The program, whose every product of floats is in full precision."""
    lowered = jax.jit(function).lower(*arguments)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    assert products and all(line.count("HIGHEST") == 2 for line in products)
    return lowered.compile()


def open_loops(program):
    """The number of loops with no fixed count, at each of whose steps the GPU waits. None may be inside any loop."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%([\w.\-]+) \(.*?\{$(.*?)^\}", program.as_text()))

    def count(line):
        inside = sum(count(inner) for name in re.findall(r"%([\w.\-]+)", line) for inner in reached.pop(name, ()))
        assert not (inside and " while(" in line)
        return inside + (" while(" in line and "known_trip_count" not in line)

    *others, entry = bodies
    reached = {name: bodies[name].splitlines() for name in others}
    total = sum(map(count, bodies[entry].splitlines()))
    assert total == sum(" while(" in line and "known_trip" not in line for line in program.as_text().splitlines())
    return total


@pytest.mark.parametrize(("shape", "loops"), [((4096, 4096), (1, 2)), ((12, 768, 3072), (0, 0))], ids=str)
def test_a_norm_seldom_waits(shape, loops):
    functions = linalg.spectral_norm, functools.partial(linalg.spectral_norm_upper, proved=True)
    assert tuple(open_loops(compiled(function, on_one(*shape))) for function in functions) == loops
    # One wait for each check and one to leave the loop, and two for a Cholesky check that passes.
    assert _lanczos._MAX_STEPS // _lanczos._STEPS_PER_CHECK_ON_ACCELERATORS + 3 <= 20


@pytest.mark.parametrize(("padding", "loops"), [("SAME", (1, 0)), ("CIRCULAR", (0, 0))])
def test_a_convolutions_norm_seldom_waits(padding, loops):
    functions = (
        functools.partial(f, input_shape=(28, 28), padding=padding) for f in (linalg.conv_norm, linalg.conv_norm_upper)
    )
    assert tuple(open_loops(compiled(function, on_one(3, 3, 128, 128))) for function in functions) == loops


@pytest.mark.parametrize("name", ["observe", "norms", "upper norms", "bound"])
def test_sharded_weights_stay_apart(name):
    params = [{"w": on_eight(1024, 32768, split=1)}, {"w": on_eight(32768, 10, split=0)}]
    x, y = on_eight(64, 1024), on_eight(64, dtype=np.int32)
    net = jb.trace(mlp, params, x)
    function = {
        "observe": lambda p, x, y: jb.observe(net, p, x, y, gains=True),
        "norms": lambda p, x, y: jb.spectral_norms(net, p),
        "upper norms": lambda p, x, y: jb.spectral_norms(net, p, upper=True),
        "bound": lambda p, x, y: jb.bounds.spectral_margin(net, p, jb.observe(net, p, x, y)),
    }[name]
    program = compiled(function, params, x, y)
    assert program.memory_analysis().temp_size_in_bytes < 0.25 * 4 * 1024 * 32768
    assert not re.search("all-to-all|all-gather", program.as_text()) and open_loops(program) == 0


@pytest.mark.parametrize("name", ["spectral_penalty", "path_norm_penalty", "schatten_penalty", "spectral_projection"])
def test_a_train_step_waits_only_for_each_capped_leaf(name):
    params, x = [{"w": on_one(784, 512)}, {"w": on_one(512, 10)}], on_one(128, 784)
    net = jb.trace(mlp, params, x)
    made = getattr(training, name)(net, 1.0)
    optimizer = optax.chain(optax.sgd(0.1), *[made] * (name == "spectral_projection"))
    state = jax.eval_shape(made.init, params) if name == "spectral_penalty" else None

    def step(params, state, x, y):
        def objective(params):
            loss = training.cross_entropy(net.apply(params, x), y).mean()
            if state is not None:
                return loss + made.apply(params, state)[0]
            return loss + (made(params) if name.endswith("penalty") else 0)

        return optimizer.update(jax.grad(objective)(params), optimizer.init(params), params)[0]

    state = jax.tree.map(lambda kind: on_one(*kind.shape), state)
    assert open_loops(compiled(step, params, state, x, on_one(128, dtype=np.int32))) == 2 * (
        name == "spectral_projection"
    )


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_monitor_never_waits_and_leaves_shards_apart(dtype):
    tree = {
        "up": on_eight(4, 1024, 8192, split=2, dtype=dtype),
        "heads": on_eight(4, 1024, 16, 64, split=1, dtype=dtype),
    }
    axes = {"up": optax.contrib.MuonDimensionNumbers(1, 2), "heads": optax.contrib.MuonDimensionNumbers(1, (2, 3))}
    program = compiled(functools.partial(jb.monitor, jb.matrices(tree, axes)), tree)
    assert open_loops(program) == 0 and program.memory_analysis().temp_size_in_bytes < 0.2 * 4 * 4 * 1024 * 8192
