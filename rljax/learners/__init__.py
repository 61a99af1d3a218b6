"""The few ways to collect and update. What is public is what a recipe, a collector or a control agent is given."""

from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.collection.solution_steps import Steps
from rljax.control.agent import Agent, Net, Replaying, within
from rljax.control.replay import Experience
from rljax.data.tasks import Task
from rljax.learners.offline import Offline as Offline
from rljax.learners.online import Online as Online
from rljax.training.objective import term

__all__ = ["Agent", "Experience", "Net", "Reader", "Replaying", "Rollout", "Steps", "Task", "term", "within"]
