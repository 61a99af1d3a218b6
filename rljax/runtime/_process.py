"""What concerns the whole process: its messages, its compile cache and its memory."""

import ctypes
import platform

from ml_collections import ConfigDict

from rljax.runtime import _compile_cache, _display


def prepare_process(config: ConfigDict) -> None:
    _display.show_messages()
    _compile_cache.enable(config.compile_cache)


def release_memory() -> None:
    """Hands freed memory back to the system. Compiling and saving each leave about a gigabyte that glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
