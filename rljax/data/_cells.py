"""Takes the fields out of one row: its prompt in context, its responses, and its numbers."""

import os
from collections.abc import Callable
from typing import Any

from rljax.chat.messages import Message
from rljax.data import values
from rljax.data.fields import columns_of
from rljax.data.json_rows import Row
from rljax.data.values import Text, as_chat, number, sequence, text

# By the column that has a converted row's responses: the others that `examples.as_group` would read in its place.
_MISLEADING = {
    "responses": ("comparisons",),
    "chosen": ("responses", "score_chosen", "score_rejected"),
    "completion": ("comparisons", "responses", "chosen"),
    "messages": ("comparisons", "responses", "chosen", "completion"),
    "text": ("comparisons", "responses", "chosen", "completion", "messages"),
}


class Cells:
    """The cells of a row that is being read. A missing column raises KeyError, and a bad value ValueError.

    Taking a field removes its column from `rest`, so an instance serves one conversion.

    Args:
      row: in one of the shapes that `layouts.standard` gives.
      chat: whether plain text becomes messages.
      solution: gives the text of a reply, which an online method gets as the column `solution`.
      unread_cells_yield: whether an unread cell gives way to a value of that name that was read from other columns.
    """

    def __init__(self, row: Row, chat: bool, solution: Callable[[Text], str], unread_cells_yield: bool = True):
        self.solution = solution
        self.unread_cells_yield = unread_cells_yield
        self.rest = dict(row)
        self.columns = columns_of(tuple(row))
        self.chat = chat or "system" in self.columns or self.columns.get("prompt") == "instruction"

    def with_rest(self, row: Row) -> Row:
        """Adds the unread columns to a row. None of them replaces what was read, or passes for a response."""
        if not self.unread_cells_yield:
            return row | self.rest
        misleading = _MISLEADING[next((name for name in _MISLEADING if name in row), "responses")]
        result = dict(row)
        for name, value in self.rest.items():
            result.setdefault(f"original_{name}" if name in misleading and value is not None else name, value)
        return result

    def drop_nulls(self, *columns: str) -> None:
        self.rest = {name: value for name, value in self.rest.items() if value is not None or name not in columns}

    def has(self, field: str) -> bool:
        return self.rest.get(self.columns.get(field, "")) is not None

    def take(self, field: str) -> Any:
        return self.rest.pop(self.columns.get(field, field))

    def take_numbers(self, field: str) -> list[float]:
        return [number(value, field) for value in sequence(self.take(field), field)]

    def take_messages(self) -> list[Message]:
        return values.messages(self.take("messages"), "messages")

    def take_chat(self) -> list[Message]:
        return self._with_system(self.take_messages())

    def take_prompt(self) -> Text:
        prompt = text(self.take("prompt"), "prompt")
        if self.columns["prompt"] == "instruction" and isinstance(prompt, str):
            self.rest.pop("input", None)  # Alpaca's, which by now is a part of the instruction, or empty
        return prompt

    def in_context(self, prompt: Text, chat: bool = False) -> Text:
        """If chats are wanted, returns the prompt as one, with the row's system message. Otherwise leaves it."""
        if chat or self.chat:
            return self._with_system(as_chat(prompt, "user"))
        return prompt

    def _with_system(self, chat: list[Message]) -> list[Message]:
        system = self.take("system") if "system" in self.columns else None
        if not system:
            return chat
        content = text(system, "system")
        if not isinstance(content, str):
            raise ValueError(f"'system' must be text, not {values.brief(system)}")
        return values.with_system_message(chat, content)

    # A prompt with its responses

    def take_prompt_and_completion(self) -> tuple[Text, Text]:
        if self.has("messages") and not self.has("completion"):
            prompt, responses = self.with_prompt([self.take_messages()], "'messages'")
        else:
            if self.has("messages") and not self.has("prompt"):
                self.columns = self.columns | {"prompt": self.columns["messages"]}
            prompt, responses = self.with_prompt([text(self.take("completion"), "completion")], "'completion'")
        return prompt, responses[0]

    def with_prompt(self, responses: list[Any], name: str) -> tuple[Text, list[Text]]:
        """Returns the prompt and the responses, either all as plain text or all as chats.

        If the responses are whole chats, or the row has no prompt, the prompt is the start that they share.
        `name` is what errors call the responses.
        """
        prompt: Text
        if all(map(_is_whole_chat, responses)):
            prompt, responses = self._split_whole_chats(responses, name)
        elif self.has("prompt") or len(responses) == 1:
            prompt = self.take_prompt()
        elif self.has("messages"):
            prompt = self.take_messages()
        elif all(isinstance(response, str) for response in responses):
            prompt = _shared_words(responses)
            responses = [response[len(prompt) :] for response in responses]
            if not prompt and "prompt" in self.columns:
                raise ValueError("'prompt' is null, and the responses do not begin with one")
        else:
            raise KeyError("prompt")
        self.rest.pop("prompt", None)  # a null, as Parquet gives where only some rows have a prompt

        prompt = self.in_context(prompt, chat=any(isinstance(response, list) for response in responses))
        if not isinstance(prompt, str):
            responses = [as_chat(response, "assistant") for response in responses]
        if any(isinstance(response, list) and response[-1]["role"] != "assistant" for response in responses):
            raise ValueError(f"{name} must end with a message of the assistant")
        return prompt, responses

    def _split_whole_chats(self, chats: list[list[Message]], name: str) -> tuple[list[Message], list[list[Message]]]:
        """Splits chats into the messages that they share and the rest of each, which is never empty."""
        printed = [list(map(repr, chat)) for chat in chats]  # dicts have no order, which commonprefix needs
        common = len(os.path.commonprefix(printed))  # type: ignore[type-var]
        shared = min(common, min(map(len, chats)) - 1)
        prompt = chats[0][:shared]
        responses = [chat[shared:] for chat in chats]

        given = self.take("prompt") if self.has("prompt") else None
        if isinstance(given, list):
            earlier: Any = text(given, "prompt")
            if prompt[: len(earlier)] != earlier:  # the chats go on from the row's prompt, and do not repeat it
                prompt = earlier + prompt
        if not prompt or any(response[0]["role"] != "assistant" for response in responses):
            raise ValueError(f"the chats of {name} must be the same up to a reply of the assistant")
        return prompt, responses

    def take_side(self, field: str) -> list[Text]:
        """Returns the chosen or the rejected responses. Most data sets have one; RewardBench 2 has several."""
        value = self.take(field)
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            return [text(item, field) for item in value]
        return [text(value, field)]


def texts(value: object, name: str) -> list[Any]:
    """Reads a list whose items are each a text, which may be empty, or a chat."""
    return [text(item, name, may_be_empty=True) for item in sequence(value, name)]


def _is_whole_chat(response: Text) -> bool:
    """Whether a response also holds the messages that lead up to it."""
    return isinstance(response, list) and len(response) > 1 and response[0]["role"] != "assistant"


def _shared_words(texts: list[str]) -> str:
    """Returns the start that all texts share, up to the space before the first word in which they differ."""
    shared = os.path.commonprefix(texts)[: min(map(len, texts)) - 1]
    if shared and not shared[-1].isascii() and " " not in shared:
        return shared  # a script without spaces, such as Chinese
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
