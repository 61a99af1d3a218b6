"""From a batch to new weights: an `Objective` says what is minimised, and a `Trainer` minimises it."""

from rljax.optimizers import Optimizer
from rljax.training.loss import term
from rljax.training.objective import Objective
from rljax.training.trainer import Trainer, TrainState

__all__ = ["Objective", "Optimizer", "TrainState", "Trainer", "term"]
