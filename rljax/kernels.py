"""Whether fused kernels may be used.

`RLJAX_KERNELS=0` in the environment forces the plain path everywhere. It is read when a program is traced. Within
a process, `plain()` does the same.
"""

import contextlib
import functools
import importlib
import os

import jax

from rljax import cards

SWITCH = "RLJAX_KERNELS"
# It is part of the key of jit's caches, so a function that was traced with kernels is traced again without.
_PLAIN = jax.make_user_context(False)


def plain() -> contextlib.AbstractContextManager[object]:
    """A context in which this thread's programs use no fused kernel. It is for checking the kernels."""
    return _PLAIN(True)


def enabled() -> bool:
    """Whether the user allows fused kernels."""
    return not _PLAIN.value and os.environ.get(SWITCH, "1").lower() not in ("0", "false", "off")


def gpu() -> cards.Card | None:
    """The card that the program is for, if kernels are allowed and run on it: Ampere or later."""
    card = cards.current()
    return card if enabled() and card and card.bfloat16 else None


def triton() -> bool:
    """Whether the program may use our own GPU kernels. Import their modules only if so."""
    return gpu() is not None and _has_triton()


@functools.cache
def _has_triton() -> bool:
    """Whether jax still has Pallas's Triton back end, which it has deprecated."""
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return False
    return True
