"""From rewards to advantages. Pure array functions."""

from rljax.advantages._group import group_relative

__all__ = ["group_relative"]
