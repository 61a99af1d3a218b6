"""Playing episodes of an environment, and scoring them."""

import bisect
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rljax.chat import Reply
from rljax.chat.contexts import Context
from rljax.collection import transcripts
from rljax.collection.assembly import with_rewards
from rljax.collection.episode import Episode
from rljax.collection.episode_batch import batch_of
from rljax.collection.rollout import Columns, Rollout, mean
from rljax.config import Stage, override
from rljax.data.tasks import Task
from rljax.data.values import Text
from rljax.envs.pool import EnvConfig, Games
from rljax.envs.protocol import Action
from rljax.errors import require
from rljax.models import LanguageModel
from rljax.models.packed import bucket
from rljax.rewards.grading import ENVIRONMENT
from rljax.sampling import Guided, Sampler, Samples
from rljax.sampling.sampler import row_keys
from rljax.sampling.session import Session
from rljax.types import Metrics, Rollouts, one_turn

COLUMNS = ("turn_rewards", "transcript")  # what reward functions get of an episode, besides the usual columns


class _Waiting(NamedTuple):
    """An episode that waits for its next reply."""

    episode: Episode
    context: Context  # what the reply follows
    given: list[int]  # the tokens that the reply must begin with


@dataclasses.dataclass(kw_only=True)
class Playing(Rollout):
    """A `Rollout` whose responses are whole episodes. Those of a group begin with the same seed."""

    env: EnvConfig
    observed: bool = False  # internal: whether any episode has begun with an observation
    whole_prompts: bool = True  # internal: whether every context so far has begun with all the tokens of its task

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
        key = self.next_key()
        sampler = self.sampler_at(temperature)
        group_size = group_size or self.group_size
        if model is None:
            model = self.model
        episodes = [Episode(task, self.contexts) for task in tasks for _ in range(group_size)]
        prefixes = [list(ids) for ids in prefix or [[]] * len(tasks) for _ in range(group_size)]

        # As many whole groups as the cache has room for are played at once, unless the environment allows fewer.
        groups_at_once = max(Session.most_rows(sampler, model, self.max_tokens) // group_size, 1)
        at_once = groups_at_once * group_size
        at_once = min(at_once, getattr(self.env.env, "sessions", at_once))
        for first in range(0, len(episodes), at_once):
            wave = dict(enumerate(episodes[first : first + at_once], first))
            with Games.open(self.env) as games:
                self._play(games, wave, prefixes, sampler, model, key)

        steps = [step for episode in episodes for step in episode.steps[1:]]
        self.counts["env/errors"] += sum(bool(episode.failure) for episode in episodes)
        self.counts["env/episodes"] += len(episodes)
        self.counts["env/steps"] += len(steps)
        self.counts["env/illegal"] += sum(not step.legal for step in steps)
        batch = self._scored_episodes([episodes[i : i + group_size] for i in range(0, len(episodes), group_size)])
        self._note_sampler(batch, temperature, model)
        return batch

    @property
    def max_tokens(self) -> int:
        """The longest that an episode's context may be."""
        return min(self.env.settings.max_tokens, self.model.architecture.max_positions)

    def limited(self, max_turns: int) -> "Playing":
        """Returns a copy that plays episodes of at most `max_turns`. It adds to this one's metrics and transcripts."""
        settings = override(self.env.settings, {"max_turns": max_turns})
        limited = dataclasses.replace(self, env=dataclasses.replace(self.env, settings=settings))
        self.rounds += 1  # the copy takes the next key
        return limited

    def _play(
        self,
        games: Games,
        episodes: dict[int, Episode],
        prefixes: list[list[int]],
        sampler: Sampler,
        model: LanguageModel | Guided,
        key: jax.Array,
    ) -> None:
        """Plays some episodes to their ends, all in step. Each is keyed by its row, which also indexes `prefixes`."""
        seeds = self._seeds({episode.task.id for episode in episodes.values()})
        starts = {row: (episode.task.row, seeds[episode.task.id]) for row, episode in episodes.items()}
        with self.timed("time/env"):
            outcomes = games.reset(starts)
        with self.turn():
            session = Session(sampler, model)

        live = list(episodes)
        for turn in itertools.count():
            prompts = {}
            waiting = []
            for row in live:
                episode = episodes[row]
                episode.see(outcomes[row])
                given = prefixes[row] if turn == 0 else []
                room = len(given) + sampler.max_new_tokens
                tokens = episode.context(self.env.settings.max_turns, self.max_tokens, room)
                if tokens and episode.upcoming:
                    prompts[row] = tokens + given
                    waiting.append(_Waiting(episode, episode.upcoming, given))
            live = list(prompts)
            if not live:
                break
            choices = self._choices(waiting)
            with self.timed("time/sample"), self.turn(), jax.profiler.TraceAnnotation("sample"):
                keys = np.asarray(row_keys(jax.random.fold_in(key, turn), 1, len(prefixes)))[0]
                samples = session(prompts, keys, choices)
            actions = self._record_replies(waiting, samples, choices)
            with self.timed("time/env"):
                outcomes = games.step(dict(zip(live, actions, strict=True)))

        cut_off = [row for row, episode in episodes.items() if episode.cut_off]
        with self.timed("time/env"):
            for row, reward in games.last_rewards(cut_off).items():
                episodes[row].settle(reward)
        self.counts["read_tokens"] += session.read

    def _seeds(self, task_ids: set[int]) -> dict[int, int]:
        """Returns the environment's seed for each task.

        It is the same in every round of a step, so that a baseline meets the episode that it is a baseline for.
        """
        entropy = np.asarray(jax.random.key_data(self.key)).tolist()
        seeds = {}
        for task_id in task_ids:
            word = np.random.SeedSequence([*entropy, task_id]).generate_state(1)[0]
            seeds[task_id] = int(word) >> 1  # so that it fits an int32
        return seeds

    def _choices(self, waiting: Sequence[_Waiting]) -> np.ndarray | None:
        """Returns the choices that each reply is held to, [N, C, T] as `Session` takes them, or None if none is."""
        most = max(len(episode.steps[-1].choices) for episode, _, _ in waiting)
        if not most:
            return None
        encoded: dict[Hashable, np.ndarray] = {}
        rows = []
        for episode, context, given in waiting:
            texts = episode.steps[-1].choices
            key = (texts, tuple(given), context.end)
            if key not in encoded:
                encoded[key] = self._encode_choices(context, texts, given, bucket(most))
            rows.append(encoded[key])
        return np.stack(rows)

    def _encode_choices(self, context: Context, texts: Sequence[str], given: list[int], count: int) -> np.ndarray:
        """[count, T]: each text's token ids plus one, after the `given` ones. A text that begins otherwise is zeros."""
        room = self.sampler.max_new_tokens
        choices = np.zeros((count, room), np.int32)
        for i, text in enumerate(texts):
            ids = context.spell(text, self.sampler.stop).tokens
            require(len(ids) <= room, f"The choice {text!r} takes {len(ids)} tokens. Raise rollout.max_new_tokens.")
            if ids[: len(given)] == given:
                rest = ids[len(given) :]
                choices[i, : len(rest)] = np.add(rest, 1)
        return choices

    def _record_replies(
        self, waiting: Sequence[_Waiting], samples: Samples, choices: np.ndarray | None
    ) -> list[Action]:
        """Adds each sampled reply to its episode, and returns the actions for the environment."""
        scores = np.stack([samples.logprobs, samples.unfiltered_logprobs, samples.entropy], 1)
        parsed: dict[Hashable, Reply] = {}  # in a small game, most replies are the same
        actions = []
        for i, (episode, context, given) in enumerate(waiting):
            sampled = samples.tokens[i, : samples.lengths[i]].tolist()
            sampled, finished = _within_request(episode, context, sampled, bool(samples.finished[i]))
            tokens = given + sampled
            key = (tuple(tokens), context.end)
            if key not in parsed:
                parsed[key] = context.read(tokens)
            reply = parsed[key]
            episode.say(reply, scores[i, :, : len(sampled)], None if choices is None else choices[i])

            action = Action.of_reply(reply)
            action.thinks = not context.plain and context.template.forms.thinks
            action.finished = finished
            action.tokens = (episode.turns[-1].start, len(tokens))
            actions.append(action)
        self.counts["sampled_tokens"] += int(samples.lengths.sum())
        self.counts["env/cut_replies"] += sum(not action.finished for action in actions)
        return actions

    def _scored_episodes(self, groups: list[list[Episode]]) -> Rollouts:
        """Scores episodes, and returns their batch. What the reward functions give goes to the last turn."""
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
            not self.observed, "This method trains on written solutions, which have not seen the first observation."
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
            "This method puts another prompt before the same episode. It cannot, where the chat template joins the "
            "prompt to an observation, or the environment writes the whole chat.",
        )
        return super()._outputs(batch, model, tasks, **readouts)

    def metrics(self, rollouts: Rollouts) -> Metrics:
        turns = np.where(rollouts.mask, rollouts.turn_ids + 1, 0).max(-1)
        return super().metrics(rollouts) | {"length/turns": mean(turns[turns > 0])}


def _within_request(episode: Episode, context: Context, ids: list[int], finished: bool) -> tuple[list[int], bool]:
    """Cuts a reply to the `max_tokens` and `stop` strings that the environment requested, if it did.

    Returns its tokens and whether it is finished. The start of a sample is still a sample, so cutting adds no bias.
    """
    request = episode.steps[-1].request
    if not request:
        return ids, finished
    kept = ids[: request.get("max_tokens")]
    stops = request.get("stop", ())

    def has_stopped(count: int) -> bool:
        text = context.read(kept[:count]).spelling
        return any(stop in text for stop in stops)

    if stops:
        end = bisect.bisect_left(range(len(kept) + 1), True, key=has_stopped)
        if end <= len(kept):
            return kept[:end], True
    return kept, finished and kept == ids


def _completion(episode: Episode) -> Text:
    """Returns what reward functions get as an episode's completion: the model's replies, without the observations."""
    if not isinstance(episode.task.row["prompt"], str):
        return [reply.completion_message() for reply in episode.replies]
    if len(episode.replies) == 1:
        return episode.replies[0].as_completion()
    return "\n".join(reply.text for reply in episode.replies)
