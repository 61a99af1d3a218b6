"""Playing episodes of an environment, and scoring them."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from rljax.collection import carried_episodes, transcripts
from rljax.collection.assembly import with_rewards
from rljax.collection.carried_episodes import EpisodeRequest, OpenEpisodes
from rljax.collection.carrying import Carrier, Lookout
from rljax.collection.episode import Episode
from rljax.collection.episode_batch import batch_of
from rljax.collection.player import Player
from rljax.collection.rollout import Rollout
from rljax.collection.scheduler import Scheduler
from rljax.collection.scoring import Columns, mean
from rljax.config import Stage, override
from rljax.data.tasks import Task
from rljax.data.values import Text
from rljax.envs.pool import EnvConfig, Games
from rljax.errors import require
from rljax.models import LanguageModel
from rljax.rewards.grading import ENVIRONMENT
from rljax.sampling import Guided, Sampler
from rljax.sampling.sampler import row_keys
from rljax.sampling.session import Session
from rljax.types import Metrics, Rollouts, one_turn

COLUMNS = ("turn_rewards", "transcript")  # what reward functions get of an episode, besides the usual columns


@dataclasses.dataclass(kw_only=True)
class Playing(Rollout):
    """A `Rollout` whose responses are whole episodes. Those of a group begin with the same seed."""

    env: EnvConfig
    open_episodes: OpenEpisodes | None = None  # internal: those of later steps, under `rollout.carry_over`
    observed: bool = False  # internal: whether any episode has begun with an observation
    whole_prompts: bool = True  # internal: whether every context so far has begun with all the tokens of its task
    copied_from: "Playing | None" = None  # internal: the rollout whose `limited` made this one

    def __call__(
        self,
        tasks: Sequence[Task],
        group_size: int | None = None,
        temperature: float | None = None,
        prefix: Sequence[Sequence[int]] | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Rollouts:
        """Plays and scores a group of episodes for each task. The arguments are `Rollout`'s.

        A prefix begins an episode's first reply.
        """
        sampler = self.sampler_at(temperature)
        group_size = group_size or self.group_size
        if model is None:
            model = self.model
        players = self._players(tasks, group_size, sampler, prefix)
        self._play(EpisodeRequest(sampler, model, players), group_size)

        episodes = [player.episode for player in players]
        steps = [step for episode in episodes for step in episode.steps[1:]]
        self.counts["sampled_tokens"] += sum(len(draw.tokens) for player in players for draw in player.draws)
        self.counts["env/cut_replies"] += sum(player.cut_replies for player in players)
        self.counts["env/errors"] += sum(bool(episode.failure) for episode in episodes)
        self.counts["env/episodes"] += len(episodes)
        self.counts["env/steps"] += len(steps)
        self.counts["env/illegal"] += sum(not step.legal for step in steps)
        batch = self.scored_episodes([episodes[i : i + group_size] for i in range(0, len(episodes), group_size)])
        self._note_sampler(batch, temperature, model)
        return batch

    @property
    def max_tokens(self) -> int:
        """The longest that an episode's context may be."""
        return min(self.env.settings.max_tokens, self.model.architecture.max_positions)

    def limited(self, max_turns: int) -> "Playing":
        """Returns a copy that plays episodes of at most `max_turns`. It adds to this one's metrics and transcripts."""
        settings = override(self.env.settings, {"max_turns": max_turns})
        limited = dataclasses.replace(self, env=dataclasses.replace(self.env, settings=settings), copied_from=self)
        if isinstance(self.carrier, Carrier):  # the copy makes the first call
            self.carrier = None
        return limited

    def next_key(self) -> jax.Array:
        """Returns a random key that this step has not used yet. A `limited` copy draws from its original's keys."""
        return self.copied_from.next_key() if self.copied_from else super().next_key()

    def _players(
        self, tasks: Sequence[Task], group_size: int, sampler: Sampler, prefix: Sequence[Sequence[int]] | None
    ) -> list[Player]:
        """Returns the episodes of a call, group by group, before their first turns."""
        key = self.next_key()
        seeds = self.seeds({task.id for task in tasks})

        @functools.cache
        def keys_at(turn: int) -> np.ndarray:
            return np.asarray(_turn_keys(key, turn, len(tasks) * group_size))

        def key_at(row: int, turn: int) -> np.ndarray:
            return keys_at(turn)[row]

        players: list[Player] = []
        for task, ids in zip(tasks, prefix or [[]] * len(tasks), strict=True):
            for _ in range(group_size):
                player = Player(
                    episode=Episode(task, self.contexts),
                    sampler=sampler,
                    seed=seeds[task.id],
                    key_at=functools.partial(key_at, len(players)),
                    prefix=list(ids),
                    max_turns=self.env.settings.max_turns,
                    max_tokens=self.max_tokens,
                )
                players.append(player)
        return players

    def _play(self, request: EpisodeRequest, group_size: int) -> None:
        """Plays episodes to their ends, as many at once as the cache has room for and the environment allows."""
        carrier = self.take_carrier()
        if isinstance(carrier, Lookout):
            carrier.stop(request)
        groups = max(Session.most_rows(request.sampler, request.model, self.max_tokens) // group_size, 1)
        seats = min(groups * group_size, self.env.sessions)
        if self.open_episodes and carrier:
            carried_episodes.play(self, carrier, request, self.open_episodes, seats)
            return
        if self.open_episodes:
            seats = min(seats, self.env.sessions - self.open_episodes.most)

        # In lockstep they go in waves, so that a group's prompt is read once. Otherwise each follows one in its seat.
        players = request.players
        at_once = seats if self.env.lockstep else len(players)
        for first in range(0, len(players), at_once):
            wave = players[first : first + at_once]
            with Games.open(self.env) as games:
                scheduler = Scheduler(self, games, request.sampler, request.model)
                scheduler.play([wave[seat::seats] for seat in range(min(seats, len(wave)))])

    def seeds(self, task_ids: set[int]) -> dict[int, int]:
        """Internal: returns the environment's seed for each task.

        It is the same in every round of a step, so that a baseline meets the episode that it is a baseline for.
        """
        entropy = np.asarray(jax.random.key_data(self.key)).tolist()
        seeds = {}
        for task_id in task_ids:
            word = np.random.SeedSequence([*entropy, task_id]).generate_state(1)[0]
            seeds[task_id] = int(word) >> 1  # so that it fits an int32
        return seeds

    def scored_episodes(self, groups: list[list[Episode]]) -> Rollouts:
        """Internal: scores episodes, and returns their batch. What the reward functions give goes to the last turn."""
        batch = batch_of(groups, self.env.settings.max_turns, self.model.architecture.small)
        episodes = [episode for group in groups for episode in group]
        tasks = [group[0].task for group in groups]
        shape = batch.valid.shape
        self.rows |= {task.id: task.row for task in tasks}
        resets = [episode.steps[0] for episode in episodes]
        prompts_were_cut = batch.prompt_mask.sum(-1).tolist() != [len(task.tokens) for task in tasks]
        if prompts_were_cut or any(reset.request for reset in resets):
            self.whole_prompts = False
        if any(reset.observation or reset.choices or reset.request for reset in resets):
            self.observed = True

        columns = self.task_columns([episode.task for episode in episodes])
        columns |= {
            "completions": [_completion(episode) for episode in episodes],
            "completion_ids": [[token for reply in episode.replies for token in reply.tokens] for episode in episodes],
            "finished": batch.finished.ravel().tolist(),
            "turn_rewards": [episode.rewards for episode in episodes],
            "transcript": [episode.transcript() for episode in episodes],
        }
        shown = [transcripts.of_episode(episode) for episode in episodes]
        failures = {i: episode.failure for i, episode in enumerate(episodes) if episode.failure}
        solved = [episode.steps[-1].solved for episode in episodes]
        grades = self.grade(tasks, columns, shown, failures, solved)

        valid = batch.valid & grades.valid.reshape(shape)  # one that failed before its first reply has no tokens
        batch = batch.replace(valid=valid, correct=valid & grades.correct.reshape(shape))
        turn_rewards = np.float32(self.scorer.weights.get(ENVIRONMENT, 0)) * batch.extras["turn_rewards"]
        batch = self.with_grades(batch.adding(turn_rewards=turn_rewards), grades)
        return with_rewards(batch, np.where(valid, grades.total.reshape(shape), np.float32(0)))

    def written(self, tasks: Sequence[Task], texts: Sequence[str], scored: bool = False) -> Rollouts:
        """As `Rollout.written`. Each text is an episode of one turn, which the environment does not see."""
        require(
            not self.observed,
            "This method trains on written solutions, so it cannot be used with an environment whose reset returns "
            "an observation: the solutions have not seen the first observation.",
        )
        batch = super().written(tasks, texts, scored)
        return batch.adding(**one_turn(batch.named()))

    def task_columns(self, tasks: Sequence[Task]) -> Columns:
        return super().task_columns(tasks) | {name: [None] * len(tasks) for name in COLUMNS}

    def _outputs(
        self, batch: Rollouts, model: LanguageModel | None, tasks: Sequence[Task], **readouts: Stage
    ) -> dict[str, np.ndarray]:
        require(
            self.whole_prompts or not tasks,
            "This method scores the same episode under another prompt. That is impossible here, because the chat "
            "template joins the prompt to an observation, or the environment writes the whole chat.",
        )
        return super()._outputs(batch, model, tasks, **readouts)

    def metrics(self, rollouts: Rollouts) -> Metrics:
        turns = np.where(rollouts.mask, rollouts.turn_ids + 1, 0).max(-1)
        return super().metrics(rollouts) | {"length/turns": mean(turns[turns > 0])}


@functools.partial(jax.jit, static_argnames="rows")
def _turn_keys(key: jax.Array, turn: int, rows: int) -> jax.Array:
    """The data [rows, 2] of each episode's random key for a turn."""
    return row_keys(jax.random.fold_in(key, turn), 1, rows)[0]


def _completion(episode: Episode) -> Text:
    """Returns what reward functions get as an episode's completion: the model's replies, without the observations."""
    if not isinstance(episode.task.row["prompt"], str):
        return [reply.completion_message() for reply in episode.replies]
    if len(episode.replies) == 1:
        return episode.replies[0].as_completion()
    return "\n".join(reply.text for reply in episode.replies)
