"""Keeps the disk, the devices and the host busy at once, each with other checkpoints."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import threadpoolctl

from jaxbounds._base import from_all_hosts
from jaxbounds.sweeps._engine import Engine
from jaxbounds.sweeps._sources import Loaded
from jaxbounds.tables import Row

Finished = tuple[int, str, Row]
"""An entry's index, key and row. The key is empty if the entry could not be read, so that it is tried again."""


def finished_groups(
    waiting: Sequence[int], engine: Engine, load: Callable[[int], Loaded], *, together: bool
) -> Iterator[list[Finished]]:
    """In groups of one for each device of all hosts. Sharded checkpoints are computed by all of them `together`."""
    devices = jax.local_devices()[:1] if together else jax.devices()
    groups = [waiting[start : start + len(devices)] for start in range(0, len(waiting), len(devices))]

    def on(device: Any) -> Any:
        return jax.default_device(device) if len(devices) > 1 else contextlib.nullcontext()

    def load_group(group: Sequence[int]) -> list[tuple[int, Any, Loaded]]:
        own = zip(group, devices, strict=False)
        return [(index, device, load(index)) for index, device in own if device.process_index == jax.process_index()]

    def begin(entry: tuple[int, Any, Loaded]) -> Callable[[], Finished]:
        index, device, loaded = entry
        if failure := max(from_all_hosts(loaded.failure)) if together else loaded.failure:
            return lambda: (index, "", {"status": failure})
        with on(device):
            rest = engine.begin(loaded)

        def finish() -> Finished:
            with on(device):
                return index, loaded.key, rest()

        return finish

    def gathered(rows: Iterator[Finished]) -> list[Finished]:
        return [row for host in from_all_hosts(list(rows)) for row in host]

    pool = concurrent.futures.ThreadPoolExecutor(1 + 2 * jax.local_device_count())
    with _half_the_blas_threads() if len(groups) > 1 else contextlib.nullcontext(), pool:
        coming, ending = pool.submit(load_group, groups[0] if groups else []), None
        for following in [*groups[1:], []][: len(groups)]:
            own, coming = coming.result(), pool.submit(load_group, following)
            begun = list((pool.map if len(own) > 1 else map)(begin, own))
            if together:
                # All hosts must start their programs in one order, so nothing overlaps.
                yield [finish() for finish in begun]
                continue
            if ending is not None:
                yield gathered(ending)
            ending = pool.map(lambda finish: finish(), begun)
        if ending is not None:
            yield gathered(ending)


def _half_the_blas_threads() -> contextlib.AbstractContextManager[Any]:
    """They spin while idle, and would take the cores on which the next checkpoint's pass runs."""
    libraries = threadpoolctl.ThreadpoolController().select(user_api="blas")
    return libraries.limit(limits=max(1, min((info["num_threads"] for info in libraries.info()), default=1) // 2))
