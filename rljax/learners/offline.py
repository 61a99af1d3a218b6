"""The learner of methods that train on written responses: SFT, preferences and reward models."""

import dataclasses
import functools
import logging
import pathlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.rollout import mean
from rljax.config import Stage, at_least
from rljax.data import loading
from rljax.data.examples import Example, Writer, as_group, encode_examples
from rljax.data.fields import comparisons
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.errors import UsageError, require
from rljax.evaluation import accuracy
from rljax.learners import text
from rljax.types import Batch, Memory, Rollouts, State

log = logging.getLogger("rljax")

KEPT = "kept_reference"  # the key of the state that holds the reference's log-probabilities


def as_written(batch_of: Callable[[Sequence[Example]], Rollouts], examples: Sequence[Example]) -> Rollouts:
    """The plain way to collect: the step's examples as they are."""
    return batch_of(examples)


class Offline(text.TextLearner):
    """Implements `types.Learner`. A step takes `rollout.prompts` examples."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        text.check_sizes(config)
        at_least(config, 1, "data.max_tokens")
        require(not config.staleness, "This method samples nothing, so staleness must be 0.")
        require(config.rollout.temperature == 1, "This method samples nothing, so rollout.temperature must be 1.")
        recipe = config.recipe
        require(
            not config.env.make,
            f"This method trains on {recipe.kind}, which an environment does not have. Choose an online method, or one "
            "that reads episodes: sft, filtered_bc, mc_returns or ilql.",
        )
        require(not recipe.reset_reference, "This method keeps the reference's outputs, so reset_reference must be 0.")
        self.config = config
        self.assets = assets
        loaded = loading.load_rows(config.data, recipe.kind, takes_chats=self.takes_chats)
        self.trained_on = loaded.trained_on
        train = list(map(self.grouped, loaded.train))
        held_out = list(map(self.grouped, loaded.held_out))

        def arranged(rows: list[Row], split: str) -> list[Row]:
            inputs = {"rows": rows, "split": split, "train": train, "rng": np.random.default_rng(0)}
            return Stage.of(recipe.arrange)(inputs) if recipe.arrange else rows

        require(config.rewards or not config.search.methods, "To evaluate a search, the experiment needs a reward.")
        samples = config.search.methods or (config.eval.reward and not recipe.scorer and recipe.kind != "steps")
        prompts = []
        if samples:
            prompts = arranged(loading.load_rows(config.data, takes_chats=self.takes_chats).held_out, "prompts")
        splits = {"training": arranged(train, "train"), "held-out": arranged(held_out, "test")}
        super().__init__(config, assets, text.scorer_of(config, prompts) if samples else None)
        known = {"batch_of", "examples", "all_examples", "outputs", "tokenizer", "cursor", "memory"}
        self.collector.check({*known, *recipe.models, *config.needs})
        self.prompts = self.as_tasks(prompts, "held-out") if samples else None

        writer = self.writer()
        limit = min(config.data.max_tokens, self.policy.model.architecture.max_positions)
        for split, rows in splits.items():
            require(rows, f"This method finds nothing to use among the {split} rows.")
        lazy = Conventions.of(config.data).lazy and "all_examples" not in self.collector.needs
        self.tasks, self.held_out = (
            encode_examples(rows, writer, limit, split, len(rows[0]["responses"]) > 1 and recipe.kind != "labels", lazy)
            for split, rows in splits.items()
        )
        self.group_size = max(len(row["responses"]) for row in [*self.tasks.rows, *self.held_out.rows])
        self.width = limit
        if not self.tasks.lazy and not self.held_out.lazy:
            self.width = max(len(x) for example in [*self.tasks, *self.held_out] for x in example.responses)
        self._held_out_reference: dict[int, np.ndarray] = {}
        self.order = self.order_of(self.tasks)
        count = config.steps * config.rollout.prompts
        epochs = f"{config.steps} steps of {config.rollout.prompts} make {count / len(self.tasks):.3g} epochs"
        log.info(f"{len(self.tasks)} training examples, so {epochs}.")

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Where each example's log-probabilities begin, among those that are kept."""
        return np.cumsum([0, *(sum(map(len, example.responses)) for example in self.tasks)])

    def grouped(self, row: Row) -> Row:
        return as_group(row)

    def writer(self) -> Callable[[Row], list[Example]]:
        writer = Writer(self.template, self.config.recipe.scorer)
        return Conventions.of(self.config.data).example_encoder(self, writer)

    def abstract_state(self) -> State:
        # A large set seldom comes up twice, and its lengths are not known in advance.
        keeps = "ref_logprobs" in self.updater.objective.needs and not self.tasks.lazy
        return super().abstract_state() | ({KEPT: Memory({})} if keeps else {})

    def batch_of(self, examples: Sequence[Example]) -> Rollouts:
        beats = np.zeros((len(examples), self.group_size, self.group_size), bool)
        for preferred, example in zip(beats, examples, strict=True):
            for winner, loser in comparisons(example.row):
                preferred[winner, loser] = True
        margin = np.array([example.row.get("margin") or 0 for example in examples], np.float32)
        return assembly.written(examples, self.group_size, self.width).adding(beats=beats, margin=margin)

    def collect(self, state: State, step: int) -> tuple[State, Batch]:
        cursor = state["cursor"]
        drawn = self.tasks.draw(self.order, cursor, self.config.rollout.prompts)
        state = text.with_own_memory(state)
        inputs = {
            "batch_of": self.batch_of,
            "examples": drawn.items,
            "all_examples": self.tasks.first,
            "outputs": lambda batch, names: self._outputs(state, state["params"], batch, names),
            "tokenizer": self.policy.tokenizer,
            "cursor": cursor,
            "memory": state.get("collector", Memory({})).value,
        }
        batch = text.checked(self.collector(self.lent | inputs))
        if KEPT in state:
            batch = batch.adding(ref_logprobs=self._kept_reference(state, batch))
        metrics = {"epoch": drawn.cursor / len(self.tasks), "length/mean": mean(batch.mask.sum(-1)[batch.valid])}
        if self.tasks.lazy:
            metrics["data/skipped"] = drawn.skipped
        return state | {"cursor": drawn.cursor}, Batch(batch, metrics, [])

    def _kept_reference(self, state: State, batch: Rollouts) -> np.ndarray:
        """The reference runs on an example only the first time that it comes up."""
        kept = state[KEPT].value
        ids = batch.extras["task_ids"]
        real = batch.turn_ids >= 0
        if not kept:
            kept.update(known=np.zeros(len(self.tasks), bool), logprobs=np.zeros(self._starts[-1], np.float32))
        new = ~kept["known"][ids]
        found = np.zeros(real.shape, np.float32)
        if new.any():
            unseen = batch.replace(valid=batch.valid & new[:, None])
            found = self._outputs(state, self.updater.reference(state), unseen, ())["logprobs"]
        for p, i in enumerate(ids):
            place = kept["logprobs"][self._starts[i] : self._starts[i + 1]]
            if not kept["known"][i]:
                place[:] = found[p][real[p]]
                kept["known"][i] = True
            found[p][real[p]] = place
        return found

    def _outputs(self, state: State, params: Any, batch: Rollouts, names: Collection[str]) -> dict[str, np.ndarray]:
        return self.updater.network.read(
            params, self.updater.fixed(state), batch, batch.valid, names, self.updater.budget
        )

    def evaluate_held_out(self, state: State, step: int) -> Batch:
        examples = self.evaluated(self.held_out)
        size = 4 * self.config.rollout.prompts
        scores = np.concatenate([self._scores(state, examples[i : i + size], i) for i in range(0, len(examples), size)])
        written = accuracy.summarise(examples, scores, self.config.recipe.kind)
        if not self.prompts:
            return written
        sampled = self.evaluate_by_sampling(state, self.prompts, step)
        return dataclasses.replace(sampled, metrics=written.metrics | sampled.metrics)

    def _scores(self, state: State, examples: Sequence[Example], start: int) -> np.ndarray:
        """[P, G]: what `recipe.score` makes of each response."""
        score = Stage.of(self.config.recipe.score)
        batch = self.batch_of(examples)
        names = score.needs & set(self.updater.objective.outputs)
        arrays = batch.named() | self._outputs(state, state["params"], batch, names)
        if "ref_logprobs" in score.needs:
            if not self.updater.reference(state):
                raise UsageError("recipe.score needs the reference, which none of the recipe's losses keeps.")
            if start not in self._held_out_reference:
                self._held_out_reference[start] = self._outputs(state, self.updater.reference(state), batch, ())[
                    "logprobs"
                ]
            arrays["ref_logprobs"] = self._held_out_reference[start]
        return np.asarray(score(arrays | {"head": self.updater.network.head(state["params"])}))
