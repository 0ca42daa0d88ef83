import contextlib
import os
from pathlib import Path
from unittest import mock

import hypothesis
import jax
import pytest
import threadpoolctl

# An operation that broadcasts across ranks, or mixes two types, is usually a mistake.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

# Nearly all the suite's time is compilation, which these flags cut to a third.
QUICK_COMPILATION = "--xla_backend_optimization_level=0" + " --xla_cpu_use_fusion_emitters=false" * (
    jax.__version_info__ < (0, 11)
)
if not os.environ.get("JAXBOUNDS_TEST_OPTIMIZED"):
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} {QUICK_COMPILATION}"):
        jax.jit(lambda: 0)()

# Idle BLAS threads spin, and would take the core of the other test process.
threadpoolctl.threadpool_limits(1)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The command line must not fill the cache of whoever runs the tests.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compilations.append(event) if event.endswith("backend_compile_duration") else None
)


@pytest.fixture
def no_compilation():
    @contextlib.contextmanager
    def block():
        before = len(compilations)
        assert before, "the listener has seen no compilation at all, so it would miss one here"
        yield
        assert len(compilations) == before

    return block


@pytest.fixture(autouse=True, scope="module")
def _few_programs():
    """Each compiled program holds memory mappings, and XLA crashes at Linux's limit of 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
