"""Works out the text that a model would have had to sample to give a certain reply.

A template's prompt may already have begun the reply, with an open <think> or an empty closed block. Throughout this
file, `begun` is that text, as `Marks.begun` finds it.
"""

import re

from rljax.chat._fitting import Fitter, split_reasoning, without_reasoning_field
from rljax.chat._forms import Forms
from rljax.chat.messages import Message
from rljax.chat.reasoning import THINK
from rljax.errors import require


def written(fitter: Fitter, message: Message, context: str) -> tuple[str, str]:
    """Returns the text of a reply after `context`, without the end of its turn, and its `Forms.call_ending` or ""."""
    forms = fitter.forms
    marks = forms.marks
    begun = marks.begun(context) if forms.thinks else ""
    parts = split_reasoning(message, forms.thinks)
    reasoning = parts.get("reasoning_content", "").strip()
    require(
        not forms.thinks or not parts["content"].lstrip().startswith(THINK.opener),
        "A reply opens <think> and never closes it.",
    )
    check_thinking(forms, reasoning, begun)
    text, call_ending = _rendered(fitter, message)
    if not forms.thinks:
        return text, call_ending
    keeps_reasoning = (marks.split(text).reasoning or "") == reasoning
    follows_prompt = not begun or (text.startswith(begun) and marks.closer in text)
    if not keeps_reasoning or not follows_prompt:
        # The template's last turn is not what its own prompt leads to, so it writes only the answer.
        text, call_ending = _rendered(fitter, without_reasoning_field(parts))
        text = _reasoning_block(forms, message, reasoning, begun) + _without_empty_block(forms, text)
    require(parts["content"].strip() in text, "The chat template leaves out a part of a reply.")
    return text.removeprefix(begun), call_ending


def check_thinking(forms: Forms, reasoning: str | None, begun: str) -> None:
    """Refuses reasoning where the prompt has already closed the block for it."""
    require(
        not reasoning or not begun or forms.marks.is_open(begun),
        "A reply has reasoning, but the chat template has thinking switched off, so the model could never write it. "
        "Set model.template_args.enable_thinking=True (or this template's own switch), or leave the reasoning out.",
    )


def before_answer(forms: Forms, context: str, skips_thinking: bool = False) -> str:
    """Returns the least that the model must write after `context` before its answer can start.

    With `skips_thinking`, that includes an empty block of reasoning wherever the model would otherwise write one.
    """
    marks = forms.marks
    begun = marks.begun(context) if forms.thinks else ""
    would_think = forms.thinks and (marks.are_tags or forms.jinja.args.get("enable_thinking"))
    if marks.is_open(begun) or (skips_thinking and would_think and not begun):
        return after_opener(forms, marks.around(""), begun) + forms.answer_opening
    return forms.answer_opening


def after_opener(forms: Forms, text: str, begun: str) -> str:
    """Strips from a text that opens a block of reasoning the part that the prompt has already written."""
    if not begun:
        return text
    text = text.lstrip().removeprefix(forms.marks.opener)
    return text.removeprefix(begun.removeprefix(forms.marks.opener))


def _rendered(fitter: Fitter, message: Message) -> tuple[str, str]:
    """Returns what `written` does, taking the text from the template alone."""
    forms = fitter.forms
    fitted = fitter.fit_reply(message)
    text = forms.reply(fitted, **fitter.settings) if forms.has_replies else ""
    if not text:  # the template cannot end a chat on this reply; some cannot on an empty one
        return forms.answer_opening + fitted["content"], ""
    ends_turn = forms.last_ending and text.endswith(forms.last_ending)
    if "tool_calls" in fitted and forms.call_ending and not ends_turn:
        return text.removesuffix(forms.call_ending), forms.call_ending
    return text.removesuffix(forms.last_ending), ""


def _reasoning_block(forms: Forms, message: Message, reasoning: str, begun: str) -> str:
    """Returns a reply's reasoning between its marks, starting with `begun`."""
    marks = forms.marks
    if not marks.is_open(begun) and not reasoning:
        return begun
    thought = marks.around(reasoning)
    inline = re.match(rf".*?{THINK.closer}\s*", message["content"], re.DOTALL)
    if inline and marks.are_tags and reasoning in inline[0]:  # it keeps the white space that it was written with
        thought = inline[0]
        if THINK.opener not in thought:
            thought = (begun or marks.opening) + thought
    return begun + after_opener(forms, thought, begun)


def _without_empty_block(forms: Forms, text: str) -> str:
    thought, closed, answer = text.partition(forms.marks.closer)
    is_empty = closed and thought.strip() in ("", forms.marks.opener)
    return answer.lstrip() if is_empty else text
