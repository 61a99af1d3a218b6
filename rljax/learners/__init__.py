"""The ways to collect data and update a model. A recipe picks one and fills in its stages."""

from rljax.learners._objective import term
from rljax.learners._online import Online, sample_groups

__all__ = ["Online", "sample_groups", "term"]
