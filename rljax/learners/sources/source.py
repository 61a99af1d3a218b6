"""What a source of batches is, and what all of them do alike."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import playing
from rljax.config import Stage
from rljax.data import tasks
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.data.tasks import Task
from rljax.data.tokenized import Tokenized
from rljax.envs.pool import EnvConfig
from rljax.errors import require, unknown
from rljax.learners.encoder import Encoder
from rljax.learners.engine import Engine
from rljax.learners.state import ActorState, Snapshot, TextState
from rljax.rewards.scorer import Scorer
from rljax.types import Batch, Field, Rollouts

SOLVER = "solver"  # the model that does all the sampling in a run that trains a verifier


class Source(Protocol):
    """A run's data, and how batches and evaluations are made of it.

    `recipe.source` makes one from the `config`, a workdir's `assets` or None, and the `objective`.
    """

    encoder: Encoder
    collector: Stage  # of `recipe.collect`
    scorer: Scorer | None  # of the reward functions, if it ever calls them
    trained_on: float  # the share of the held-out rows that equal a training row
    trains_verifier: bool  # the model that is trained scores solutions, and the solver writes them

    @property
    def tasks(self) -> Tokenized[Task] | Tokenized[Example]: ...

    @property
    def held_out(self) -> Tokenized[Task] | Tokenized[Example]: ...

    @property
    def copies(self) -> set[str]:
        """Which of "policy", "reference" and "delayed" `collect` needs on the sampling mesh."""

    @property
    def models(self) -> set[str]:
        """Names that it asks for, among which are those of the other models that it needs."""

    def first_state(self) -> ActorState: ...

    def collect(self, engine: Engine, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]: ...

    def evaluate(self, engine: Engine, state: TextState, step: int) -> Batch: ...


def scorer_of(config: ConfigDict, rows: Sequence[Row], env: EnvConfig | None = None) -> Scorer:
    """The rewards, once they and any environment have accepted the rows."""
    columns = {name for row in rows for name in row} - {"prompt"}
    if env:
        columns |= set(playing.COLUMNS)
    scorer = Scorer(config.rewards, columns, config.scoring.timeout)
    for key in ("eval.reward", "correct.reward"):
        if config[key] and config[key] not in scorer.stages:
            raise unknown(key, config[key], scorer.stages)
    if not Conventions.of(config.data).checks_rows:
        return scorer
    for stage in scorer.stages.values():
        if hasattr(stage.fn, "check_rows"):
            stage.fn.check_rows(rows, **stage.settings)
    if env and hasattr(env.env, "check_rows"):
        env.env.check_rows(rows)
    return scorer


def order_of(config: ConfigDict, rows: Sequence[Row]) -> Callable[[int], int]:
    """The id of the task at each position of the run."""
    return tasks.ordered(rows, config.seed, config.data.curriculum, config.steps * config.rollout.prompts)


def checked(batch: Rollouts, collector: Stage) -> Rollouts:
    """What a collector returned, with the fields that it has declared, if its arrays fit them."""
    require(isinstance(batch, Rollouts), f"recipe.collect must return a batch, not a {type(batch).__name__}.")
    count = len(batch.tokens)
    for name, array in batch.extras.items():
        require(
            np.shape(array)[:1] in ((), (count,)),
            f"recipe.collect added {name!r} with the shape {np.shape(array)}, to a batch of {count} prompts.",
        )
    added = getattr(collector.fn, "adds", {})
    return batch.declaring(**{name: field for name, field in added.items() if isinstance(field, Field)})
