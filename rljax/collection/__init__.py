"""Making batches: sampling and scoring responses, playing episodes, and asking frozen models."""

from rljax.collection.assembly import of_samples
from rljax.collection.episode import Episode
from rljax.collection.path_rollout import PathRollout
from rljax.collection.playing import Playing
from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.collection.scoring import Scoring
from rljax.collection.solution_steps import Steps
from rljax.collection.turn_index import TurnIndex

__all__ = ["Episode", "PathRollout", "Playing", "Reader", "Rollout", "Scoring", "Steps", "TurnIndex", "of_samples"]
