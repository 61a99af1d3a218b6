"""The methods that a variant can name, which are the rows of `rljax list`."""

from collections.abc import Callable
from typing import NamedTuple

from ml_collections import ConfigDict

from rljax.recipes import _online


class Method(NamedTuple):
    recipe: Callable[[], ConfigDict]
    experiment: str  # a shipped one that runs it
    paper: str


METHODS = {
    "grpo": Method(_online.grpo, "arithmetic", "DeepSeekMath, arXiv:2402.03300"),
}
