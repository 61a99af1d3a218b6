"""Batches that are sampled from the policy, and scored."""

import collections
import copy
import functools
import itertools
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import hosts
from rljax.chat import Template
from rljax.collection import Rollout, assembly, forks
from rljax.collection.carrying import Carrier, Lookout
from rljax.collection.scoring import Scoring, mean
from rljax.config import Stage, function_name
from rljax.data import loading
from rljax.data.json_rows import Row
from rljax.data.order import Order
from rljax.data.tasks import Task
from rljax.envs.pool import EnvConfig
from rljax.errors import require
from rljax.learners import _held_out
from rljax.learners.encoder import Encoder
from rljax.learners.engine import Engine, Stream, run_key
from rljax.learners.sources import set_reports
from rljax.learners.sources.source import check_reward_sets, checked, scorer_of
from rljax.learners.state import ActorState, PolicyState, Snapshot
from rljax.learners.task_pool import drawing
from rljax.learners.task_pool._asking import POLICY, PolicyWriter
from rljax.learners.task_pool.new_tasks import HELD_OUT, MALFORMED, TaskMaker
from rljax.models import LanguageModel
from rljax.policies.heads import DELAYED
from rljax.rewards.grading import Grader
from rljax.rewards.scorer import Scorer
from rljax.training import Objective
from rljax.types import Batch, HostData, Metrics, Rollouts

_STEPS_TO_REACH = 20  # within which graded rewards must reach `correct.at`, for a method that reads `correct`
_WRITING = 2**30  # folded into a step's key for the pool's writer and filter. No collector makes so many calls.
# What every collector that samples can ask for, a denoiser's too.
COLLECTOR_INPUTS = frozenset(
    {"rollout", "tasks", "next_tasks", "set_of", "step", "rng", "memory", "recipe", "reference"}
)


def sample_groups(rollout: Callable[..., Rollouts], tasks: Sequence[Task]) -> Rollouts:
    """The plain way to collect: one group of responses to each of the step's tasks."""
    return rollout(tasks)


class Sampled:
    """The `Source` of online methods. `steps` is for `Encoder`."""

    trains_verifier = False
    has_pool = True  # it reads `config.pool`
    inputs = COLLECTOR_INPUTS | {"new_task"}

    def __init__(
        self,
        config: ConfigDict,
        assets: pathlib.Path | None,
        objective: Objective,
        steps: Mapping[str, object] | None = None,
    ):
        self.config = config
        self.objective = objective
        env = EnvConfig.of(config)
        self.encoder = Encoder(config, assets, env, steps)
        splits = loading.load_rows(config.data, "prompts", env.inputs if env else {}, self.encoder.takes_chats)
        rows = splits.train + splits.held_out
        check_reward_sets(config, rows)
        self.scorer: Scorer | None = scorer_of(config, rows, env)
        self.collector = Stage.of(config.recipe.collect)
        self._check_collector(splits.train)
        self._check_objective()
        self.tasks = self.encoder.as_tasks(splits.train, "training")
        self.held_out = self.encoder.as_tasks(splits.held_out, "held-out")
        self.trained_on = splits.trained_on
        self.order = Order(config, self.tasks, splits.endless)
        # A later step's tasks are asked for at each step, and an endless source can only go back to its start.
        self._draw_step = functools.lru_cache(config.rollout.carry_over + 2)(self.order.draw_step)
        assert self.scorer
        self._maker = TaskMaker(config.data, self.encoder, self.order, splits, self.scorer, self.collector)
        self.pool = drawing.TaskPool(config, self._maker) if drawing.is_on(config) else None
        if "new_task" in self.collector.needs:
            self.order.grows_by = function_name(self.collector.fn)

    def _check_collector(self, rows: Sequence[Row]) -> None:
        recipe = self.config.recipe
        known = {*self.inputs, *recipe.models, *self.config.needs}
        if recipe.delay:
            known.add(DELAYED)
        self.collector.check(known)
        for column, as_text in getattr(self.collector.fn, "reads", {}).items():
            lacking = sum(not _is_given(row.get(column), as_text) for row in rows)
            what = "text" if as_text else "a value"
            require(
                not lacking, f"This method needs {what} in the column {column!r}; {lacking} training rows have none."
            )
        if getattr(self.collector.fn, "single_turn", False):
            require(not self.encoder.env, "This method is for single-turn tasks, so it takes no environment.")
        if getattr(self.collector.fn, "forks_episodes", False):
            forks.check(self.encoder.env, self.config.rollout.carry_over > 0)

    def _check_objective(self) -> None:
        rollout = self.config.rollout
        objective = self.objective
        check_groups(self.config, self.collector, objective)
        require(
            "sampler_logprobs" not in objective.needs or (rollout.top_k, rollout.top_p, rollout.min_p) == (0, 1, 0),
            "The recipe uses sampler_logprobs, but top_k, top_p or min_p is on. Those filters renormalise over fewer "
            "tokens than the trainer does, so the importance ratio would be wrong before any update. Switch the "
            "filters off, or use unfiltered_logprobs.",
        )

    @property
    def copies(self) -> set[str]:
        return {"policy"} | (self.collector.needs & {"reference", DELAYED})

    @property
    def models(self) -> set[str]:
        return self.collector.needs | (self.pool.writing.models if self.pool and self.pool.writing else set())

    def first_state(self) -> ActorState:
        return ActorState(
            memory={} if "memory" in self.collector.needs else None,
            reward_history={},
            carried={"starts": {}, "end": 0, "begun": {}} if self.config.rollout.carry_over else None,
            pool={} if self.pool else None,
        )

    def collect(self, engine: Engine, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]:
        config = self.config
        # Where each step's tasks begin in the order of the data, for this step and those that may be begun early.
        starts = dict(actor.carried["starts"]) if actor.carried else {}
        cursor = actor.carried["end"] if actor.carried else actor.cursor
        pool = None
        if self.pool:
            self.pool.check_models(engine.lent)
            pool = self.pool.opened(actor.pool or {}, step)
        draw_step = pool.draw_step if pool else self._draw_step
        drawn = {}
        for each in range(step, step + config.rollout.carry_over + 1):
            drawn[each] = draw_step(starts.setdefault(each, cursor), each)
            cursor = max(cursor, drawn[each].cursor)
        skipped = drawn[step].skipped

        def next_tasks(count: int = config.rollout.prompts) -> list[Task]:
            nonlocal cursor, skipped
            further = (pool or self.order).draw(cursor, count)
            cursor = further.cursor
            skipped += further.skipped
            return further.items

        def later_requests() -> Iterator[tuple[int, object]]:
            for later in list(drawn)[1:]:
                yield later, self._first_request(engine, weights, actor, later, drawn[later].items)

        version = max(step - 1 - config.staleness, 0)
        carrier = None
        if actor.carried:
            carrier = Carrier(step, version, self._writer(engine, weights), actor.carried["begun"], later_requests)
        with engine.on_sampling_device():
            rollout = self._rollout(engine, weights, actor, step, carrier)
            batch = self._collected(engine, weights, rollout, step, drawn[step].items, next_tasks, actor.memory)
        check_rewards(rollout.grader, self.collector, self.objective, step)
        batch = assembly.with_failures_lowest(checked(batch, self.collector))
        metrics = self._metrics(rollout, batch) | set_reports.shares(self.order, batch)
        if self.tasks.lazy or self.order.is_endless:
            metrics["data/skipped"] = skipped
        if carrier or "versions" in self.objective.needs:
            batch = _with_versions(batch, version)
        if pool:
            pool.note(rollout.transcripts)
            if pool.writes_now:
                for name, count in self._write(engine, weights, actor, step, pool).items():
                    metrics[name] = metrics.get(name, 0) + count
            metrics |= pool.metrics()
            actor = actor.replace(pool=pool.state)
        del starts[step]
        actor = actor.replace(cursor=starts.get(step + 1, cursor), reward_history=vars(rollout.grader.history))
        if carrier:
            metrics |= carrier.metrics(batch.extras["versions"][batch.mask])
            actor = actor.replace(carried={"starts": starts, "end": cursor, "begun": carrier.left_over})
        return actor, Batch(batch, metrics, rollout.transcripts)

    def _write(
        self, engine: Engine, weights: Snapshot, actor: ActorState, step: int, pool: drawing.OpenPool
    ) -> Metrics:
        """Has the pool write new tasks. Returns the tokens and the time that this has cost."""
        with engine.on_sampling_device():
            rollout = self._rollout(engine, weights, actor, step, None)
            rollout.key = jax.random.fold_in(rollout.key, _WRITING)
            encoder = self.encoder
            arguments = self.config.model.template_args.to_dict()
            template = Template(encoder.policy.tokenizer, arguments, encoder.stop_ids)  # without an environment's tools
            with rollout.timed("time/write"):
                pool.write(rollout, {**engine.lent, POLICY: PolicyWriter(rollout, template)})
        return {name: rollout.counts[name] for name in ("sampled_tokens", "time/write")}

    def _rollout(
        self, engine: Engine, weights: Snapshot, actor: ActorState, step: int, carrier: Carrier | Lookout | None
    ) -> Rollout:
        key = run_key(self.config.seed, Stream.SAMPLING, step)
        rollout = engine.rollout(self._writer(engine, weights), actor, key, step - 1, self.config.rollout.group_size)
        rollout.carrier = carrier
        return rollout

    def _collected(
        self,
        engine: Engine,
        weights: Snapshot,
        rollout: Rollout,
        step: int,
        tasks: Sequence[Task],
        next_tasks: Callable[..., list[Task]],
        memory: HostData | None,
    ) -> Rollouts:
        """Calls the recipe's collector."""
        numbers = itertools.count()
        dropped: collections.Counter[str] = collections.Counter()

        def new_task(row: Row | str, like: Task | None = None) -> Task | None:
            return self._maker.task(row, next(numbers), dropped, like)

        inputs = collector_inputs(self.config, self.order, step, rollout, tasks, next_tasks, memory)
        inputs["new_task"] = new_task
        batch = self.collector(self._models(engine, weights) | self._further_inputs(engine, weights, rollout) | inputs)
        if "new_task" in self.collector.needs:
            rollout.counts.update({f"new_tasks/{name}": dropped[name] for name in (MALFORMED, HELD_OUT)})
        return batch

    def _further_inputs(self, engine: Engine, weights: Snapshot, rollout: Rollout) -> dict[str, object]:
        """What a subclass offers its collector, if that is made from the step's rollout."""
        return {}

    def _first_request(
        self, engine: Engine, weights: Snapshot, actor: ActorState, step: int, tasks: Sequence[Task]
    ) -> object:
        """What the collector of a later step would ask for first, if it remembered no more than it does now."""
        lookout = Lookout()
        rollout = self._rollout(engine, weights, actor, step, lookout)
        memory = copy.deepcopy(actor.memory)

        def next_tasks(count: int = 0) -> list[Task]:
            lookout.stop()  # which tasks those are depends on the steps before

        return lookout.first_request(lambda: self._collected(engine, weights, rollout, step, tasks, next_tasks, memory))

    def _writer(self, engine: Engine, weights: Snapshot) -> LanguageModel:
        """The model that is sampled from."""
        return weights.models["policy"]

    def _models(self, engine: Engine, weights: Snapshot) -> dict[str, object]:
        """The models that the collector can ask for."""
        return {**engine.lent, **weights.models}

    def _metrics(self, rollout: Rollout, batch: Rollouts) -> Metrics:
        metrics = rollout.metrics(batch) | group_metrics(batch)
        for name, groups in set_reports.groups_by_set(self.order, batch).items():
            own = batch.replace(extras={}).take(groups)
            metrics[f"reward/mean/{name}"] = mean(own.rewards[own.valid & own.mask.any(-1)])
            metrics[f"groups/no_signal/{name}"] = group_metrics(own)["groups/no_signal"] if groups.any() else math.nan
        return metrics

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        return _held_out.by_sampling(engine, state, self.held_out, step)


def collector_inputs(
    config: ConfigDict,
    order: Order,
    step: int,
    rollout: Scoring,
    tasks: Sequence[Task],
    next_tasks: Callable[..., Sequence[Task]],
    memory: HostData | None,
) -> dict[str, object]:
    """Returns the values of `COLLECTOR_INPUTS` for one step, except for the models."""
    return {
        "rollout": rollout,
        "tasks": list(tasks),
        "next_tasks": next_tasks,
        "set_of": lambda task: order.set_of(task.id),
        "step": step,
        "recipe": config.recipe,
        "rng": np.random.default_rng([config.seed, step]),
        "memory": memory,
    }


def check_groups(config: ConfigDict, collector: Stage, objective: Objective) -> None:
    """Refuses groups of one for a recipe that compares within them."""
    for stage in (collector, *objective.early_stages, *(term.loss for term in objective.loss.terms)):
        require(
            config.rollout.group_size > 1 or not getattr(stage.fn, "compares_group", False),
            f"rollout.group_size is 1, but {function_name(stage.fn)} compares the responses to a prompt with each "
            "other, so every advantage would be zero. Use a group of at least 2.",
        )


def check_rewards(grader: Grader, collector: Stage, objective: Objective, step: int) -> None:
    """Stops a run that has nothing to learn from."""
    if grader.rows and len(grader.causes) == grader.rows:
        raise hosts.SharedError(f"Every row of step {step} failed. The first: {grader.causes[0]}")
    history = grader.history
    reads = "correct" in objective.needs or getattr(collector.fn, "reads_correct", False)
    if reads and step == _STEPS_TO_REACH and not history.reached and history.lowest < history.highest:
        raise hosts.SharedError(
            f"This method learns from which replies are correct, and in {step} steps none was: the scores lay "
            f"between {history.lowest:.3g} and {history.highest:.3g}, and correct.at is {grader.correct_at:g}. "
            "Start a new run with a correct.at that good replies reach, or with a method that takes graded "
            "rewards, such as grpo."
        )


def _with_versions(batch: Rollouts, version: int) -> Rollouts:
    """Gives the step's own version to each token that the policy chose, unless an earlier step drew it."""
    known = batch.extras.get("versions", np.full(batch.mask.shape, -1, np.int32))
    return batch.adding(versions=np.where(batch.mask & (known < 0), np.int32(version), known))


def _is_given(value: object, as_text: bool) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not as_text


def group_metrics(batch: Rollouts) -> Metrics:
    """The share of a batch's groups that have one reward throughout, and of those that have a right response."""
    rows = batch.valid & batch.mask.any(-1)
    groups = rows.any(1)
    group_size = rows.shape[1]
    if group_size > 1:
        spread = batch.rewards.max(1, where=rows, initial=-np.inf) - batch.rewards.min(1, where=rows, initial=np.inf)
        no_signal = mean(spread[groups] == 0)
    else:
        no_signal = float(np.ptp(batch.rewards) == 0)
    return {
        "groups/no_signal": no_signal,
        "pass@1": mean(batch.correct[rows]),
        f"pass@{group_size}": mean((batch.correct & rows).any(1)[groups]),
    }
