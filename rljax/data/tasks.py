"""Prompts as tasks, and the order in which a run meets them."""

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rljax.chat import Template
from rljax.data.json_rows import Row
from rljax.data.tokenized import Tokenized
from rljax.data.values import brief, number
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")
Encode = Callable[[Sequence[Row]], list[list[int]]]  # the tokens of each row's prompt


@dataclasses.dataclass(frozen=True)
class Task:
    """A row of the data with its prompt's tokens, as a collector gets it."""

    id: int  # its place among the tasks of its split
    row: Row  # "prompt", and the columns that reward functions get
    tokens: list[int]


@contextlib.contextmanager
def naming(row: Row) -> Iterator[None]:
    """Says which row a chat template could not show."""
    try:
        yield
    except UsageError as error:
        chat = row["prompt"] or row["responses"][0]
        if not isinstance(chat, str):
            chat = next((message for message in chat if message["role"] == "user"), chat[0])["content"]
        raise UsageError(f"The row that begins {brief(chat)} cannot be used. {error}") from error


def encode_prompts(template: Template, rows: Sequence[Row]) -> list[list[int]]:
    """Each with its row's tools and arguments for the template."""
    texts = []
    for row in rows:
        with naming(row):
            texts.append(template.for_row(row).render(row["prompt"]))
    encoded: dict[int, list[int]] = {}
    for plain in (True, False):  # in batches, which take half the time
        places = [i for i, row in enumerate(rows) if isinstance(row["prompt"], str) == plain]
        if places:
            ids = template.tokenizer([texts[i] for i in places], add_special_tokens=plain, verbose=False)["input_ids"]
            encoded.update(zip(places, ids, strict=True))
    return [encoded[i] for i in range(len(rows))]


def encode_tasks(rows: Sequence[Row], encoder: Encode, limit: int, split: str, lazy: bool) -> Tokenized[Task]:
    """Of the rows whose prompt has at most `limit` tokens."""

    def encode(rows: Sequence[Row]) -> list[Task]:
        encoded = encoder(rows)
        require(all(encoded), f"A {split} prompt has no character that the tokenizer knows.")
        return [Task(0, row, tokens) for row, tokens in zip(rows, encoded, strict=True)]

    def flaw(task: Task) -> str:
        if len(task.tokens) <= limit:
            return ""
        return f"are longer than {limit} tokens (data.max_prompt_tokens, or the room that the model leaves for a reply)"

    return Tokenized(rows, encode, flaw, f"{split} prompts", lazy)


def reworded(encoder: Encode, limit: int, task: Task, text: str) -> Task:
    """The task with `text` after its last user message, or as it was if that would make it longer than `limit`."""
    prompt = task.row["prompt"]
    if isinstance(prompt, str):
        prompt += text
    else:
        last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
        prompt = [m | {"content": m["content"] + text} if i == last else m for i, m in enumerate(prompt)]
    (tokens,) = encoder([task.row | {"prompt": prompt}])
    if len(tokens) > limit:
        log.warning(f"Task {task.id} goes without its hint, which leaves the model no room for a response.")
        return task
    return Task(task.id, task.row | {"prompt": prompt}, tokens)


def shuffled(tasks: Sequence[Any], seed: int) -> Callable[[int], Any]:
    """The endless order of a run, a new permutation for each epoch. A position in it is all that a checkpoint needs."""

    @functools.lru_cache(2)
    def permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(tasks))

    return lambda position: tasks[permutation(position // len(tasks))[position % len(tasks)]]


def ordered(rows: Sequence[Row], seed: int, column: str, length: int) -> Callable[[int], int]:
    """The place of the row at each position: `shuffled`, or in rising order of a `column`.

    Each of that column's values gets an equal share of `length` positions.
    """
    if not column:
        return shuffled(range(len(rows)), seed)
    places = collections.defaultdict(list)
    try:
        for place, row in enumerate(rows):
            places[number(row.get(column), column)].append(place)
    except ValueError as error:
        raise UsageError(f"data.curriculum needs a number in every training row, but {error}.") from error
    levels = [shuffled(places[value], seed) for value in sorted(places)]
    return lambda position: levels[min(position * len(levels) // max(length, 1), len(levels) - 1)](position)
