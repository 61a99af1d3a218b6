"""The learners of models that score a solution as it goes: from written steps, or from a fixed solver's samples."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.reader import SUMMARIES, Reader
from rljax.collection.rollout import Rollout
from rljax.config import Stage
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.step_rows import StepWriter, as_solution
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.evaluation import searching
from rljax.learners import text
from rljax.learners.offline import Offline
from rljax.learners.online import Online
from rljax.models import Decoder, packed
from rljax.types import Batch, Metrics, Rollouts, State

SOLVER = "solver"


class _Verifying(text.TextLearner):
    """The solver does all sampling, and the model that is trained is the verifier of any search."""

    own_models = (searching.VERIFIER,)

    def step_reading(self) -> dict[str, Any]:
        recipe = self.config.recipe
        require(recipe.summary in ("", *SUMMARIES), f"recipe.summary must be one of {', '.join(SUMMARIES)}.")
        reading = {"separator": self.config.boundaries.separator, "summary": recipe.summary}
        reading |= {"chat": self.config.data.chat, "template_args": self.config.model.template_args.to_dict()}
        scale = {} if recipe.scorer else {"beta": recipe.losses.steps.get("beta", 1.0)}
        return reading | scale if recipe.summary else {}

    def step_writer(self) -> StepWriter:
        separator = self.config.boundaries.separator
        known = self.policy.tokenizer(separator, add_special_tokens=False)["input_ids"]
        require(known, f"The tokenizer has no token for boundaries.separator, {separator!r}.")
        return StepWriter(self.policy.tokenizer, self.encode_prompts, separator)

    def lend(self, name: str, source: Any) -> None:
        super().lend(name, source)
        if name == SOLVER:
            a = self.lent[name].model.architecture
            require(not a.labels and not a.steps, "A reward model cannot be the solver. Set recipe.models.solver.path.")
            self.policy.check_same_tokens(name, self.lent[name].tokenizer)

    def rollout(self, state: State, model: Decoder, *more: Any) -> Rollout:  # type: ignore[override]
        return super().rollout(state, self.lent[SOLVER].model, *more)

    def readers(self, state: State) -> dict[str, Reader]:
        model = state["models"]["policy"] if "models" in state else self.on_sampling_mesh(state, state["params"], False)
        start = None if self.config.recipe.scorer else self.updater.reference(state)
        reference = self.on_sampling_mesh(state, start, copy=False) if start else None
        return self.lent | {searching.VERIFIER: self.reader(model, self.policy.tokenizer, reference)}

    def reported(self, state: State, batches: Sequence[Rollouts], held_out: Any, step: int) -> Batch:
        """`recipe.report` on all the held-out `batches`, and any search."""
        verifier = self.readers(state)[searching.VERIFIER]
        batch = Rollouts.join([x.adding(scores=verifier.token_scores(x)) for x in batches])
        scored = batch.valid & ~np.isnan(batch.extras["scores"]).any(-1)
        metrics = Stage.of(self.config.recipe.report)({n: x[scored] for n, x in batch.named().items() if _by_row(n, x)})
        metrics["too_long"] = int((batch.valid & ~scored).sum())
        if not self.config.search.methods:
            return Batch(None, metrics, [])
        searched = self.evaluate_by_sampling(state, held_out, step)
        return dataclasses.replace(searched, metrics=metrics | searched.metrics)


def _by_row(name: str, x: np.ndarray) -> bool:
    return x.ndim > 1 and not name.startswith("prompt_")


class Stepwise(_Verifying, Offline):
    """Trains on rows of the kind "steps"."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        super().__init__(config, assets)
        labelled = any(x is not None for row in self.tasks.rows for x in row["labels"][0])
        require(
            labelled or "step_labels" not in self.updater.objective.needs,
            "This method needs a label for steps, and the rows have only outcomes. implicit_prm learns from those.",
        )

    def uses(self, name: str) -> bool:
        return bool(self.config.search.methods) if name == SOLVER else super().uses(name)

    def grouped(self, row: Row) -> Row:
        return as_solution(row, self.config.boundaries.separator)

    def writer(self) -> Any:
        return self.step_writer()

    def evaluate_held_out(self, state: State, step: int) -> Batch:
        return self.reported(state, [self.batch_of(self.evaluated(self.held_out))], self.prompts, step)


class Labelling(_Verifying, Online):
    """Its collector labels the solver's samples. It can also ask for `verifier`, the model as it is, and `labelled`."""

    more_inputs = (searching.VERIFIER, "labelled")

    def uses(self, name: str) -> bool:
        return name == SOLVER or super().uses(name)

    def collector_inputs(self, state: State) -> dict[str, Any]:
        return self.readers(state) | {"labelled": self._labelled}

    def _labelled(self, tasks: Sequence[Task], steps: Sequence[Any], labels: Sequence[Any]) -> Rollouts:
        """The batch of each task's solutions, which are lists of texts, with a number or None for each step."""
        writer = self.step_writer()
        examples = list[Example]()
        for task, responses, own in zip(tasks, steps, labels, strict=True):
            (example,) = writer({"prompt": task.row["prompt"], "responses": responses, "labels": own})
            examples.append(dataclasses.replace(example, id=task.id))
        batch = assembly.written(examples, packed.bucket(max(map(len, steps)), 2))
        lengths = batch.prompt_mask.sum(-1, keepdims=True) + batch.mask.sum(-1)
        return batch.replace(valid=batch.valid & (lengths <= self.policy.model.architecture.max_positions))

    def described(self, rollout: Rollout, rollouts: Rollouts) -> Metrics:
        rewards = [row["reward"] for row in rollout.transcripts if row["reward"] is not None]
        return {**rollout.counts, "reward/mean": float(np.mean(rewards)) if rewards else np.nan}

    def evaluate_held_out(self, state: State, step: int) -> Batch:
        tasks = self.evaluated(self.held_out)
        key = self.key(text.EVALUATING, 1)
        with jax.default_device(self.placement.sampling.local_devices[0]):
            rollout = self.rollout(state, self.model(state), self.sampler, self.config.eval.samples, key, step)
            inputs = {"rollout": rollout, "tasks": tasks, "rng": np.random.default_rng(0), "recipe": self.config.recipe}
            batch = self.collector(self.collector_inputs(state) | inputs)
        return self.reported(state, [batch], self.held_out, step)
