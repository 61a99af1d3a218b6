"""Applying a tokenizer's chat template as it is."""

import dataclasses
import datetime
import functools
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rljax.chat.messages import Message
from rljax.errors import UsageError, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write today's date. A fixed one, Llama's own default, keeps a run's prompts the same from day to day.
_DATE = datetime.date(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def set_chat_template(tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
    """Replaces the tokenizer's chat template, so that an export carries the one that was trained with.

    `template` is Jinja source or the path of a file. If it is empty, nothing changes.
    """
    if template and "{" not in template:
        path = pathlib.Path(template).expanduser()
        require(path.is_file(), f"model.chat_template is neither a Jinja template nor a file: {template!r}.")
        template = path.read_text(encoding="utf-8-sig")
    if template:
        tokenizer.chat_template = template


@dataclasses.dataclass(frozen=True)
class Jinja:
    """A tokenizer's chat template with fixed arguments. Calling it renders a chat, or raises UsageError."""

    tokenizer: "PreTrainedTokenizerBase"
    args: Mapping[str, Any]

    @functools.cached_property
    def source(self) -> str:
        """The template's source, with the fixed date in place of today's."""
        require(
            self.tokenizer.chat_template,
            "The prompts are chats, but the model has no chat template. Set model.chat_template, or use plain text.",
        )
        return _CLOCK.sub(lambda call: repr(_DATE.strftime(call[2])), self.tokenizer.get_chat_template())

    def __call__(self, chat: Sequence[Message], **more: Any) -> str:
        source = self.source
        try:
            settings = {**self.args, **more}
            return self.tokenizer.apply_chat_template(list(chat), chat_template=source, tokenize=False, **settings)
        except Exception as error:
            raise UsageError(f"The chat template failed on a prompt: {error}") from error
