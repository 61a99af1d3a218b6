"""Laying episodes out as a batch, with a row of tokens for each."""

import dataclasses
import os
from collections.abc import Hashable, Sequence

import numpy as np

from rljax import images
from rljax.collection.assembly import SAMPLER_SCORES, prompt_arrays
from rljax.collection.episode import Episode
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.models.packed import bucket, coarse
from rljax.types import Rollouts

# The value that pads each array, which also gives its type.
_TOKEN_PADDING = {
    "tokens": np.int32(0),
    "turn_ids": np.int32(-1),
    "context_ids": np.int32(0),
    "versions": np.int32(-1),
    "mask": False,
    "given": False,
    "bootstrap": False,
    **dict.fromkeys(SAMPLER_SCORES, np.float32(0)),
}
_TURN_PADDING = {"turn_rewards": np.float32(0), "legal": False, "state_ids": np.int32(0), "action_ids": np.int32(0)}


def batch_of(groups: Sequence[Sequence[Episode]], max_turns: int, small: bool) -> Rollouts:
    """Returns the batch of P groups of G episodes, with the environment's own rewards.

    For a `small` model the width is rounded more coarsely, since padding costs it less than compiling does.
    """
    tasks = [_with_shared_prompt(group) for group in groups]
    rows = {}
    for p, (group, task) in enumerate(zip(groups, tasks, strict=True)):
        for g, episode in enumerate(group):
            if episode.is_trained_on:
                rows[p, g] = _token_arrays(episode, len(task.tokens))

    longest = max((len(row["tokens"]) for row in rows.values()), default=0)
    width = coarse(max(longest, min(4 * max_turns, 512)), 32) if small else bucket(longest, 1, 64)
    turns = min(max_turns, width) + 1
    choices = max((row["allowed"].shape[1] for row in rows.values()), default=0)
    shape = (len(groups), len(groups[0]))
    arrays = {name: np.full((*shape, width), padding) for name, padding in _TOKEN_PADDING.items()}
    arrays |= {name: np.full((*shape, turns), padding) for name, padding in _TURN_PADDING.items()}
    if choices:
        arrays["allowed"] = np.zeros((*shape, width, choices), np.int32)

    for (p, g), row in rows.items():
        length = len(row["tokens"])
        for name in _TOKEN_PADDING:
            arrays[name][p, g, :length] = row[name]
        if choices:
            arrays["allowed"][p, g, :length, : row["allowed"].shape[1]] = row["allowed"]
    for p, group in enumerate(groups):
        for g, by_turn in enumerate(_turn_values(group)):
            for name, values in by_turn.items():
                arrays[name][p, g, : len(values)] = values[:turns]

    if (arrays["versions"] < 0).all():
        del arrays["versions"]
    arrays["rewards"] = arrays["turn_rewards"].sum(-1)
    arrays["correct"] = np.array([[bool(episode.steps[-1].solved) for episode in group] for group in groups])
    arrays["finished"] = np.array([[episode.finished for episode in group] for group in groups])
    arrays["valid"] = np.array([[episode.is_trained_on for episode in group] for group in groups])
    arrays["task_ids"] = np.array([task.id for task in tasks])
    return Rollouts.of(prompt_arrays(tasks) | arrays)


def _with_shared_prompt(group: Sequence[Episode]) -> Task:
    """Returns the group's task, with its tokens cut to what every context of the group begins with."""
    task = group[0].task
    played = [episode for episode in group if episode.is_trained_on]
    contexts = [context for episode in played for context in episode.contexts]
    # An environment that requests whole chats need not show the task's prompt at all.
    if not any(episode.steps[0].request for episode in played):
        contexts = [task.tokens, *contexts]
    shared = len(os.path.commonprefix(contexts))  # type: ignore[type-var]
    reply_starts = [turn.start for episode in played for turn in episode.turns]
    tokens = images.cut_before_image(contexts[0], min([shared, *reply_starts]))
    require(
        tokens,
        "The episodes of a group must share a prefix of tokens, which becomes their prompt, but the chat template "
        "renders them with no common prefix.",
    )
    return dataclasses.replace(task, tokens=tokens)


def _token_arrays(episode: Episode, prompt_length: int) -> dict[str, np.ndarray]:
    """Lays an episode's contexts end to end, less the prompt. An observation belongs to the turn that answers it."""
    contexts = [context[prompt_length:] for context in episode.contexts]
    if episode.cut_off:
        contexts[-1].append(0)  # a value is read before a token, so the bootstrap value needs a token too
    lengths = [len(context) for context in contexts]
    context_starts = np.cumsum([0, *lengths]).tolist()
    total = sum(lengths)
    choices = max((turn.allowed.shape[1] for turn in episode.turns if turn.allowed is not None), default=0)

    row = {name: np.full(total, padding) for name, padding in _TOKEN_PADDING.items()}
    row["allowed"] = np.zeros((total, choices), np.int32)
    row["tokens"][:] = [token for context in contexts for token in context]
    row["context_ids"][:] = np.repeat(np.arange(len(contexts)), lengths)
    row["turn_ids"][:] = len(episode.turns)  # for whatever follows the last reply
    row["bootstrap"][-1] = episode.cut_off

    previous_end = 0
    for turn_id, (turn, reply) in enumerate(zip(episode.turns, episode.replies, strict=True)):
        start = context_starts[turn.context] + turn.start - prompt_length
        end = start + len(reply.tokens)
        sampled = slice(start + turn.given, end)
        row["turn_ids"][previous_end:end] = turn_id
        row["given"][start : start + turn.given] = True
        row["mask"][sampled] = True
        row["versions"][sampled] = turn.version
        if turn.scores is not None:
            for name, scores in zip(SAMPLER_SCORES, turn.scores, strict=True):
                row[name][sampled] = scores
        if turn.allowed is not None:
            row["allowed"][sampled, : turn.allowed.shape[1]] = turn.allowed
        previous_end = end
    return row


def _turn_values(group: Sequence[Episode]) -> list[dict[str, Sequence[float]]]:
    """Returns each episode's values by turn. Within the group, equal states share an id, and so do equal actions."""
    ids: dict[Hashable, int] = {}

    def id_of(kind: str, text: str | None) -> int:
        return ids.setdefault((kind, text), len(ids))

    return [
        {
            "turn_rewards": episode.rewards,
            "legal": [step.legal for step in episode.steps[1:]],
            "state_ids": [id_of("state", step.anchor) for step in episode.steps],
            "action_ids": [id_of("action", reply.answer.strip()) for reply in episode.replies],
        }
        for episode in group
    ]
