"""Keeping compiled programs between runs."""

import re
import warnings
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from rljax.runtime.workdir import storage

_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '([\w.<>-]+)'")


def enable(folder: str, workdir: epath.PathLike = "") -> None:
    """Turns on JAX's persistent compilation cache in `folder`, unless that is empty or the user has chosen another.

    With "auto" it is in the home folder, or in the workdir if that is in a bucket or the run has several processes.
    """
    if folder == "auto":  # a spot machine's disk does not last, and only the first of many processes writes the cache
        in_workdir = workdir and (storage.is_remote(workdir) or jax.process_count() > 1)
        folder = f"{workdir}/compiled" if in_workdir else "~/.cache/rljax/compiled"
    if folder and not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        compilation_cache.set_cache_dir(str(storage.resolve(folder)))
        if storage.is_remote(folder):  # XLA's own cache of GPU tuning cannot reach a bucket
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    _delete_damaged_entries_on_warning()


def _delete_damaged_entries_on_warning() -> None:
    """JAX does not write entries atomically, and never replaces one that a kill has torn. It only warns of it."""
    show_warning = warnings.showwarning
    if getattr(show_warning, "mends_cache", False):
        return

    def mend(message: Any, *details: Any, **more: Any) -> None:
        damaged = _DAMAGED.match(str(message))
        if not damaged:
            show_warning(message, *details, **more)
            return
        folder = epath.Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
        for entry in folder.glob(f"{damaged[1]}-*"):
            entry.unlink(missing_ok=True)

    mend.mends_cache = True  # type: ignore[attr-defined]
    warnings.showwarning = mend
