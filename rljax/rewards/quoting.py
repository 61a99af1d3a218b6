"""Putting text from a user or a model into a judge's question, so that it stays text."""

import json
import re
from collections.abc import Iterable, Mapping

import PIL.Image

from rljax import images
from rljax.chat.messages import with_tagged_calls
from rljax.data.values import Text
from rljax.errors import UsageError
from rljax.rewards._reply_text import answer_text

# How the special tokens of the usual chat templates begin. An endpoint's tokenizer is not known.
_SPECIAL = r"<(?=\uff5c|\|[\w/\"]|/?(?:s|bos|eos|think|(?:start|end)_of_turn)>|\w+\|>)|\[(?=/?INST\])"
_LOOKALIKES = {"<": "\u2039", "[": "\u27e6", ":": "\u2236"}


def defused(text: str, template: str, label: str = "", headings: Iterable[str] = ()) -> str:
    """Returns a text that can neither close a tag of the `template`, nor end a turn, nor hold a verdict.

    One character of each such mark becomes a look-alike, so the text keeps its length. The marks are the template's
    tags, the usual special tokens, a `label` such as "Verdict:", and at the start of a line, `headings` such as "B:".
    """
    patterns = [_SPECIAL]
    tags = sorted(set(re.findall(r"</?([A-Za-z]\w*)", template)))
    if tags:
        # Only a closing tag or a whole one counts, so that `a < b` stays. HTML's <a> and <b> are not <A> and <B>.
        names = "|".join(tag if len(tag) > 1 else f"(?-i:{tag})" for tag in tags)
        patterns.append(rf"<(?=\s*/\s*(?:{names})\b|(?:{names})(?: [\w ]*)?>)")
    text = re.sub("|".join(patterns), lambda found: _LOOKALIKES[found[0]], text, flags=re.IGNORECASE)
    starts = [rf"^[ \t*_`#]*{re.escape(heading[:-1])}" for heading in headings if heading.endswith(":")]
    if label.endswith(":"):
        starts.append(rf"\b{re.escape(label[:-1])}")
    if not starts:
        return text
    pattern = re.compile(rf"((?:{'|'.join(starts)})[ \t*_`]*):", re.IGNORECASE | re.MULTILINE)
    return pattern.sub(rf"\1{_LOOKALIKES[':']}", text)


def as_shown(value: object) -> str:
    """The text of a prompt or of any other cell. A chat has its roles, and a list has a line for each item."""
    if isinstance(value, str):
        return value
    if isinstance(value, images.Image | PIL.Image.Image):
        return images.as_text(value, lasting=False)
    if isinstance(value, list | tuple):
        if all(isinstance(item, Mapping) and "role" in item for item in value):
            return "\n\n".join(f"{message['role']}: {with_tagged_calls(message)}" for message in value)
        return "\n".join(f"- {as_shown(item)}" for item in value)
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def judged_text(completion: Text | PIL.Image.Image | None) -> str:
    """What a judge is shown of a completion: a reply without its reasoning, or the tag of a denoiser's image."""
    if isinstance(completion, PIL.Image.Image):
        return images.passing_tag(completion)
    if completion is not None and not isinstance(completion, str | list):
        raise UsageError(f"A judge reads text and images, and this sample is a {type(completion).__name__}.")
    return answer_text(completion)


def filled(template: str, **cells: object) -> str:
    """Returns a template with these cells in it, as text."""
    return template.format(**{name: defused(as_shown(cell), template) for name, cell in cells.items()})
