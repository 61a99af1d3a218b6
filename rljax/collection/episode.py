"""One episode as it grows, and making a batch of many."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rljax.chat import Reply
from rljax.chat.contexts import Context, ContextRenderer
from rljax.collection.assembly import prompt_arrays
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.data.values import as_chat
from rljax.envs import Step
from rljax.errors import UsageError, require
from rljax.models.packed import bucket, coarse
from rljax.rewards.failures import Failure
from rljax.types import Rollouts, one_turn


class _Turn(NamedTuple):
    context: int
    start: int  # of the reply, in that context
    given: int  # of its first tokens were not sampled
    scores: np.ndarray | None  # [3, sampled tokens], as in `Samples`
    allowed: np.ndarray | None  # [sampled tokens, C], as `restricted` takes it


@dataclasses.dataclass
class Episode:
    """Call `see`, and then `context`, `say` and `see` for each turn."""

    task: Task
    renderer: ContextRenderer
    steps: list[Step] = dataclasses.field(default_factory=list)  # the reset's, and then each turn's
    replies: list[Reply] = dataclasses.field(default_factory=list)
    turns: list[_Turn] = dataclasses.field(default_factory=list)
    contexts: list[list[int]] = dataclasses.field(default_factory=list)  # each with the prompt
    cut_off: bool = False  # by a limit; the last context then ends where the next reply would begin
    failure: Failure | None = None  # which ends it
    upcoming: Context | None = None  # what the next reply follows, unless the episode is over

    def see(self, step: Step | Failure) -> None:
        if isinstance(step, Failure):
            self.failure = step
            step = Step(None, "")
        self.steps.append(step)
        self.upcoming = None if self.failure or step.done else self._render(step)

    def _render(self, step: Step) -> Context | None:
        if not step.request:
            return self.renderer.context(self.task.row, [x.observation for x in self.steps], self.replies)
        try:
            return self.renderer.requested(self.task.row, step.request, self.replies)
        except UsageError as error:
            self.failure = Failure(str(error))
            return None

    def context(self, max_turns: int, max_tokens: int, room: int) -> list[int] | None:
        """The tokens that the next reply follows, leaving it `room`; or None if the episode is over."""
        if not self.upcoming:
            return None
        tokens = self.upcoming.tokens
        too_long = len(tokens) + room > max_tokens
        if too_long and not self.replies:
            self.failure = Failure(f"its first context has {len(tokens)} tokens, which is too many for env.max_tokens")
            return None
        if self.contexts and tokens[: len(self.contexts[-1])] == self.contexts[-1]:
            self.contexts.pop()
        self.contexts.append(tokens[:max_tokens])
        self.cut_off = too_long or self.steps[-1].truncated or len(self.replies) >= max_turns
        return None if self.cut_off else tokens

    def say(self, reply: Reply, scores: np.ndarray | None = None, choices: np.ndarray | None = None) -> None:
        """`scores` are the sampler's, for as many of the reply's last tokens as it chose from among `choices`."""
        given = len(reply.tokens) - (0 if scores is None else scores.shape[1])
        if choices is not None:
            choices = choices[:, : len(reply.tokens) - given]
            strays = choices != np.add(reply.tokens[given:], 1)
            choices = (choices * (strays.cumsum(1) == strays)).T
        self.turns.append(_Turn(len(self.contexts) - 1, len(self.contexts[-1]), given, scores, choices))
        self.contexts[-1] = self.contexts[-1] + reply.tokens
        self.replies.append(reply)

    def settle(self, reward: float | Failure | None) -> None:
        """Ends an episode that was cut off on the environment's last reward, which leaves nothing to bootstrap."""
        if isinstance(reward, Failure):
            self.failure = reward
            reward = 0.0
        if reward is not None and self.turns:
            last = self.turns[-1]
            self.cut_off = False
            self.steps[-1] = self.steps[-1]._replace(reward=self.steps[-1].reward + reward)
            self.contexts[last.context :] = [self.contexts[last.context][: last.start] + self.replies[-1].tokens]

    @property
    def rewards(self) -> list[float]:
        return [step.reward for step in self.steps[1:]]

    @property
    def is_trained_on(self) -> bool:
        """One that failed is, unless that says nothing of its replies."""
        return bool(self.turns) and (not self.failure or self.failure.of_reply)

    @property
    def finished(self) -> bool:
        return self.steps[-1].done

    def recorded(self) -> Row:
        """As a row of the kind "episodes" has it."""
        turns = {"observations": [x.observation for x in self.steps], "actions": [x.text for x in self.replies]}
        return {"prompt": self.task.row["prompt"]} | turns | {"turn_rewards": self.rewards, "finished": self.finished}

    def transcript(self) -> list[dict[str, Any]]:
        """All that follows the prompt, as messages."""
        said = [[reply.completion_message()] for reply in self.replies]
        seen = [as_chat(step.observation, "user") for step in self.steps]
        return [message for x, y in zip(seen, [*said, []], strict=True) for message in x + y]


def batch_of(groups: Sequence[Sequence[Episode]], max_turns: int, small: bool) -> Rollouts:
    """Rewards are the environment's. A `small` model gets fewer sizes, with more padding."""
    prompts = [_shared(group) for group in groups]
    rows = [[_laid_out(x, len(prompt.tokens)) for x in group] for group, prompt in zip(groups, prompts, strict=True)]
    longest = max(len(row.get("tokens", ())) for group in rows for row in group)
    width = coarse(max(longest, min(4 * max_turns, 512)), 32) if small else bucket(longest, 1, 64)
    shape = (len(groups), len(groups[0]))
    turns = min(max_turns, width) + 1
    arrays = {name: np.full((*shape, width), empty) for name, empty in _BY_TOKEN.items()}
    arrays |= {name: np.full((*shape, turns), empty) for name, empty in _BY_TURN.items()}
    if choices := max(row["allowed"].shape[1] if row else 0 for group in rows for row in group):
        arrays["allowed"] = np.zeros((*shape, width, choices), np.int32)
    for p, group in enumerate(groups):
        known: dict[Any, int] = {}
        for g, episode in enumerate(group):
            anchors = [step.anchor for step in episode.steps]
            by_turn: dict[str, Any] = {"turn_rewards": episode.rewards, "legal": [x.legal for x in episode.steps[1:]]}
            for name, keys in (("state_ids", anchors), ("action_ids", [x.answer.strip() for x in episode.replies])):
                by_turn[name] = [known.setdefault((name, key), len(known)) for key in keys]
            if (allowed := rows[p][g].pop("allowed", np.zeros(0))).size:
                arrays["allowed"][p, g, : len(allowed), : allowed.shape[1]] = allowed
            for name, values in (rows[p][g] | by_turn).items():
                arrays[name][p, g, : len(values)] = values[: arrays[name].shape[-1]]

    def each(fn: Any) -> np.ndarray:
        return np.array([[fn(episode) for episode in group] for group in groups])

    arrays |= {"rewards": arrays["turn_rewards"].sum(-1), "correct": each(lambda x: bool(x.steps[-1].solved))}
    arrays |= {"finished": each(lambda x: x.finished), "valid": each(lambda x: x.is_trained_on)}
    return Rollouts.of(prompt_arrays(prompts) | arrays | {"task_ids": np.array([task.id for task in prompts])})


SCORES = ("sampler_logprobs", "unfiltered_logprobs", "sampler_entropy")
_BY_TOKEN: dict[str, Any] = dict(tokens=np.int32(0), turn_ids=np.int32(-1), context_ids=np.int32(0))
_BY_TOKEN |= dict.fromkeys(("mask", "given", "bootstrap"), False) | dict.fromkeys(SCORES, np.float32(0))
_BY_TURN: dict[str, Any] = dict(turn_rewards=np.float32(0), legal=False, state_ids=np.int32(0), action_ids=np.int32(0))


def _shared(group: Sequence[Episode]) -> Task:
    """The task, with as much of its prompt as every context begins with."""
    task = group[0].task
    played = [x for x in group if x.is_trained_on]
    contexts = [context for x in played for context in x.contexts]
    own = bool(contexts) and any(x.steps[0].request for x in played)  # a request need not show the task's prompt
    shared: Any = os.path.commonprefix(contexts if own else [task.tokens, *contexts])  # type: ignore[type-var]
    starts = [turn.start for x in played for turn in x.turns]
    require(shared, "The contexts of an episode must begin alike, but this chat template's do not.")
    return dataclasses.replace(task, tokens=(shared if own else task.tokens)[: min([len(shared), *starts])])


def _laid_out(episode: Episode, prompt: int) -> dict[str, np.ndarray]:
    """The contexts end to end. An observation belongs to the turn that answers it."""
    if not episode.is_trained_on:
        return {}
    parts = [context[prompt:] for context in episode.contexts]
    parts[-1] += [0] * episode.cut_off  # a value is read before a token, so the last one needs a token too
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    row = {name: np.full(starts[-1], empty) for name, empty in _BY_TOKEN.items()}
    choices = max(0 if turn.allowed is None else turn.allowed.shape[1] for turn in episode.turns)
    row["allowed"] = np.zeros((starts[-1], choices), np.int32)
    row["tokens"][:] = [token for part in parts for token in part]
    row["context_ids"][:] = np.repeat(np.arange(len(parts)), np.diff(starts))
    row["turn_ids"][:] = len(episode.turns)
    row["bootstrap"][-1] = episode.cut_off
    end = 0
    for i, (turn, reply) in enumerate(zip(episode.turns, episode.replies, strict=True)):
        start = starts[turn.context] + turn.start - prompt
        last = end
        end = start + len(reply.tokens)
        row["turn_ids"][last:end] = i
        row["given"][start : start + turn.given] = row["mask"][start + turn.given : end] = True
        for name, scores in zip(SCORES, () if turn.scores is None else turn.scores, strict=False):
            row[name][start + turn.given : end] = scores
        if turn.allowed is not None:
            row["allowed"][start + turn.given : end, : turn.allowed.shape[1]] = turn.allowed
    return row


class TurnIndex(NamedTuple):
    """The turns of a batch's valid rows, in order. Where a limit cut an episode off, one more has an empty reply."""

    batch: Rollouts
    places: np.ndarray  # [N, 3] the prompt, the response and the turn
    spans: np.ndarray  # [N, 3] where the context begins, and where the reply begins and ends

    @classmethod
    def of(cls, batch: Rollouts) -> "TurnIndex":
        arrays = one_turn(batch.named()) | batch.named()
        read = (batch.mask | arrays["given"] | arrays["bootstrap"]) & batch.valid[..., None]
        ids = np.where(read, batch.turn_ids, -1)
        changes = functools.partial(np.diff, axis=-1)
        first = read & (changes(ids, prepend=-1) != 0)
        last = read & (changes(ids, append=-1) != 0)
        begins = np.where(changes(arrays["context_ids"], prepend=0) != 0, np.arange(ids.shape[-1]), 0)
        p, g, start = first.nonzero()
        spans = np.maximum.accumulate(begins, -1)[first], start, last.nonzero()[2] + ~arrays["bootstrap"][first]
        return cls(batch, np.stack([p, g, ids[first]], -1), np.stack(spans, -1))

    def tokens(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        """A turn's context, with the prompt, and its reply."""
        (p, g, _) = self.places[i]
        (begin, start, end) = self.spans[i]
        batch = self.batch
        context = np.concatenate([batch.prompt_tokens[p, batch.prompt_mask[p]], batch.tokens[p, g, begin:start]])
        return context, batch.tokens[p, g, start:end]
