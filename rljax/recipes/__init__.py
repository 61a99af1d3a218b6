"""Named methods. Each is a few lines that name the functions it is made of."""

from rljax.recipes._catalog import METHODS
from rljax.recipes._defaults import online_config
from rljax.recipes._online import grpo, online

__all__ = ["METHODS", "grpo", "online", "online_config"]
