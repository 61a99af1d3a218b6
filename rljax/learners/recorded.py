"""The learner of methods that train on recorded episodes, and are evaluated by playing."""

import logging
import pathlib
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.chat import Reply
from rljax.chat.contexts import Context
from rljax.collection.episode import Episode, batch_of
from rljax.collection.rollout import mean
from rljax.config import Stage, override
from rljax.data import loading
from rljax.data.json_rows import Row
from rljax.data.splits import Splits
from rljax.data.tasks import Task
from rljax.envs import Step
from rljax.envs.pool import EnvConfig
from rljax.errors import require
from rljax.learners import text
from rljax.types import Batch, State

log = logging.getLogger("rljax")


class Recorded(text.TextLearner):
    """Implements `types.Learner`. A step takes `rollout.prompts` episodes, shown as the policy would have seen them."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        text.check_sizes(config)
        require(not config.staleness, "This method samples nothing, so staleness must be 0.")
        world = EnvConfig.of(config)
        require(world, "This method trains on episodes, so it needs an experiment with an environment, such as maze.")
        assert world
        self.config = config
        self.assets = assets
        rows = loading.load_split(config.data, "train", "episodes", world.inputs, self.takes_chats)
        held_out = self._tasks_to_play(world)
        if loading.has_fixed_tasks(config.data, world.inputs):
            splits = Splits(rows, held_out, trained_on=1.0)
        else:
            splits = loading.kept_apart(config.data, Splits(rows, held_out), of_environment=True)
        rows = splits.train
        held_out = splits.held_out
        self.trained_on = splits.trained_on
        returns = np.array([sum(row["turn_rewards"]) for row in rows])
        score = f", a score of {world.env.score(returns.mean()):.1f}" if hasattr(world.env, "score") else ""
        log.info(f"{len(rows)} recorded episodes, with a mean return of {returns.mean():.3g}{score}.")
        super().__init__(config, assets, text.scorer_of(config, held_out, world), world)
        if not np.ptp(returns) and (config.recipe.arrange or "turn_rewards" in self.updater.objective.needs):
            log.warning("All the recorded episodes have the same return, so this method cannot tell good from bad.")
        rows = Stage.of(config.recipe.arrange)({"rows": rows}) if config.recipe.arrange else rows
        self.tasks, self.held_out = self.as_tasks(rows, "training"), self.as_tasks(held_out, "held-out")
        self.max_turns = max(len(row["actions"]) for row in self.tasks.rows)
        self.order = self.order_of(self.tasks)

    def _tasks_to_play(self, world: EnvConfig) -> list[Row]:
        """Those that an online run holds out, since one may start from this run."""
        data = self.config.data
        if data.eval_path:
            return loading.load_split(data, "test", "prompts", world.inputs, self.takes_chats)
        own = override(data, {"path": "", "columns": ""})  # those two are of the episodes
        return loading.load_rows(own, "prompts", world.inputs, self.takes_chats).held_out

    def collect(self, state: State, step: int) -> tuple[State, Batch]:
        tasks, cursor, skipped = self.tasks.draw(self.order, state["cursor"], self.config.rollout.prompts)
        episodes = list(map(self._replayed, tasks))
        batch = batch_of([[x] for x in episodes], self.max_turns, self.policy.model.architecture.small)
        batch = batch.replace(mask=batch.extras["given"])
        metrics = {"epoch": cursor / len(self.tasks), "length/mean": mean(batch.mask.sum(-1)[batch.valid])}
        metrics["length/cut_episodes"] = sum(len(x.replies) < len(x.task.row["actions"]) for x in episodes)
        if self.tasks.lazy:
            metrics["data/skipped"] = skipped
        return state | {"cursor": cursor}, Batch(batch, metrics, [])

    def _replayed(self, task: Task) -> Episode:
        row = task.row
        actions = row["actions"]
        episode = Episode(task, self.contexts)
        limit = min(self.config.env.max_tokens, self.policy.model.architecture.max_positions)
        for i, (seen, reward) in enumerate(zip(row["observations"], [0.0, *row["turn_rewards"]], strict=True)):
            episode.see(Step(None, seen, reward, row["finished"] and i == len(actions), anchor=str(seen)))
            reply = self._reply(episode.upcoming, actions[i]) if episode.upcoming and i < len(actions) else None
            if not episode.context(len(actions), limit, len(reply.tokens) if reply else 0) or not reply:
                break
            episode.say(reply)
        return episode

    def _reply(self, context: Context, action: str) -> Reply:
        """Ended as the sampler would end it."""
        stop: Sequence[str] = self.config.rollout.stop
        if stop and context.plain and not action.endswith(tuple(stop)):
            action += stop[0]
        return context.spell(action, stop)
