"""Batches for models that score a solution as it goes: written steps, or a fixed solver's samples with labels.

The solver does all the sampling, and the model that is trained is the verifier of any search.
"""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import Reader, Rollout, assembly
from rljax.collection.reader import SUMMARIES
from rljax.collection.scoring import mean
from rljax.config import Stage
from rljax.data.json_rows import Row
from rljax.data.sets import name_of
from rljax.data.step_rows import StepWriter, as_solution
from rljax.data.tasks import Task
from rljax.data.tokenized import Tokenized
from rljax.errors import require
from rljax.evaluation.searching import VERIFIER
from rljax.learners import _held_out
from rljax.learners.encoder import Encoder
from rljax.learners.engine import Engine, Stream, run_key
from rljax.learners.sources.sampled import Sampled
from rljax.learners.sources.source import SOLVER
from rljax.learners.sources.written import Written
from rljax.learners.state import PolicyState, Snapshot
from rljax.models import LanguageModel
from rljax.models.packed import bucket
from rljax.training import Objective
from rljax.types import Batch, Metrics, Rollouts


class WrittenSteps(Written):
    """The `Source` of rows of the kind "steps"."""

    trains_verifier = True

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        super().__init__(config, assets, objective, _step_reading(config))
        labelled = any(label is not None for row in self.tasks.rows for label in row["labels"][0])
        require(
            labelled or "step_labels" not in objective.needs,
            "This method needs a label for steps, but the rows have only outcomes. implicit_prm can learn from "
            "outcomes alone.",
        )

    def _grouped(self, row: Row) -> Row:
        return as_solution(row, self.config.boundaries.separator)

    def _writer(self) -> StepWriter:
        return _step_writer(self.encoder)

    @property
    def models(self) -> set[str]:
        return super().models | {SOLVER} if self.config.search.methods else super().models

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        batch = self.batch_of(_held_out.chosen(self.config, self.held_out))
        weights = engine.snapshot(state.train.policy, _verifier_copies(engine.config, self.objective))
        names = _held_out.set_names(self.held_out, batch)
        return _reported(engine, state, _verifier(engine, weights), batch, names, self.prompts, step)


class LabelledSamples(Sampled):
    """The `Source` whose collector labels the solver's samples.

    That can also ask for `verifier`, the trained model as it is, and for `labelled`, which makes a batch of solutions.
    """

    trains_verifier = True
    inputs = Sampled.inputs | {VERIFIER, "labelled"}

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        super().__init__(config, assets, objective, _step_reading(config))

    @property
    def copies(self) -> set[str]:
        return super().copies | _verifier_copies(self.config, self.objective)

    @property
    def models(self) -> set[str]:
        return super().models | {SOLVER}

    def _writer(self, engine: Engine, weights: Snapshot) -> LanguageModel:
        return engine.lent[SOLVER].model

    def _models(self, engine: Engine, weights: Snapshot) -> dict[str, object]:
        return super()._models(engine, weights) | {VERIFIER: _verifier(engine, weights), "labelled": self._labelled}

    def _labelled(
        self,
        tasks: Sequence[Task],
        steps: Sequence[Sequence[Sequence[str]]],
        labels: Sequence[Sequence[Sequence[float | None]]],
    ) -> Rollouts:
        """The batch of each task's solutions, which are lists of texts, with a number or None for each step."""
        writer = _step_writer(self.encoder)
        examples = []
        for task, solutions, their_labels in zip(tasks, steps, labels, strict=True):
            (example,) = writer({"prompt": task.row["prompt"], "responses": solutions, "labels": their_labels})
            examples.append(dataclasses.replace(example, id=task.id))
        batch = assembly.written(examples, bucket(max(map(len, steps)), 2))
        lengths = batch.prompt_mask.sum(-1, keepdims=True) + batch.mask.sum(-1)
        return batch.replace(valid=batch.valid & (lengths <= self.encoder.policy.model.architecture.max_positions))

    def _metrics(self, rollout: Rollout, batch: Rollouts) -> Metrics:
        scored = [row for row in rollout.transcripts if row["reward"] is not None]
        rewards = np.array([row["reward"] for row in scored])
        names = np.array(list(map(name_of, scored)), object)
        of_sets = {f"reward/mean/{name}": mean(rewards[names == name]) for name in self.order.named_sets}
        return {**rollout.counts, "reward/mean": mean(rewards), **of_sets}

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        config = self.config
        weights = engine.snapshot(state.train.policy, self.copies)
        key = run_key(config.seed, Stream.EVALUATING, 1)
        with engine.on_sampling_device():
            rollout = engine.rollout(self._writer(engine, weights), state.actor, key, step, config.eval.samples)
            inputs = {
                "rollout": rollout,
                "tasks": _held_out.chosen(config, self.held_out),
                "rng": np.random.default_rng(0),
                "recipe": config.recipe,
            }
            batch = self.collector(self._models(engine, weights) | inputs)
        names = _held_out.set_names(self.held_out, batch)
        result = _reported(engine, state, _verifier(engine, weights), batch, names, self.held_out, step)
        return dataclasses.replace(result, metrics=rollout.logged_means() | result.metrics)


def _step_reading(config: ConfigDict) -> Mapping[str, object]:
    """The `Architecture.steps` of the verifier: how its text is written, and how its scores are read."""
    recipe = config.recipe
    require(recipe.summary in ("", *SUMMARIES), f"recipe.summary must be one of {', '.join(SUMMARIES)}.")
    if not recipe.summary:  # it scores every token
        return {}
    reading = {
        "separator": config.boundaries.separator,
        "summary": recipe.summary,
        "chat": config.data.chat,
        "template_args": config.model.template_args.to_dict(),
    }
    if not recipe.scorer:
        reading["beta"] = recipe.losses.steps.get("beta", 1.0)
    return reading


def _step_writer(encoder: Encoder) -> StepWriter:
    separator = encoder.config.boundaries.separator
    tokenizer = encoder.policy.tokenizer
    known = tokenizer(separator, add_special_tokens=False)["input_ids"]
    require(known, f"The tokenizer has no token for boundaries.separator, {separator!r}.")
    return StepWriter(tokenizer, encoder.encode_prompts, separator)


def _verifier_copies(config: ConfigDict, objective: Objective) -> set[str]:
    """A language model scores by its log-ratio to the reference."""
    if config.recipe.scorer or not objective.needs_reference:
        return {"policy"}
    return {"policy", "reference"}


def _verifier(engine: Engine, weights: Snapshot) -> Reader:
    return engine.reader(weights.models["policy"], engine.encoder.policy.tokenizer, weights.models.get("reference"))


def _reported(
    engine: Engine,
    state: PolicyState,
    verifier: Reader,
    batch: Rollouts,
    names: Sequence[str],
    prompts: Tokenized[Task] | None,
    step: int,
) -> Batch:
    """`recipe.report` on a held-out batch whose groups are of the sets `names`, and any search on the `prompts`."""
    batch = batch.adding(scores=verifier.token_scores(batch))
    scored = batch.valid & ~np.isnan(batch.extras["scores"]).any(-1)
    arrays = {name: array for name, array in batch.named().items() if batch.field(name).per_response}

    def report(groups: np.ndarray) -> Metrics:
        rows = {name: array[groups][scored[groups]] for name, array in arrays.items()}
        return Stage.of(engine.config.recipe.report)(rows) | {"too_long": int((batch.valid & ~scored)[groups].sum())}

    metrics = _held_out.set_scores(engine)(report, names)
    if not engine.config.search.methods:
        return Batch(None, metrics, [])
    assert prompts
    readers = engine.lent | {VERIFIER: verifier}
    searched = _held_out.by_sampling(engine, state, prompts, step, engine.lent[SOLVER].model, readers)
    return dataclasses.replace(searched, metrics=metrics | searched.metrics)
