"""Batches of written responses, for SFT, preferences and reward models."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.scoring import mean
from rljax.config import Stage, at_least
from rljax.data import loading, trained_before
from rljax.data.examples import Example, Writer, as_group, encode_examples
from rljax.data.input_template import InputTemplate
from rljax.data.json_rows import Row
from rljax.data.order import Order
from rljax.data.rankings import comparisons
from rljax.data.shapes import Conventions
from rljax.data.streams import Rows
from rljax.data.tokenized import Tokenized
from rljax.errors import require
from rljax.evaluation import accuracy
from rljax.evaluation.by_set import SetScores
from rljax.learners import _held_out
from rljax.learners.encoder import Encoder
from rljax.learners.engine import Engine
from rljax.learners.sources import set_reports
from rljax.learners.sources.source import checked, scorer_of
from rljax.learners.state import ActorState, PolicyState, Snapshot
from rljax.policies import making
from rljax.training import Objective, Trainer, TrainState
from rljax.types import Batch, HostData, Rollouts

_INPUTS = {"batch_of", "examples", "all_examples", "outputs", "tokenizer", "cursor", "memory"}  # of a collector


def as_written(batch_of: Callable[[Sequence[Example]], Rollouts], examples: Sequence[Example]) -> Rollouts:
    """The plain way to collect: the step's examples as they are."""
    return batch_of(examples)


class _ScorerEncoder(Encoder):
    """The `Encoder` of a reward model, which has the recipe's `template` and `dimensions`."""

    @functools.cached_property
    def described(self) -> making.Described:
        config = self.config
        recipe = config.recipe
        template = (recipe.template or None) if "template" in recipe else ""
        scoring = making.Scoring(template, tuple(recipe.get("dimensions", ())))
        return making.of_config(config.model, self.assets, True, self.steps, config.seed, scoring)


class Written:
    """The `Source` of offline methods. A step takes `rollout.prompts` examples. `steps` is for `Encoder`."""

    trains_verifier = False

    def __init__(
        self,
        config: ConfigDict,
        assets: pathlib.Path | None,
        objective: Objective,
        steps: Mapping[str, object] | None = None,
    ):
        _check(config)
        recipe = config.recipe
        self.config = config
        self.objective = objective
        self.encoder = (_ScorerEncoder if recipe.scorer else Encoder)(config, assets, steps=steps)
        self.collector = Stage.of(recipe.collect)
        self.collector.check({*_INPUTS, *recipe.models, *config.needs})
        splits = loading.load_rows(config.data, recipe.kind, takes_chats=self.encoder.takes_chats)
        self.trained_on = splits.trained_on
        train = list(map(self._grouped, splits.train))
        held_out = list(map(self._grouped, splits.held_out))

        self.scorer = None
        self.prompts = None  # held out, if the model is also evaluated by its samples
        if config.search.methods or (config.eval.reward and not recipe.scorer and recipe.kind != "steps"):
            as_prompts = loading.load_rows(config.data, takes_chats=self.encoder.takes_chats)
            rows = trained_before.untrained_prompts(config.data, as_prompts, splits)
            rows = self._arranged(rows, "prompts", train)
            self.scorer = scorer_of(config, rows)
            self.prompts = self.encoder.as_tasks(rows, "held-out")

        training_rows = self._arranged(train, "train", train)
        held_out_rows = self._arranged(held_out, "test", train)
        require(training_rows, "This method finds nothing to use among the training rows.")
        require(held_out_rows, "This method finds nothing to use among the held-out rows.")
        limit = self._most_tokens
        self.tasks = self._encoded(training_rows, "training", limit)
        self.held_out = self._encoded(held_out_rows, "held-out", limit)
        self.group_size = max(len(row["responses"]) for row in [*self.tasks.rows, *self.held_out.rows])
        self.order = Order(config, self.tasks, {name: self._endless(rows) for name, rows in splits.endless.items()})
        self._check_order()
        self.width = limit
        if self._knows_all_examples and not self.held_out.lazy:
            self.width = max(len(tokens) for example in [*self.tasks, *self.held_out] for tokens in example.responses)
        self._held_out_reference: dict[int, np.ndarray] = {}  # by the place of a batch's first example

    @property
    def _most_tokens(self) -> int:
        return min(self.config.data.max_tokens, self.encoder.policy.model.architecture.max_positions)

    @property
    def _knows_all_examples(self) -> bool:
        return not self.tasks.lazy and not self.order.is_endless

    def _endless(self, start: Rows) -> Rows:
        """An endless set's rows as groups. Every batch has one shape, so none may be larger than those at the start."""

        def groups() -> Iterator[Row]:
            for row in map(self._grouped, start()):
                require(
                    len(row["responses"]) <= self.group_size,
                    f"A row of the endless source has {len(row['responses'])} responses, and none of its first rows "
                    f"had more than {self.group_size}.",
                )
                yield row

        return groups

    def _check_order(self) -> None:
        needs = self.collector.needs
        if self.config.recipe.arrange or "all_examples" in needs:
            self.order.require_finite("This method")
        require(
            not (self.config.data.shares and {"all_examples", "cursor"} <= needs),
            "This method chooses its own order of the examples, so it cannot follow data.shares. Leave data.shares "
            "empty.",
        )

    def _grouped(self, row: Row) -> Row:
        return as_group(row)

    @functools.cached_property
    def input_template(self) -> InputTemplate | None:
        """The one that is stored with the reward model, so that its later users read what it was trained on."""
        text = self.encoder.policy.model.architecture.input_template
        return InputTemplate(text) if text else None

    def _writer(self) -> Callable[[Row], list[Example]]:
        writer = Writer(self.encoder.template, self.config.recipe.scorer, self.input_template)
        return Conventions.of(self.config.data).example_encoder(self.encoder, writer)

    def _arranged(self, rows: list[Row], split: str, train: list[Row]) -> list[Row]:
        if not self.config.recipe.arrange:
            return rows
        inputs = {"rows": rows, "split": split, "train": train, "rng": np.random.default_rng(0)}
        inputs["columns"] = self.input_template.columns if self.input_template else ()
        return Stage.of(self.config.recipe.arrange)(inputs)

    def _compares(self, rows: Sequence[Row]) -> bool:
        """Whether an example is of use only if it prefers one response to another."""
        return len(rows[0]["responses"]) > 1 and self.config.recipe.kind != "labels"

    def _encoded(self, rows: list[Row], split: str, limit: int) -> Tokenized[Example]:
        lazy = Conventions.of(self.config.data).lazy and "all_examples" not in self.collector.needs
        return encode_examples(rows, self._writer(), limit, split, self._compares(rows), lazy)

    @property
    def copies(self) -> set[str]:
        return set()

    @property
    def models(self) -> set[str]:
        return self.collector.needs

    def first_state(self) -> ActorState:
        # A large set seldom comes up twice, and its lengths are not known in advance.
        keeps = "ref_logprobs" in self.objective.needs and self._knows_all_examples
        return ActorState(memory={} if "memory" in self.collector.needs else None, kept_reference={} if keeps else None)

    def batch_of(self, examples: Sequence[Example]) -> Rollouts:
        beats = np.zeros((len(examples), self.group_size, self.group_size), bool)
        for preferred, example in zip(beats, examples, strict=True):
            for winner, loser in comparisons(example.row):
                preferred[winner, loser] = True
        margin = np.array([example.row.get("margin") or 0 for example in examples], np.float32)
        return assembly.written(examples, self.group_size, self.width).adding(beats=beats, margin=margin)

    def collect(self, engine: Engine, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]:
        state = weights.state
        assert state is not None  # there is no staleness

        def outputs(batch: Rollouts, names: Collection[str]) -> dict[str, np.ndarray]:
            return engine.trainer.read(state, batch, names)

        drawn = self.order.draw(actor.cursor, self.config.rollout.prompts)
        inputs = {
            "batch_of": self.batch_of,
            "examples": drawn.items,
            "all_examples": self.tasks.first,
            "outputs": outputs,
            "tokenizer": self.encoder.policy.tokenizer,
            "cursor": actor.cursor,
            "memory": actor.memory,
        }
        batch = checked(self.collector(engine.lent | inputs), self.collector)
        if actor.kept_reference is not None:
            kept, logprobs = self._reference_logprobs(engine.trainer, state, actor.kept_reference, batch)
            actor = actor.replace(kept_reference=kept)
            batch = batch.adding(ref_logprobs=logprobs)
        metrics = {} if self.order.is_endless else {"epoch": drawn.cursor / self.order.epoch_size}
        metrics["length/mean"] = mean(batch.mask.sum(-1)[batch.valid])
        metrics |= set_reports.shares(self.order, batch)
        if not self._knows_all_examples:
            metrics["data/skipped"] = drawn.skipped
        return actor.replace(cursor=drawn.cursor), Batch(batch, metrics, [])

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Where each example's log-probabilities begin, among those that are kept."""
        return np.cumsum([0, *(sum(map(len, example.responses)) for example in self.tasks)])

    def _reference_logprobs(
        self, trainer: Trainer, state: TrainState, kept: HostData, batch: Rollouts
    ) -> tuple[HostData, np.ndarray]:
        """What is now kept, and the batch's [P, G, T]. The reference runs on an example only when it first comes up."""
        if not kept:
            kept = dict(known=np.zeros(len(self.tasks), bool), logprobs=np.zeros(self._starts[-1], np.float32))
        ids = batch.extras["task_ids"]
        real = batch.turn_ids >= 0
        # A collector may have changed a group, or left responses out. What is kept is of the example as it was written.
        keepable = np.array([self._is_as_written(batch, prompt) for prompt in range(len(ids))])
        new = ~keepable
        new[keepable] = ~kept["known"][ids[keepable]]
        logprobs = np.zeros(real.shape, np.float32)
        if new.any():
            kept = {name: array.copy() for name, array in kept.items()}
            unseen = batch.replace(valid=batch.valid & new[:, None])
            logprobs = trainer.read(state, unseen, copy="reference")["logprobs"]
        for prompt in np.flatnonzero(keepable):
            example = ids[prompt]
            own = kept["logprobs"][self._starts[example] : self._starts[example + 1]]
            if not kept["known"][example]:
                own[:] = logprobs[prompt][real[prompt]]
                kept["known"][example] = True
            logprobs[prompt][real[prompt]] = own
        return kept, logprobs

    def _is_as_written(self, batch: Rollouts, prompt: int) -> bool:
        """Whether a group of the batch has exactly the tokens of its example, with every response valid."""
        index = int(batch.extras["task_ids"][prompt])
        if not 0 <= index < len(self.tasks):
            return False
        example = self.tasks[index]
        real = batch.turn_ids[prompt] >= 0
        rows = real.any(-1)
        return (
            bool(batch.valid[prompt, rows].all())
            and real.sum(-1)[rows].tolist() == list(map(len, example.responses))
            and np.array_equal(batch.tokens[prompt][real], np.concatenate(example.responses))
            and np.array_equal(batch.prompt_tokens[prompt, batch.prompt_mask[prompt]], example.tokens)
        )

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        examples = _held_out.chosen(self.config, self.held_out)
        size = 4 * self.config.rollout.prompts
        scores = [
            self._scores(engine.trainer, state.train.policy, examples[first : first + size], first)
            for first in range(0, len(examples), size)
        ]
        written = self._summary(examples, np.concatenate(scores), _held_out.set_scores(engine))
        if not self.prompts:
            return written
        sampled = _held_out.by_sampling(engine, state, self.prompts, step)
        return dataclasses.replace(sampled, metrics=written.metrics | sampled.metrics)

    def _summary(self, examples: Sequence[Example], scores: np.ndarray, by_set: SetScores) -> Batch:
        return accuracy.summarise(examples, scores, self.config.recipe.kind, by_set)

    def _scores(self, trainer: Trainer, state: TrainState, examples: Sequence[Example], first: int) -> np.ndarray:
        """[P, G]: what `recipe.score` makes of each response."""
        score = Stage.of(self.config.recipe.score)
        batch = self.batch_of(examples)
        arrays = batch.named() | trainer.read(state, batch, score.needs & set(self.objective.outputs))
        if "ref_logprobs" in score.needs:
            require(
                state.reference,
                "recipe.score needs the reference model, but no loss of the recipe reads it, so the run keeps none. "
                "Use a score without ref_logprobs, such as losses.summed_logprobs.",
            )
            if first not in self._held_out_reference:
                self._held_out_reference[first] = trainer.read(state, batch, copy="reference")["logprobs"]
            arrays["ref_logprobs"] = self._held_out_reference[first]
        return np.asarray(score({**arrays, "head": trainer.policy.head(state.params)}))


def _check(config: ConfigDict) -> None:
    at_least(config, 1, "data.max_tokens")
    recipe = config.recipe
    if recipe.get("template"):
        require(recipe.scorer, "recipe.template is for a reward model, and this method trains a language model.")
        InputTemplate(recipe.template)
    require(not config.staleness, "This method samples nothing, so staleness must be 0.")
    require(config.rollout.temperature == 1, "This method samples nothing, so rollout.temperature must be 1.")
    require(
        not config.env.make,
        f"This method trains on {recipe.kind}, which an environment does not have. Choose an online method, or one "
        "that reads episodes: sft, filtered_bc, mc_returns or ilql.",
    )
    require(
        not recipe.reset_reference,
        "This method caches the reference model's log-probabilities, so recipe.reset_reference must be 0.",
    )
    require(config.rewards or not config.search.methods, "To evaluate a search, the experiment needs a reward.")
