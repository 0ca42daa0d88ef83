"""The command line's cache of compiled programs."""

import contextlib
import warnings
from typing import Any

import jax
import platformdirs


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder, show = platformdirs.user_cache_path("jaxbounds") / "compiled", warnings.showwarning
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", 2**30)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def heal_or_show(message: Any, *args: Any, **kwargs: Any) -> None:
        """JAX only warns of a damaged entry, and never replaces it. All of them can be made again."""
        if "persistent compilation cache entry" not in str(message):
            show(message, *args, **kwargs)
            return
        for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = heal_or_show
