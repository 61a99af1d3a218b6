"""The few ways to collect and update. What is public is what a recipe, a collector or a control agent is given."""

from rljax.data._tasks import Task
from rljax.learners._gym._agent import Agent, Net, Replaying, within
from rljax.learners._gym._experience import Experience
from rljax.learners._objective import term
from rljax.learners._offline import Offline as Offline
from rljax.learners._online import Online as Online
from rljax.learners._reader import Reader
from rljax.learners._rollout import Rollout
from rljax.learners._steps import Steps

__all__ = ["Agent", "Experience", "Net", "Reader", "Replaying", "Rollout", "Steps", "Task", "term", "within"]
