"""A writer of tasks that asks a language model: the policy itself, another model, or an endpoint."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from rljax import images, marks
from rljax.chat import Template
from rljax.chat.messages import Message
from rljax.collection import Rollout
from rljax.collection.reader import written_replies
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.data.values import Text
from rljax.errors import Unavailable, require, unknown
from rljax.hosts import jsonable
from rljax.rewards.voting import WritingJudge

POLICY = "policy"
_TASK = "{task}"
_REQUEST = (
    "Here is a task, as a JSON object.\n\n{task}\n\nWrite one new task of the same kind, which needs the same skills "
    "and is a little different. Make sure that every value in it is right. Reply with one JSON object that has the "
    "same keys."
)
_INHERITED = (sets.COLUMN, "tools", "chat_template_kwargs")  # they say how a task is put, and not what it is


@dataclasses.dataclass(frozen=True)
class PolicyWriter:
    """The policy, with the `write` of a `learners.Reader`. The `rollout` samples, and counts the tokens."""

    rollout: Rollout
    template: Template

    def write(
        self, chats: Sequence[Text], *, samples: int = 1, max_new_tokens: int, temperature: float = 1.0, seed: int
    ) -> list[list[str | Exception]]:
        """In place of a reply that was cut off, or whose chat leaves it no room, there is a ValueError."""
        # The run's stop strings end an answer to a task, and have no meaning here.
        sampler = dataclasses.replace(self.rollout.sampler, max_new_tokens=max_new_tokens, stop=())
        rollout = dataclasses.replace(self.rollout, sampler=sampler, key=jax.random.key(seed), rounds=0)
        sample = functools.partial(rollout.sample, group_size=samples, temperature=temperature)
        positions = rollout.model.architecture.max_positions
        return written_replies(chats, self.template, sample, samples, max_new_tokens, positions)


def json_row(reply: str) -> Row | None:
    """Returns the last JSON object in a reply, or None if it has none."""
    decoder = json.JSONDecoder(strict=False)  # models break lines inside strings
    found = None
    start = reply.find("{")
    while start >= 0:
        try:
            found, end = decoder.raw_decode(reply, start)
        except (ValueError, RecursionError):
            end = start + 1
        start = reply.find("{", end)
    return found


def _check(rows: Sequence[Row], *, template: str, columns: Sequence[str], max_new_tokens: int, **_: object) -> None:
    require(
        _TASK in template,
        f"The template of ask_model needs {_TASK}, which stands for the task that the new one is written from.",
    )
    require(max_new_tokens >= 1, "ask_model needs max_new_tokens of at least 1.")
    require(
        not any(map(images.within, rows)),
        "ask_model writes only text, and these tasks have images. Give pool.write a function of your own.",
    )
    known = {name for row in rows for name in row}
    for name in columns:
        if name not in known:
            raise unknown("column of ask_model", name, known)


@marks.checks_rows(_check)
def ask_model(
    parents: Sequence[Row],
    models: Mapping[str, WritingJudge],
    rng: np.random.Generator,
    *,
    model: str = POLICY,
    template: str = _REQUEST,
    columns: Sequence[str] = (),
    parse: Callable[[str], Row | None] = json_row,
    max_new_tokens: int = 512,
    temperature: float = 1.0,
) -> list[Row | ValueError]:
    """For `pool.write`: shows a language model each parent, and reads a new task from its reply.

    Nothing here checks that a written answer is right. Use a model that is stronger than the policy, or `pool.keep`.

    Args:
      parents: the rows to write from.
      models: the policy, and those of `config.needs`.
      rng: gives the seed.
      model: "policy", or the name of one of `config.needs`.
      template: the request. `{task}` becomes the parent's columns as JSON, and any other braces stay as they are.
      columns: those that the model is shown and must write; by default all. The new row has None in the others, and
        never the parent's values. For a chat, "prompt" is the text of the last user's message.
      parse: turns a reply into a dict of those columns, or into None.
      max_new_tokens: the limit on a reply, with any reasoning. One that is cut off counts as malformed.
      temperature: of the model's sampling.
    """
    shown = [_shown(parent, columns) for parent in parents]
    texts = [json.dumps(each, ensure_ascii=False, default=jsonable) for each in shown]
    chats = [[{"role": "user", "content": template.replace(_TASK, text)}] for text in texts]
    seed = int(rng.integers(2**30))
    replies = models[model].write(chats, samples=1, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    outages = [reply for (reply,) in replies if isinstance(reply, Unavailable)]
    if outages and len(outages) == len(replies):
        raise outages[0]
    rows: list[Row | ValueError] = []
    for parent, wanted, (reply,) in zip(parents, shown, replies, strict=True):
        if isinstance(reply, ValueError):
            rows.append(reply)
        elif isinstance(reply, str):
            rows.append(_child(parent, wanted, parse(reply), reply))
    return rows


def _last_question(chat: Sequence[Message]) -> int:
    return max((index for index, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)


def _shown(parent: Row, columns: Sequence[str]) -> Row:
    names = columns or [name for name in parent if name not in _INHERITED]
    shown = {name: parent[name] for name in names if parent.get(name) is not None}
    if isinstance(shown.get("prompt"), list):
        shown["prompt"] = parent["prompt"][_last_question(parent["prompt"])]["content"]
    return shown


def _like(value: object, example: object) -> object:
    """Models often drop the quotes around a number."""
    return str(value) if isinstance(example, str) and type(value) in (int, float) else value


def _child(parent: Row, wanted: Row, parsed: object, reply: str) -> Row | ValueError:
    """The row that a reply gives, with only the `wanted` columns of what was `parsed` from it."""
    if not isinstance(parsed, dict) or any(parsed.get(name) is None for name in wanted):
        return ValueError(f"the reply does not give {' and '.join(wanted)}: {reply[-200:]!r}")
    written = {name: _like(parsed[name], value) for name, value in wanted.items()}
    row = {name: value if name in (*_INHERITED, "prompt") else None for name, value in parent.items()} | written
    prompt = parent["prompt"]
    if "prompt" in written and not (isinstance(written["prompt"], str) and written["prompt"].strip()):
        return ValueError("its 'prompt' is not a text")  # so that no model writes a system message
    if "prompt" in written and isinstance(prompt, list):
        last = _last_question(prompt)
        row["prompt"] = [*prompt[:last], prompt[last] | {"content": written["prompt"]}, *prompt[last + 1 :]]
    return row
