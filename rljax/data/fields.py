"""From a row in any of the usual shapes to rows of the kind that a method reads. docs/data.md lists both."""

import functools
import os
from collections.abc import Callable
from typing import Any

from rljax.chat.replies import whole_text
from rljax.data import values
from rljax.data.json_rows import Row
from rljax.data.values import Text, as_chat, number, sequence, text

_OUTCOME = "final_answer_correct"
QUESTIONS = ("question", "query", "problem", "input")  # the usual names for what a user asks
# The first of a field's names that a row has is the one read.
_FIELDS = {
    "prompt": ("prompt", "instruction", *QUESTIONS),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "responses": ("responses", "completions", "steps"),
    "scores": ("scores", "rewards"),
    "score_chosen": ("score_chosen", "chosen_score", "chosen_rating"),
    "score_rejected": ("score_rejected", "rejected_score", "rejected_rating"),
    **{name: (name,) for name in ("chosen", "rejected", "text", "system", "label", "labels", "ranks", "comparisons")},
    **{name: (name,) for name in ("margin", "observations", "actions", "turn_rewards", "finished", _OUTCOME)},
}
NAMES = frozenset(name for names in _FIELDS.values() for name in names)
_PLAIN_PAIR = {name: name for name in ("prompt", "chosen", "rejected")}


def is_plain_pair(row: Row) -> bool:
    plain = columns_of(tuple(row)) == _PLAIN_PAIR
    return plain and all(type(row[name]) is str and text(row[name], name) for name in _PLAIN_PAIR)


def is_lone_prompt(row: Row, found: dict[str, str]) -> bool:
    """Whether it has a prompt, and no other column that could add to that."""
    column = found.get("prompt", "instruction")
    return column != "instruction" and "system" not in found and "chosen" not in found and row[column] is not None


def lone_prompt(row: Row, column: str, chat: bool) -> Row:
    prompt = text(row[column], "prompt")
    result = {"prompt": None, **row}
    if column != "prompt":
        del result[column]
    result["prompt"] = as_chat(prompt, "user") if chat else prompt
    return result


@functools.lru_cache(256)
def columns_of(keys: tuple[str, ...]) -> dict[str, str]:
    """The column that each field is read from."""
    return {field: name for field, names in _FIELDS.items() for name in names[::-1] if name in keys}


class Fields:
    """One row. A field is taken out of `rest` as it is read, and what is left is kept."""

    def __init__(self, row: Row, chat: bool, solution: Callable[[Text], str]):
        self.solution = solution  # the text of a reply that an online method gets as its `solution`
        self.rest = dict(row)
        self.found = columns_of(tuple(row))
        self.chat = chat or "system" in self.found or self.found.get("prompt") == "instruction"

    def has(self, field: str) -> bool:
        return self.rest.get(self.found.get(field, "")) is not None

    def take(self, field: str) -> Any:
        return self.rest.pop(self.found.get(field, field))

    def prompt(self) -> Text:
        prompt = text(self.take("prompt"), "prompt")
        if self.found["prompt"] == "instruction" and isinstance(prompt, str):
            self.rest.pop("input", None)  # Alpaca's, which is by now a part of the instruction, or empty
        return prompt

    def context(self, prompt: Text, chat: bool = False) -> Text:
        if not (chat or self.chat):
            return prompt
        system = self.take("system") if "system" in self.found else None
        return (
            values.with_system(as_chat(prompt, "user"), text(system, "system")) if system else as_chat(prompt, "user")
        )

    def group(self, responses: list[Text], name: str) -> tuple[Text, list[Text]]:
        """A prompt and its responses, all plain or all chats. Without a prompt, it is what the responses share."""
        if all(isinstance(x, list) and len(x) > 1 and x[0]["role"] != "assistant" for x in responses):
            shared = min(
                len(os.path.commonprefix([list(map(repr, x)) for x in responses])), *(len(x) - 1 for x in responses)
            )  # type: ignore[type-var]
            prompt = responses[0][:shared]
            responses = [x[shared:] for x in responses]
            given = self.take("prompt") if self.has("prompt") else None
            if isinstance(given, list) and prompt[: len(given)] != (given := text(given, "prompt")):
                prompt = given + prompt
            if not prompt or any(x[0]["role"] != "assistant" for x in responses):
                raise ValueError(f"the chats of {name} must be the same up to a reply of the assistant")
        elif self.has("prompt") or len(responses) == 1:
            prompt = self.prompt()
        elif self.has("messages"):
            prompt = values.messages(self.take("messages"), "messages")
        elif all(isinstance(x, str) for x in responses):
            prompt = _shared_words(responses)
            responses = [x[len(prompt) :] for x in responses]
            if not prompt and "prompt" in self.found:
                raise ValueError("'prompt' is null, and the responses do not begin with one")
        else:
            raise KeyError("prompt")
        self.rest.pop("prompt", None)  # a null, as Parquet gives where only some rows have one
        prompt = self.context(prompt, any(isinstance(x, list) for x in responses))
        responses = responses if isinstance(prompt, str) else [as_chat(x, "assistant") for x in responses]
        if any(isinstance(x, list) and x[-1]["role"] != "assistant" for x in responses):
            raise ValueError(f"{name} must end with a message of the assistant")
        return prompt, responses

    def prompts(self) -> list[Row]:
        if self.has("chosen") and self.has("rejected"):
            (row,) = self.rankings()
            prompt = row.pop("prompt")
            best = self.solution(row.pop("responses")[0])
            return [{"prompt": text(prompt, "prompt"), "solution": best} | self.rest]
        if self.has("prompt") or not self.has("messages"):
            return [{"prompt": self.context(self.prompt())} | self.rest]
        chat = self.context(values.messages(self.take("messages"), "messages"))
        answered = len(chat) > 1 and chat[-1]["role"] == "assistant"
        return [({"prompt": chat[:-1], "solution": self.solution(chat)} if answered else {"prompt": chat}) | self.rest]

    def chats(self) -> list[Row]:
        """Of pairs and rankings the best response, and of labelled rows those that are good."""
        if self.rest.get("label") is False:
            return []
        if self.has("messages") and not self.has("chosen") and not self.has("completion"):
            chat = self.context(values.messages(self.take("messages"), "messages"))
            if not any(message["role"] == "assistant" for message in chat[1:]):
                raise ValueError("'messages' has no reply of the assistant to learn from")
            return [{"messages": chat} | self.rest]
        if self.has("chosen") or self.has("responses"):
            (row,) = self.rankings()
            prompt = row["prompt"]
            completion = row["responses"][row["scores"].index(max(row["scores"]))]
        elif self.has("text") and not self.has("completion"):
            return [{"text": text(self.take("text"), "text")} | self.rest]
        else:
            prompt, (completion,) = self.answered()
        if (
            self.chat
            and isinstance(prompt, list)
            and len(completion) == 1
            and "assistant" not in (m["role"] for m in prompt)
        ):
            return [{"messages": prompt + completion} | self.rest]
        return [{"prompt": prompt, "completion": completion} | self.rest]

    def answered(self) -> tuple[Text, list[Text]]:
        if self.has("messages") and not self.has("completion"):
            return self.group([values.messages(self.take("messages"), "messages")], "'messages'")
        if self.has("messages") and not self.has("prompt"):
            self.found = self.found | {"prompt": self.found["messages"]}
        return self.group([text(self.take("completion"), "completion")], "'completion'")

    def pairs(self) -> list[Row]:
        scored = self.has("scores") or self.has("score_chosen")
        (row,) = self.rankings()
        prompt = row["prompt"]
        responses = row["responses"]
        scores = row["scores"]
        return [
            {"prompt": prompt, "chosen": responses[i], "rejected": responses[j]}
            | ({"score_chosen": scores[i], "score_rejected": scores[j]} if scored else {})
            | self.rest
            for i, j in comparisons(row)
        ]

    def labels(self) -> list[Row]:
        if not self.has("label") and (self.has("chosen") or self.has("responses")):
            (row,) = self.rankings()
            winners, losers = (set(side) for side in zip(*comparisons(row) or [[-1, -1]], strict=True))
            marked = [(x, i in winners) for i, x in enumerate(row["responses"]) if (i in winners) != (i in losers)]
            return [{"prompt": row["prompt"], "completion": x, "label": good} | self.rest for x, good in marked]
        label = values.label(self.take("label"), "label")
        (prompt, (completion,)) = self.answered()
        return [{"prompt": prompt, "completion": completion, "label": label} | self.rest]

    def rankings(self) -> list[Row]:
        if self.has("margin"):
            self.rest["margin"] = number(self.rest["margin"] or 0, "margin")
        if self.has("chosen") or not self.has("responses"):
            return [self.two_sided() | self.rest]
        texts = [text(x, "responses", may_be_empty=True) for x in sequence(self.take("responses"), "responses")]
        field = next((field for field in ("scores", "ranks") if self.has(field)), "")
        scores = [number(x, field) for x in sequence(self.take(field), field)] if field else range(1, len(texts) + 1)
        if len(scores) != len(texts) or len(texts) < 2:
            raise ValueError(
                f"it has {len(texts)} responses and {len(scores)} {field or 'ranks'}: give 2 or more of each"
            )
        prompt, responses = self.group(texts, "'responses'")
        row = {"prompt": prompt, "responses": responses}
        row["scores"] = [x if field == "scores" else float(len(texts) - x) for x in scores]
        if self.has("comparisons"):
            pairs = row["comparisons"] = _checked(self.take("comparisons"), len(texts))
            if not field:  # wins less losses
                row["scores"] = [float(sum((i == x) - (i == y) for x, y in pairs)) for i in range(len(texts))]
        return [row | self.rest]

    def two_sided(self) -> Row:
        """Chosen and rejected, of which RewardBench 2 has several."""
        sides = []
        for name in ("chosen", "rejected"):
            value = self.take(name)
            several = isinstance(value, list) and value and all(isinstance(x, str) for x in value)
            sides.append([text(x, name) for x in (value if several else [value])])
        (prompt, responses) = self.group(sides[0] + sides[1], "'chosen' and 'rejected'")
        good = len(sides[0])
        row = {"prompt": prompt, "responses": responses, "scores": [1.0] * good + [0.0] * len(sides[1])}
        if len(responses) == 2 and (self.has("score_chosen") or self.has("score_rejected")):
            row["scores"] = [number(self.take(name), name) for name in ("score_chosen", "score_rejected")]
            row["comparisons"] = [[0, 1]]  # whatever the scores say
        return row

    def steps(self) -> list[Row]:
        """A label may be None. A row that has only an outcome has that as `final_answer_correct`."""
        if self.has("chosen") or (self.has("label") and not self.has("responses")):
            return [_with_outcome(row, self.solution) for row in self.labels()]
        if not self.has("responses"):
            raise KeyError("completions")
        steps = [text(x, "completions", may_be_empty=True) for x in sequence(self.take("responses"), "completions")]
        if not all(isinstance(step, str) for step in steps) or not "".join(steps).strip():
            raise ValueError("its steps must be text")
        if self.has(_OUTCOME):
            self.rest[_OUTCOME] = None if self.rest[_OUTCOME] == "" else values.label(self.rest[_OUTCOME], _OUTCOME)
        if self.has("labels") or not (self.has("label") or self.has(_OUTCOME)):
            labels = [x if x is None else values.label(x, "labels") for x in sequence(self.take("labels"), "labels")]
        else:
            labels = (
                values.up_to_first_wrong(self.take("label"), len(steps)) if self.has("label") else [None] * len(steps)
            )
        if set(labels) == {None} and not self.has(_OUTCOME):
            raise ValueError(f"it has no label for any step, and no {_OUTCOME!r}")
        if len(steps) != len(labels):
            raise ValueError(f"it has {len(steps)} steps but {len(labels)} labels")
        return [{"prompt": self.context(self.prompt()), "completions": steps, "labels": labels} | self.rest]

    def episodes(self) -> list[Row]:
        """One that is not `finished` was cut off, and needs its last observation.

        A run's samples are such rows. Those of its evaluations, and failed ones, are left out. Whatever their `reward`
        has beyond the turns' goes to the last turn.
        """
        if self.rest.get("failure") or self.rest.get("split") == "eval":
            return []
        seen, actions = (
            [text(x, name, may_be_empty=True) for x in sequence(self.take(name), name)]
            for name in ("observations", "actions")
        )
        if not all(isinstance(action, str) for action in actions):
            raise ValueError("each of 'actions' must be text")
        field = "turn_rewards" if self.has("turn_rewards") or not self.has("scores") else "scores"
        rewards = [number(x, field) for x in sequence(self.take(field), field)]
        finished = values.label(self.take("finished"), "finished") if self.has("finished") else True
        if len(rewards) != len(actions) or len(seen) - len(actions) not in (1, 1 - finished):
            raise ValueError(
                f"it has {len(actions)} actions, {len(rewards)} rewards and {len(seen)} observations. Each action "
                "needs a reward and an observation before it, and an episode that is not finished needs one more"
            )
        if self.rest.get("reward") not in (None, ""):
            rewards[-1] = number(self.rest["reward"], "reward") - sum(rewards[:-1])
        turns = {"observations": [*seen, ""][: len(actions) + 1], "actions": actions, "turn_rewards": rewards}
        return [self.rest | {"prompt": self.context(self.prompt())} | turns | {"finished": finished}]


def _with_outcome(row: Row, solution: Callable[[Text], str]) -> Row:
    row = dict(row)
    completion = row.pop("completion")
    outcome = row.pop("label")
    prompt = row["prompt"] if isinstance(completion, str) else row["prompt"] + completion[:-1]
    reply = whole_text(solution(completion))
    return row | {"prompt": prompt, "completions": [reply], "labels": [None], _OUTCOME: outcome}


def comparisons(row: Row) -> list[list[int]]:
    """The [winner, loser] places of a ranking's responses."""
    scores = row["scores"]
    by_score = ([i, j] for i, x in enumerate(scores) for j, y in enumerate(scores) if x > y)
    return row["comparisons"] if "comparisons" in row else list(by_score)


def _checked(value: Any, count: int) -> list[list[int]]:
    pairs = [] if value in ([], "[]") else sequence(value, "comparisons")
    for pair in pairs:
        if (
            not isinstance(pair, list)
            or len(pair) != 2
            or pair[0] == pair[1]
            or any(i not in range(count) for i in pair)
        ):
            raise ValueError(f"'comparisons' must be [winner, loser] places from 0 to {count - 1}, not {pair!r}")
    return pairs


def _shared_words(texts: list[str]) -> str:
    """What all begin with, up to the space before the word in which they part. Some scripts have no spaces."""
    shared = os.path.commonprefix(texts)[: min(map(len, texts)) - 1]
    if shared and not shared[-1].isascii() and " " not in shared:
        return shared
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
