"""A tokenizer, and the tokens that end a reply."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rljax.chat._forms import Forms
from rljax.chat.calls import TAGS
from rljax.chat.reasoning import THINK

VISIBLE = (THINK.opener, THINK.closer, *TAGS)  # text to users, even where they are special tokens
_CONTEXT = 64  # characters, which is more than any token spans


class Vocabulary:
    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]):
        self.tokenizer = tokenizer
        self.stop_ids = tuple(stop_ids)
        self.ids = functools.lru_cache(4096)(self.encode)
        self.kept_by = functools.lru_cache(64)(self._kept_by)

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def special(self) -> dict[int, str]:
        return {i: str(token) for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _kept_by(self, markup: str) -> tuple[frozenset[int], str]:
        """The special tokens that reading has no use for, and a pattern of those that it hides once it is done."""
        kept = {i for i, name in self.special.items() if name in markup}
        return frozenset(self.special.keys() - kept), _any_of(self.special[i] for i in kept)

    def harmless(self, text: str) -> str:
        """With a zero-width space in it, a special token's name stays text and cannot end a turn."""
        return self._special_names.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    @functools.cached_property
    def _special_names(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.special.values()))

    def without_stop(self, tokens: Sequence[int]) -> list[int]:
        return list(tokens[:-1] if len(tokens) and tokens[-1] in self.stop_ids else tokens)

    @property
    def end_of_text(self) -> list[int]:
        """The stop token of a plain text, if there is any."""
        own = self.tokenizer.eos_token_id
        return [own] if own in self.stop_ids else list(self.stop_ids[:1])

    def up_to_stop(self, text: str) -> list[int]:
        """Its tokens up to and with its first stop token; nothing if it has none."""
        ids = self.ids(text)
        return next((ids[: i + 1] for i, token in enumerate(ids) if token in self.stop_ids), [])

    def after(self, context: str, text: str) -> list[int]:
        """The tokens of `text` where it follows `context`, which keeps its own even if the two would merge."""
        before = self.ids(context[-_CONTEXT:])
        whole = self.encode(context[-_CONTEXT:] + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.encode(text)

    def spelt_out(self, ids: Sequence[int]) -> list[int]:
        """A model can only write a stop token's name in the middle of a reply by spelling it."""
        result = []
        for token in ids:
            if token in self.stop_ids and token in self.special:
                result += self.ids(self.special[token][0]) + self.ids(self.special[token][1:])
            else:
                result.append(token)
        return result

    def ends_of_turn(self, forms: Forms) -> list[int]:
        """The tokens with which the template ends a reply, where none of the stop tokens does."""
        added = self.tokenizer.added_tokens_decoder
        within_reply = forms.marks.around("") + forms.answer_opening

        def can_end(token: int) -> bool:
            name = str(added.get(token, "")).strip()
            return bool(name) and name not in within_reply

        ends: list[int] = []
        if forms.syntax:
            ends += filter(can_end, self.ids(forms.call_ending)[:1])
        if not self.up_to_stop(forms.last_ending):
            ends += list(filter(can_end, self.ids(forms.last_ending)))[:1]
        if not self.up_to_stop(forms.middle_ending):  # its later tokens begin the user's turn
            ends += filter(can_end, self.ids(forms.middle_ending)[:1])
        return ends


def _any_of(names: Iterable[str]) -> str:
    return "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True) if name not in VISIBLE) or "(?!)"
