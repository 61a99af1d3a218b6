"""Playing episodes of an environment, and scoring them."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rljax.chat import Reply
from rljax.chat.contexts import Context
from rljax.collection.assembly import graded_extras, with_rewards
from rljax.collection.episode import Episode, batch_of, one_turn
from rljax.collection.rollout import Rollout, mean
from rljax.config import Stage, override
from rljax.data.tasks import Task
from rljax.envs.pool import EnvConfig, Games
from rljax.envs.protocol import Action
from rljax.errors import require
from rljax.models import LanguageModel
from rljax.models.packed import bucket
from rljax.rewards.grading import ENVIRONMENT
from rljax.sampling import Guided, Sampler, Samples
from rljax.sampling.sampler import row_keys
from rljax.sampling.session import Session
from rljax.types import Metrics, Rollouts

COLUMNS = ("turn_rewards", "transcript")  # that reward functions also get


@dataclasses.dataclass(kw_only=True)
class Playing(Rollout):
    """A `Rollout` whose responses are whole episodes. Those of a group begin with the same seed."""

    env: EnvConfig
    observed: bool = False  # an episode has begun with an observation
    whole_prompts: bool = True  # every context so far has begun with all the tokens of its task

    def __call__(
        self,
        tasks: Sequence[Task],
        group_size: int | None = None,
        temperature: float | None = None,
        prefix: Sequence[Sequence[int]] | None = None,
        model: LanguageModel | Guided | None = None,
    ) -> Rollouts:
        """As `Rollout`'s. A prefix begins the first reply."""
        key = self.next_key()
        sampler = self.sampler_at(temperature)
        size = group_size or self.group_size
        model = self.model if model is None else model
        episodes = [Episode(task, self.contexts) for task in tasks for _ in range(size)]
        starts = [list(ids) for ids in prefix or [[]] * len(tasks) for _ in range(size)]
        count = max(Session.most_rows(sampler, model, self.max_tokens) // size, 1) * size
        count = min(count, getattr(self.env.env, "sessions", count))
        for first in range(0, len(episodes), count):
            with Games.open(self.env) as games:
                self._play(games, dict(list(enumerate(episodes))[first : first + count]), starts, sampler, model, key)
        failures = [x for x in episodes if x.failure]
        steps = [step for x in episodes for step in x.steps[1:]]
        self.counts.update({"env/errors": len(failures), "env/episodes": len(episodes), "env/steps": len(steps)})
        self.counts["env/illegal"] += sum(not step.legal for step in steps)
        return self._scored_episodes([episodes[i : i + size] for i in range(0, len(episodes), size)])

    @property
    def max_tokens(self) -> int:
        return min(self.env.settings.max_tokens, self.model.architecture.max_positions)

    def limited(self, max_turns: int) -> "Playing":
        """For episodes of fewer turns. It notes what it does in the same places."""
        self.rounds += 1
        settings = override(self.env.settings, {"max_turns": max_turns})
        return dataclasses.replace(self, env=dataclasses.replace(self.env, settings=settings), rounds=self.rounds - 1)

    def _play(
        self, games: Games, live: dict[int, Episode], starts: list[list[int]], sampler: Sampler, model: Any, key: Any
    ) -> None:
        # The same in every round of a step, so that a baseline meets the episode that it is a baseline for.
        entropy = np.asarray(jax.random.key_data(self.key)).tolist()
        rows = len(starts)
        seeds = {x.task.id: np.random.SeedSequence([*entropy, x.task.id]).generate_state(1)[0] for x in live.values()}
        with self.timed("time/env"):
            outcomes = games.reset({i: (x.task.row, int(seeds[x.task.id]) >> 1) for i, x in live.items()})
        with self.turn():
            session = Session(sampler, model)
            episodes = live
        for turn in itertools.count():
            given = {i: [] if turn else starts[i] for i in live}
            contexts = {}
            for i, episode in live.items():
                episode.see(outcomes[i])
                room = len(given[i]) + sampler.max_new_tokens
                if context := episode.context(self.env.settings.max_turns, self.max_tokens, room):
                    contexts[i] = context + given[i]
            if not (live := {i: live[i] for i in contexts}):
                break
            choices = self._choices(list(live.values()), [given[i] for i in live])
            with self.timed("time/sample"), self.turn(), jax.profiler.TraceAnnotation("sample"):
                samples = session(contexts, np.asarray(row_keys(jax.random.fold_in(key, turn), 1, rows))[0], choices)
            actions = self._say(list(live.values()), [given[i] for i in live], samples, choices)
            with self.timed("time/env"):
                outcomes = games.step(dict(zip(live, actions, strict=True)))
        with self.timed("time/env"):
            for i, reward in games.last_rewards([i for i, x in episodes.items() if x.cut_off]).items():
                episodes[i].settle(reward)
        self.counts["read_tokens"] += session.read

    def _choices(self, episodes: list[Episode], given: list[list[int]]) -> np.ndarray | None:
        """For `Session`, from each episode's choices and the tokens that its reply has been given."""
        most = max(len(x.steps[-1].choices) for x in episodes)
        if not most:
            return None
        laid: dict[Any, np.ndarray] = {}
        rows = []
        for episode, start in zip(episodes, given, strict=True):
            assert episode.upcoming
            texts = episode.steps[-1].choices
            key = (texts, tuple(start), episode.upcoming.end)
            if key not in laid:
                laid[key] = self._laid_out(episode.upcoming, texts, start, bucket(most))
            rows.append(laid[key])
        return np.stack(rows)

    def _laid_out(self, context: Context, texts: Sequence[str], given: list[int], count: int) -> np.ndarray:
        room = self.sampler.max_new_tokens
        choices = np.zeros((count, room), np.int32)
        for text, place in zip(texts, choices, strict=False):
            ids = context.spell(text, self.sampler.stop).tokens
            require(len(ids) <= room, f"The choice {text!r} takes {len(ids)} tokens. Raise rollout.max_new_tokens.")
            if ids[: len(given)] == given:
                place[: len(ids) - len(given)] = np.add(ids[len(given) :], 1)
        return choices

    def _say(self, episodes: list[Episode], given: list[list[int]], samples: Samples, choices: Any) -> list[Action]:
        scores = np.stack([samples.logprobs, samples.unfiltered_logprobs, samples.entropy], 1)
        replies: dict[Any, Reply] = {}  # in a small game, most are the same
        actions = []
        for i, episode in enumerate(episodes):
            context = episode.upcoming
            assert context
            sampled = samples.tokens[i, : samples.lengths[i]].tolist()
            own, finished = _as_requested(episode, context, sampled, bool(samples.finished[i]))
            tokens = given[i] + own
            key = (tuple(tokens), context.end)
            if key not in replies:
                replies[key] = context.read(tokens)
            episode.say(replies[key], scores[i, :, : len(own)], None if choices is None else choices[i])
            action = Action.of_reply(replies[key])
            action.thinks = not context.plain and context.template.forms.thinks
            action.finished = finished
            action.tokens = (episode.turns[-1].start, len(tokens))
            actions.append(action)
        cut = sum(not x.finished for x in actions)
        self.counts.update({"sampled_tokens": int(samples.lengths.sum()), "env/cut_replies": cut})
        return actions

    def _scored_episodes(self, groups: list[list[Episode]]) -> Rollouts:
        """Reward functions get as `completions` only what the model wrote. What they give goes to the last turn."""
        batch = batch_of(groups, self.env.settings.max_turns, self.model.architecture.small)
        episodes = [x for group in groups for x in group]
        shape = batch.valid.shape
        self.rows |= {group[0].task.id: group[0].task.row for group in groups}
        self.whole_prompts &= batch.prompt_mask.sum(-1).tolist() == [len(group[0].task.tokens) for group in groups]
        self.whole_prompts &= not any(x.steps[0].request for x in episodes)
        self.observed |= any(x.steps[0].observation or x.steps[0].choices or x.steps[0].request for x in episodes)
        columns = self.task_columns([x.task for x in episodes]) | {
            "completions": [_written(x) for x in episodes],
            "completion_ids": [[token for reply in x.replies for token in reply.tokens] for x in episodes],
            "finished": batch.finished.ravel().tolist(),
            "turn_rewards": [x.rewards for x in episodes],
            "transcript": [x.transcript() for x in episodes],
        }
        shown = [{"completion": x.replies[-1].text if x.replies else ""} | x.recorded() for x in episodes]
        failures = {i: x.failure for i, x in enumerate(episodes) if x.failure}
        grades = self.grade(columns, shown, shape[1], failures, [x.steps[-1].solved for x in episodes])
        valid = batch.valid & grades.valid.reshape(shape)  # one that failed before its first reply has no tokens
        batch = batch.replace(valid=valid, correct=valid & grades.correct.reshape(shape))
        by_turn = np.float32(self.scorer.weights.get(ENVIRONMENT, 0)) * batch.extras["turn_rewards"]
        batch = batch.adding(turn_rewards=by_turn, **graded_extras(grades, shape))
        return with_rewards(batch, np.where(valid, grades.total.reshape(shape), np.float32(0)))

    def written(self, tasks: Sequence[Task], texts: Sequence[str], scored: bool = False) -> Rollouts:
        """Each is an episode of one turn, which the environment has not seen."""
        require(
            not self.observed, "This method trains on written solutions, which have not seen the first observation."
        )
        batch = super().written(tasks, texts, scored)
        return batch.adding(**one_turn(batch.named()))

    def task_columns(self, tasks: Sequence[Task]) -> dict[str, list[Any]]:
        return super().task_columns(tasks) | {name: [None] * len(tasks) for name in COLUMNS}

    def _outputs(
        self, batch: Rollouts, model: LanguageModel | None, tasks: Sequence[Task], **readouts: Stage
    ) -> dict[str, np.ndarray]:
        require(
            self.whole_prompts or not tasks,
            "This method puts another prompt before the same episode. It cannot, where the chat template joins the "
            "prompt to an observation, or the environment writes the whole chat.",
        )
        return super()._outputs(batch, model, tasks, **readouts)

    def metrics(self, rollouts: Rollouts) -> Metrics:
        turns = np.where(rollouts.mask, rollouts.turn_ids + 1, 0).max(-1)
        return super().metrics(rollouts) | {"length/turns": mean(turns[turns > 0])}


def _as_requested(episode: Episode, context: Context, ids: list[int], finished: bool) -> tuple[list[int], bool]:
    """A reply within its request's own limits, and whether it is finished. A sample's start is still a sample."""
    if not (request := episode.steps[-1].request):
        return ids, finished
    allowed = ids[: request.get("max_tokens")]

    def stopped(count: int) -> bool:
        text = context.read(allowed[:count]).spelling
        return any(stop in text for stop in request.get("stop", ()))

    end = bisect.bisect_left(range(len(allowed) + 1), True, key=stopped) if request.get("stop") else len(ids) + 1
    return allowed[:end], end <= len(allowed) or (finished and allowed == ids)


def _written(episode: Episode) -> Any:
    if not isinstance(episode.task.row["prompt"], str):
        return [reply.completion_message() for reply in episode.replies]
    if len(episode.replies) == 1:
        return episode.replies[0].as_completion()
    return "\n".join(reply.text for reply in episode.replies)
