"""Transcripts: what the log says of each scored response. docs/samples.md lists their columns.

A transcript keeps its tokens as ids, under `TOKENS`. Only the few that are saved have them spelt out.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rljax.chat import Reply
from rljax.collection.episode import Episode
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.hosts import jsonable
from rljax.rewards.grading import Grades
from rljax.types import Rollouts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENS = "_tokens"  # a dict of the response's "sample_id", "ids", "logprobs" and any "turns"; a denoiser has the first
SAMPLE_IDS = "sample_ids"  # the array [P, G] by which a row of a batch finds its transcript

# A reward's `log_extra` may not replace these.
_OWN_COLUMNS = (
    "step", "split", "task", "group", "data_source", "prompt", "completion", "answer", "reward", "rewards", "score",
    "correct", "finished", "length", "failure", "extreme", "advantage", "parsed", "observations", "actions",
    "turn_rewards", "tokens", "logprobs", "token_advantages", "token_turns", "origin", "image_files", "sample",
)  # fmt: skip
_INCOMPLETE = "\ufffd"  # what a tokenizer makes of a part of a character
_MOST_BYTES = 4  # of one character


def of_reply(reply: Reply, logprobs: np.ndarray) -> Row:
    """The start of a single reply's transcript. `logprobs` are those of its last tokens, which were sampled."""
    return {"completion": reply.text} | _of_replies([reply], [logprobs])


def of_episode(episode: Episode) -> Row:
    """The start of an episode's transcript, which is also a data row of the kind "episodes"."""
    replies = episode.replies
    logprobs = [np.zeros(0) if turn.scores is None else turn.scores[1] for turn in episode.turns]
    row: Row = {"completion": replies[-1].text if replies else ""}
    row |= episode.recorded() | _of_replies(replies, logprobs)
    row[TOKENS]["turns"] = np.repeat(np.arange(len(replies)), [len(reply.tokens) for reply in replies])
    return row


def _of_replies(replies: Sequence[Reply], logprobs: Sequence[np.ndarray]) -> Row:
    ids = np.array([token for reply in replies for token in reply.tokens], np.int32)
    padded = np.full(len(ids), np.nan, np.float32)  # a token that was written for the model has none
    end = 0
    for reply, sampled in zip(replies, logprobs, strict=True):
        end += len(reply.tokens)
        padded[end - len(sampled) : end] = sampled
    row: Row = {"length": len(ids), TOKENS: {"ids": ids, "logprobs": padded}}
    if any(reply.reasoning or reply.calls for reply in replies):
        row["parsed"] = [reply.message() for reply in replies]
    return row


def of_task(task: Task, group: int) -> Row:
    """The columns that the transcripts of one group share."""
    row: Row = {"task": task.id, "group": group}
    if task.row.get(sets.COLUMN) is not None:
        row[sets.COLUMN] = task.row[sets.COLUMN]
    row["prompt"] = task.row["prompt"]
    for column in ("answer", "solution"):
        if task.row.get(column) is not None:
            row["answer"] = _writable(task.row[column])
            break
    return row


def _writable(value: object) -> object:
    """A source in Python may give any object as an answer. One that JSON cannot hold becomes its text."""
    try:
        json.dumps(value, default=jsonable)
    except (TypeError, ValueError):
        return str(value)
    return value


def of_grades(grades: Grades, index: int) -> Row:
    """The columns that say what one response has earned."""
    row: Row = {
        "reward": float(grades.total[index]) if grades.valid[index] else None,
        "rewards": {name: _number(scores[index]) for name, scores in grades.parts.items()},
        "score": _number(grades.task_scores[index]),
        "correct": bool(grades.correct[index]),
    }
    if index in grades.causes:
        row["failure"] = grades.causes[index]
    return row


def of_logged(extras: Row) -> Row:
    """The columns that rewards have logged, under names that are free."""
    return {f"logged/{name}" if name in _OWN_COLUMNS else name: value for name, value in extras.items()}


def without_tokens(transcript: Row) -> Row:
    return {name: value for name, value in transcript.items() if name != TOKENS}


@dataclasses.dataclass(frozen=True)
class Credit:
    """The advantages [P, G, T] that one update gave to a batch's tokens, where `mask` is true."""

    batch: Rollouts
    advantages: np.ndarray
    mask: np.ndarray

    def groups(self) -> list[tuple[int, list[int]]]:
        """Each group that was trained on, as its task and the sample ids of its rows."""
        if SAMPLE_IDS not in self.batch.extras:
            return []
        trained = self.mask.any((1, 2))
        tasks = self.batch.extras["task_ids"][trained].tolist()
        return list(zip(tasks, self.batch.extras[SAMPLE_IDS][trained].tolist(), strict=True))

    def of(self, transcript: Row) -> np.ndarray | None:
        """The advantage of each of a response's own tokens, NaN where it was not trained on; or None if none was."""
        batch = self.batch
        if SAMPLE_IDS not in batch.extras:
            return None
        tokens = transcript[TOKENS]
        for p, g in np.argwhere(batch.extras[SAMPLE_IDS] == tokens["sample_id"]):
            own = batch.mask[p, g] | batch.extras["given"][p, g]
            # A collector may have put another response in this row, or have replayed an earlier step's.
            is_same = "ids" not in tokens or np.array_equal(batch.tokens[p, g, own], tokens["ids"])
            if is_same and batch.extras["task_ids"][p] == transcript["task"] and self.mask[p, g].any():
                return np.where(self.mask[p, g], self.advantages[p, g], np.nan)[own]
        return None


class Speller:
    """Turns token ids into texts that join up to the response."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase"):
        self._tokenizer = tokenizer
        # Some tokenizers drop the space at the start of a text, so tokens are read after another.
        self._lead = tokenizer("a", add_special_tokens=False)["input_ids"][-1:]
        self._lead_length = len(self._decode(self._lead))
        self._text = functools.lru_cache(2**16)(self._uncached_text)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _uncached_text(self, *ids: int) -> str:
        return self._decode([*self._lead, *ids])[self._lead_length :]

    def __call__(self, ids: Sequence[int]) -> list[str]:
        """A text for each token. A character of several tokens goes to the first, and leaves the others empty."""
        texts: list[str] = []
        while len(texts) < len(ids):
            start = len(texts)
            count = self._tokens_to_a_whole_character(ids[start : start + 2 * _MOST_BYTES])
            texts += [self._text(*ids[start : start + count])] + [""] * (count - 1)
        return texts

    def _tokens_to_a_whole_character(self, ids: Sequence[int]) -> int:
        for count in range(1, len(ids) + 1):
            if _INCOMPLETE not in self._text(*ids[:count]):
                return count
        return 1  # the model wrote bytes that are no text


def summary(transcript: Row, advantages: np.ndarray | None) -> Row:
    """A transcript as it is saved, but for what `by_token` gives."""
    row = without_tokens(transcript)
    if advantages is not None:
        row["advantage"] = _rounded(np.nanmean(advantages))
    return row


def by_token(transcript: Row, advantages: np.ndarray | None, speller: Speller) -> Row:
    """The columns of a saved transcript that have an item for each token."""
    tokens = transcript[TOKENS]
    logprobs = np.round(tokens["logprobs"].astype(float), 3).tolist()
    row: Row = {"tokens": speller(tokens["ids"].tolist()), "logprobs": [_number(value) for value in logprobs]}
    if advantages is not None and (advantages != advantages[0]).any():
        row["token_advantages"] = [_rounded(value) for value in advantages]
    if "turns" in tokens:
        row["token_turns"] = tokens["turns"].tolist()
    return row


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _rounded(value: float) -> float | None:
    return _number(float(f"{value:.4g}"))
