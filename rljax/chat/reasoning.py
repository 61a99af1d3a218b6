"""Telling a reply's reasoning from its answer."""

import dataclasses
import re
from typing import NamedTuple

# A </think> that ends reasoning though no <think> came first. One in quotes or in mid-sentence is only a mention.
LONE_CLOSER = re.compile(r"""(?<![`'" ])</think>|(?<= )</think>(?! [a-z]|[.,])""")


class Parts(NamedTuple):
    """A reply, split by `Marks.split`."""

    reasoning: str | None  # None if there is no block of reasoning, not even an empty one
    answer: str


@dataclasses.dataclass(frozen=True)
class Marks:
    """What a model writes around its reasoning.

    `opening` and `closing` include the white space that the model usually writes. `opener` and `closer` are bare.
    """

    opening: str
    closing: str

    @property
    def opener(self) -> str:
        return self.opening.strip()

    @property
    def closer(self) -> str:
        return self.closing.strip()

    @property
    def are_tags(self) -> bool:
        """Whether they are the <think> tags, which users see. Other marks are a template's own business."""
        return self.opener == THINK.opener

    def around(self, reasoning: str) -> str:
        """Returns the reasoning between the marks."""
        if not reasoning and not self.are_tags:
            return self.opening + self.closing.lstrip()
        return self.opening + reasoning + self.closing

    def split(self, text: str, may_be_begun: bool = True) -> Parts:
        """Splits a reply into its reasoning and its answer.

        A block that is never closed runs to the end. Once the answer has begun, a <think> tag is only text. If the
        reasoning `may_be_begun` before the text, a lone </think> ends it.
        """
        thoughts = []
        if may_be_begun and self.are_tags:
            lone_closer = LONE_CLOSER.search(text)
            if lone_closer and self.opener not in text[: lone_closer.start()]:
                thoughts.append(text[: lone_closer.start()])
                text = text[lone_closer.end() :].lstrip()
        answer = ""
        while self.opener in text:
            before, _, rest = text.partition(self.opener)
            if self.are_tags and before.strip():
                break
            thought, _, text = rest.partition(self.closer)
            thoughts.append(thought)
            answer = (answer + before).lstrip()
            if not answer:
                text = text.lstrip()
        if not thoughts:
            return Parts(None, text)
        return Parts("\n\n".join(thought.strip() for thought in thoughts), answer + text)

    def begun(self, context: str) -> str:
        """Returns the marks at the very end of a context: an open block, an empty closed one, or ""."""
        opener = re.escape(self.opener)
        closer = re.escape(self.closer)
        lone_closer = rf"|{closer}\s*" if self.are_tags else ""  # other closers also begin every reply
        found = re.search(rf"(?:{opener}\s*(?:{closer}\s*)?{lone_closer})\Z", context[-200:])
        return found[0] if found else ""

    def is_open(self, text: str) -> bool:
        """Whether the text ends inside a block of reasoning."""
        return text.rfind(self.opener) > text.rfind(self.closer)


THINK = Marks("<think>\n", "\n</think>\n\n")
# A template that names one of these closers is a thinking model's, even if it never shows reasoning.
KNOWN_MARKS = (
    THINK,
    Marks("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Marks("[THINK]", "[/THINK]"),  # Mistral
)
