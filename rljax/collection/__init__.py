"""Making batches: sampling and scoring responses, playing episodes, and asking frozen models."""

from rljax.collection.assembly import of_samples
from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.collection.solution_steps import Steps

__all__ = ["Reader", "Rollout", "Steps", "of_samples"]
