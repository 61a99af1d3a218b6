"""What a source of batches is, and what all of them do alike."""

import pathlib
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import playing
from rljax.config import Stage, leaves, listed
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.data.order import Order
from rljax.data.shapes import Conventions
from rljax.data.tokenized import Tokenized
from rljax.envs.pool import EnvConfig
from rljax.errors import UsageError, require, unknown
from rljax.learners.encoder import Encoder
from rljax.learners.engine import BaseEngine, Engine
from rljax.learners.state import ActorState, PolicyState, Snapshot
from rljax.policies.protocol import Policy
from rljax.rewards import lower_case
from rljax.rewards.scorer import Scorer
from rljax.types import Batch, Field, Rollouts

SOLVER = "solver"  # the model that does all the sampling in a run that trains a verifier

AnyEngine = TypeVar("AnyEngine", bound=BaseEngine, contravariant=True)


class PolicyEncoder(Protocol):
    """What turns a source's rows into tasks for its policy."""

    @property
    def policy(self) -> Policy: ...

    def save_assets(self, folder: pathlib.Path, first_row: Row) -> None:
        """Writes what is needed to use the policy without its experiment. It is trained on `first_row`."""


class Source(Protocol[AnyEngine]):
    """A run's data, and how batches and evaluations are made of it.

    `recipe.source` makes one from the `config`, a workdir's `assets` or None, and the `objective`.
    """

    collector: Stage  # of `recipe.collect`
    scorer: Scorer | None  # of the reward functions, if it ever calls them
    trained_on: float  # the share of the held-out rows that equal a training row

    @property
    def encoder(self) -> PolicyEncoder: ...

    @property
    def tasks(self) -> Tokenized: ...

    @property
    def order(self) -> Order:
        """In which the run meets `tasks`, and those of any endless source. It knows the run's length."""

    @property
    def held_out(self) -> Tokenized: ...

    @property
    def copies(self) -> set[str]:
        """Which of "policy", "reference" and "delayed" `collect` needs on the sampling mesh."""

    def first_state(self) -> ActorState: ...

    def collect(
        self, engine: AnyEngine, weights: Snapshot, actor: ActorState, step: int
    ) -> tuple[ActorState, Batch]: ...

    def evaluate(self, engine: AnyEngine, state: PolicyState, step: int) -> Batch: ...


class TextSource(Source[Engine], Protocol):
    """That of a language model."""

    trains_verifier: bool  # the model that is trained scores solutions, and the solver writes them

    @property
    def encoder(self) -> Encoder: ...

    @property
    def models(self) -> set[str]:
        """Names that it asks for, among which are those of the other models that it needs."""


def scorer_of(
    config: ConfigDict, rows: Sequence[Row], env: EnvConfig | None = None, supplied: Sequence[str] = ()
) -> Scorer:
    """The rewards, once they and any environment have accepted the rows. A reward sees only those of its own sets.

    `supplied` names further columns that the rollout gives.
    """
    scorer = Scorer(config.rewards, {*_columns(rows, env), *supplied}, config.scoring.timeout)
    for key in ("eval.reward", "correct.reward"):
        if config[key] and config[key] not in scorer.stages:
            raise unknown(key, config[key], scorer.stages)
    evaluating = config.eval.reward or next(iter(scorer.stages))
    stage = scorer.stages[evaluating]
    if hasattr(stage.fn, "check_evaluation"):
        stage.fn.check_evaluation(evaluating, **stage.settings)
    by_set = sets.rows_by_set(rows) if any(scorer.sets.values()) else {}
    for set_name, own in by_set.items():
        _check_set(scorer, set_name, {*_columns(own, env), *supplied})
    if not Conventions.of(config.data).checks_rows:
        return scorer
    for name, stage in scorer.stages.items():
        own_rows = rows
        if scorer.sets[name]:
            own_rows = [row for set_name in scorer.sets[name] for row in by_set.get(set_name, ())]
        if own_rows and hasattr(stage.fn, "check_rows"):
            stage.fn.check_rows(own_rows, **stage.settings)
    if env and hasattr(env.env, "check_rows"):
        env.env.check_rows(rows)
    return scorer


def _columns(rows: Sequence[Row], env: EnvConfig | None) -> set[str]:
    columns = {name for row in rows for name in row} - {"prompt"}
    return columns | set(playing.COLUMNS) if env else columns


def _check_set(scorer: Scorer, set_name: str, columns: set[str]) -> None:
    """Refuses a set that no reward scores, or that lacks a column which one of its own rewards needs."""
    applying = scorer.applying_to(set_name)
    for name in applying:
        if scorer.sets[name]:
            scorer.check_columns(name, columns, f"the set {set_name!r}")
    # `smoke` adds `lower_case` to every run, and must refuse what the real run would.
    if not any(scorer.stages[name].fn is not lower_case or scorer.sets[name] for name in applying):
        others = "; ".join(f"{name} scores {', '.join(own)}" for name, own in scorer.sets.items() if own)
        what = f"the set {set_name!r}" if set_name else "rows that name no set"
        raise UsageError(
            f"No reward scores {what}: {others}. Add the set to a reward's rewards.NAME.sets, or give its file another "
            "name with NAME=FILE."
        )


def check_reward_sets(config: ConfigDict, rows: Sequence[Row]) -> None:
    """Refuses a reward for a set that the run lacks. An evaluation of other files may lack some."""
    if not Conventions.of(config.data).separates:
        return
    for key, names in leaves(config.rewards, "rewards."):
        if key.endswith(".sets") and key.count(".") == 2:
            known = set(map(sets.name_of, rows))
            for name in listed(names):
                if name not in known:
                    raise sets.unknown_set(key, name, known)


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
