"""Batches of recorded episodes. A model that learns from them is evaluated by playing."""

import logging
import pathlib

import numpy as np
from ml_collections import ConfigDict

from rljax.chat import Reply
from rljax.chat.contexts import Context
from rljax.collection.episode import Episode
from rljax.collection.episode_batch import batch_of
from rljax.collection.scoring import mean
from rljax.config import Stage, override
from rljax.data import loading
from rljax.data.json_rows import Row
from rljax.data.order import Order
from rljax.data.splits import Splits
from rljax.data.tasks import Task
from rljax.envs import Step
from rljax.envs.pool import EnvConfig
from rljax.errors import UsageError, require
from rljax.learners import _held_out
from rljax.learners.encoder import Encoder
from rljax.learners.engine import Engine
from rljax.learners.sources import set_reports
from rljax.learners.sources.source import scorer_of
from rljax.learners.state import ActorState, PolicyState, Snapshot
from rljax.rewards.scorer import Scorer
from rljax.training import Objective
from rljax.types import Batch

log = logging.getLogger("rljax")


class Replayed:
    """The `Source` of offline agents. A step takes `rollout.prompts` episodes, shown as the policy would see them."""

    trains_verifier = False

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        require(not config.staleness, "This method samples nothing, so staleness must be 0.")
        env = EnvConfig.of(config)
        if not env:
            raise UsageError(
                "This method trains on episodes, so it needs an experiment with an environment, such as maze."
            )
        self.config = config
        self.encoder = Encoder(config, assets, env)
        self.collector = Stage.of(config.recipe.collect)
        splits = self._splits(env)
        self.trained_on = splits.trained_on
        rows = splits.train
        returns = np.array([sum(row["turn_rewards"]) for row in rows])
        score = f", a score of {env.env.score(returns.mean()):.1f}" if hasattr(env.env, "score") else ""
        # Where only reward functions score an episode, as with tools, even perfect demonstrations record 0.
        mean_return = f", with a mean return of {returns.mean():.3g}{score}" if returns.any() or score else ""
        log.info(f"{len(rows)} recorded episodes{mean_return}.")
        if not np.ptp(returns) and (config.recipe.arrange or "turn_rewards" in objective.needs):
            log.warning("All the recorded episodes have the same return, so this method cannot tell good from bad.")
        self.scorer: Scorer | None = scorer_of(config, splits.held_out, env)
        if config.recipe.arrange:
            rows = Stage.of(config.recipe.arrange)({"rows": rows})
        self.tasks = self.encoder.as_tasks(rows, "training")
        self.held_out = self.encoder.as_tasks(splits.held_out, "held-out")
        self.max_turns = max(len(row["actions"]) for row in self.tasks.rows)
        self.order = Order(config, self.tasks)

    def _splits(self, env: EnvConfig) -> Splits:
        """The recorded episodes, and the tasks to play."""
        data = self.config.data
        episodes = loading.load_split(data, "train", "episodes", env.inputs, self.encoder.takes_chats)
        held_out = self._tasks_to_play(env)
        if loading.has_fixed_tasks(data, env.inputs):
            return Splits(episodes, held_out, trained_on=1.0)
        return loading.kept_apart(data, Splits(episodes, held_out), of_environment=True)

    def _tasks_to_play(self, env: EnvConfig) -> list[Row]:
        """Those that an online run holds out, since one may start from this run."""
        data = self.config.data
        if data.eval_path:
            return loading.load_split(data, "test", "prompts", env.inputs, self.encoder.takes_chats)
        of_tasks = override(data, {"path": "", "columns": ""})  # those two are of the episodes
        return loading.load_rows(of_tasks, "prompts", env.inputs, self.encoder.takes_chats).held_out

    @property
    def copies(self) -> set[str]:
        return set()

    @property
    def models(self) -> set[str]:
        return set()

    def first_state(self) -> ActorState:
        return ActorState()

    def collect(self, engine: Engine, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]:
        drawn = self.order.draw(actor.cursor, self.config.rollout.prompts)
        episodes = list(map(self._replayed, drawn.items))
        small = self.encoder.policy.model.architecture.small
        batch = batch_of([[episode] for episode in episodes], self.max_turns, small)
        batch = batch.replace(mask=batch.extras["given"])
        metrics = {
            "epoch": drawn.cursor / self.order.epoch_size,
            "length/mean": mean(batch.mask.sum(-1)[batch.valid]),
            "length/cut_episodes": sum(len(each.replies) < len(each.task.row["actions"]) for each in episodes),
            **set_reports.shares(self.order, batch),
        }
        if self.tasks.lazy:
            metrics["data/skipped"] = drawn.skipped
        return actor.replace(cursor=drawn.cursor), Batch(batch, metrics, [])

    def _replayed(self, task: Task) -> Episode:
        """The episode of a row, as far as it fits in `env.max_tokens`."""
        row = task.row
        actions = row["actions"]
        episode = Episode(task, self.encoder.contexts)
        limit = min(self.config.env.max_tokens, self.encoder.policy.model.architecture.max_positions)
        for turn, (seen, reward) in enumerate(zip(row["observations"], [0.0, *row["turn_rewards"]], strict=True)):
            done = row["finished"] and turn == len(actions)
            episode.see(Step(None, seen, reward, done, anchor=str(seen)))
            reply = None
            if episode.upcoming and turn < len(actions):
                reply = self._reply(episode.upcoming, actions[turn])
            context = episode.context(len(actions), limit, len(reply.tokens) if reply else 0)
            if not context or not reply:
                break
            episode.say(reply)
        return episode

    def _reply(self, context: Context, action: str) -> Reply:
        """A recorded action, ended as the sampler would end it."""
        stop = tuple(self.config.rollout.stop)
        if stop and context.plain and not action.endswith(stop):
            action += stop[0]
        return context.spell(action, stop)

    def evaluate(self, engine: Engine, state: PolicyState, step: int) -> Batch:
        return _held_out.by_sampling(engine, state, self.held_out, step)
