"""Whether an experiment fits the devices at hand or a TPU slice, by the compiler's own account. It needs no weights."""

from rljax.planning.planner import plan

__all__ = ["plan"]
