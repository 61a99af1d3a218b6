"""Finds the final answer in a reply or a reference solution.

This runs in the caller's process with no time limit. A pattern that sees the whole text must take linear time, and
the others see at most MAX_LENGTH characters.
"""

# ruff: noqa: RUF001
import collections
import dataclasses
import enum
import itertools
import re

from rljax.rewards._math_text import NUMBER_WORDS

MAX_LENGTH = 1000  # of an answer
_MAX_MARKS = 32  # only the last so many are looked at

_END_TOKEN = re.compile(r"<\|\w{1,20}\|>|</s>|<eos>|<end_of_turn>")
# A mark announces an answer: \boxed, GSM8K's "####", or words such as "the answer is" and "Answer:".
_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)(?![a-z]))|(?P<hashes>####)"
    r"|\banswer(?: (?:to|for) [\w ]{1,40}?)?[*_}\" ]{0,4}(?:(?:is|are|would be|should be|must be|will be)\b|[:=\n])",
    re.IGNORECASE,
)
# A reply may speak of the command, as its prompt did. Without braces, it boxes only a value that ends the maths.
_BARE_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-z]|\s{0,9}\{| {1,9}(?:[-\d\\][^\s{$]{0,40}|[a-zA-Z])(?: ?\$|\n|\Z))")
# \boxed{}, \boxed{...} or \boxed{your answer}.
_EMPTY_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(?:[\s.…<>_]|\\[lc]?dots|your|final|answer){0,20}\}", re.IGNORECASE)
_NUMBERED_HEADING = re.compile(r" *\**\d+[.)] +\**[A-Z]")  # after "####" in Markdown
# What may stand between a mark and its answer.
_FILLER = re.compile(r"(?:[\s:,*_`\"}]|(?:therefore|thus|then|indeed|actually|exactly|about|approximately)\b)*")
_HEDGE = r"(?:or|maybe|perhaps|possibly)\b"
# What may stand between two boxes that are parts of one answer.
_BOX_GAP = re.compile(rf"(?:[\s$,;{{}}]|\\[][(), ]|\\q?quad|\\text|and\b|{_HEDGE}|[a-z] ?=)*")
_SENTENCE_END = re.compile(r"(?<=[.?])[*\"]{0,3}\s+|(?<=[a-z]!)\s+|\n|。")
_REASON = re.compile(r"(?<=\W)(?:because|since|where)\b")
_DISPLAY = r"\$\$[^$]+\$\$|\\\[.+?\\\]"
# A run of maths in prose: delimited LaTeX, commands, digits, operators and lone letters, up to the next word.
_RUN = re.compile(
    rf"(?:{_DISPLAY}|\\\(.+?\\\)|\$[^$]+\$(?!\d)|\\(?:text|math|mbox|begin|end)\w*\{{[^{{}}]*\}}|\\[a-zA-Z]+"
    r"|(?<![a-zA-Z])(?:sqrt|pi|sin|cos|tan|log|ln|percent|hundred|thousand|[mb]illion|negative|minus)(?![a-zA-Z])"
    r"|and a half|(?<=\d)[a-z]+|(?<![a-zA-Z'’])(?![aAI] [\w$])[a-zA-Z](?![a-zA-Z'’])|(?<=[\d\\])!|\.(?=[\d\\])"
    r"|(?<=\d):(?=\d)|[-\d\s\\+*/^_=<>(){}\[\]|,%$&°±²³¼½¾×·÷π√∞∪≈≤≥≠−–€£])+",
    re.DOTALL,
)
# Tells a run that has a value in it from one of mere punctuation and letters.
_HAS_VALUE = re.compile(r"[\d$\\π∞¼½¾]|pi|[a-z] ?[-+=^] ?[a-z]")
# The next three are matched against the words before a value. They join it to the last value, as in "17 or 18"; deny
# it, as in "not 17"; or make it an aside, as in "after 3 days".
_JOINED = re.compile(rf"\b{_HEDGE}|^\W*and\W*$|^ *to *$")
_NEGATED = re.compile(r"(?:\bnot|n['’]t|\bthan)(?: be| equal(?: to)?)?\W*$", re.IGNORECASE)
_ASIDE = re.compile(
    r"(?:\b(?:in|for|per|after|over|on|during|each|every|all|the|these|those|step)\W*|\()$", re.IGNORECASE
)
_CALCULATION = re.compile(r"\d\W*(?:[-+*/x×÷]|\\cdot|\\times)\W*\d[^=]*=")  # such as "9 * 2 ="


class _Rank(enum.IntEnum):
    """How likely a value in a sentence is to be its answer."""

    DENIED = 0
    ASIDE = 1
    PLAIN = 2
    RESULT = 3  # of an "="
    BOLD = 4


@dataclasses.dataclass
class _Candidate:
    rank: _Rank
    text: str


def gold_answer(text: str) -> str:
    """Returns the answer that a reference solution marks, or else the whole of a short text, or ""."""
    marked = _marked_answer(_without_mentions(text), label=False)
    if marked:
        return marked
    return text if len(text) <= MAX_LENGTH and not _MARK.search(text) else ""


def final_answer(text: str, label: bool = False, finished: bool = True) -> str:
    """Returns a reply's final answer, or "" if it has none.

    Args:
      text: the reply.
      label: the answer sought is a word or a choice, and not a value.
      finished: the reply was not cut off. One that was must have marked its answer.
    """
    text = _END_TOKEN.sub("", text)
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # nothing inside any block of reasoning counts
    if "<answer>" in text:
        text, closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
        finished = finished or bool(closed)
    marked = _marked_answer(_without_mentions(text), label)
    if marked is not None:
        return marked
    text = _without_mentions(_EMPTY_BOX.split(text)[-1])  # What leads up to an empty box is only working.
    if not finished:  # Its last value is a step on the way, unless that is all it says.
        return text.strip() if re.fullmatch(r"\s?[^\s=]{1,40}\s?", text) else ""
    return _unmarked_answer(text, label)


def _without_mentions(text: str) -> str:
    """Removes each \\boxed that is only spoken of, and holds no answer."""
    return _BARE_COMMAND.sub("", _EMPTY_BOX.sub("", text))


def _marked_answer(text: str, label: bool) -> str | None:
    """Reads the last box, "####" line or "the answer is" that is followed by an answer. None means there is none."""
    marks = list(collections.deque(_MARK.finditer(text), _MAX_MARKS))  # holding all would set off garbage collection
    has_box = any(mark["box"] for mark in marks)
    for mark in reversed(marks):
        if mark["box"]:  # no later mark is a box, or that would have been read
            return _boxed_answer(text, [box for box in marks if box["box"]])
        rest = text[mark.end() : mark.end() + 2 * MAX_LENGTH]
        filler = _FILLER.match(rest)
        sentences = _sentences(rest[filler.end() if filler else 0 :])
        if not sentences or (mark["hashes"] and _NUMBERED_HEADING.match(rest)):
            continue
        sentence = sentences[0]
        if len(sentence) > MAX_LENGTH:
            return ""
        if label:
            if has_box:  # any words could be a label, so a box is trusted more
                continue
            return _REASON.split(sentence)[0]
        if mark[0].endswith((":", "\n")) and _CALCULATION.search(sentence.partition("(")[0]):
            continue  # "Answer:" also opens a worked solution, and "check the answer:" a check.
        word = sentence.strip("*.!")
        if word.lower() in NUMBER_WORDS or re.fullmatch(r"[a-z]|-?infinity", word):
            return word
        candidates = _candidates(sentence) if _RUN.match(sentence) else []
        if candidates:
            return candidates[0].text
    return None


def _unmarked_answer(text: str, label: bool) -> str:
    """Reads the answer from the last sentence that states one."""
    sentences = _sentences(text[-4 * MAX_LENGTH :])
    # A question gives no answer, unless it has worked one out.
    sentences = [sentence for sentence in sentences if "=" in sentence or not sentence.endswith("?")]
    for sentence in reversed(sentences):
        if len(sentence) > MAX_LENGTH:
            break
        if label:
            stressed = re.findall(r"\*\*[^*]+\*\*|\\text\w*\{[^{}]*\}", sentence)
            return stressed[0] if len(stressed) == 1 and " or " not in sentence else sentence
        candidates = _candidates(sentence)
        if candidates:  # the last of those with the highest rank
            return max(reversed(candidates), key=lambda candidate: candidate.rank).text
    return sentences[0] if len(sentences) == 1 and len(text) <= MAX_LENGTH else ""


def _boxed_answer(text: str, boxes: list[re.Match[str]]) -> str:
    """Reads the last box. Boxes side by side form a list, so that boxing several guesses earns nothing."""
    value, end = _box_content(text, boxes[-1].end())
    values = [value]
    second_guess = re.match(rf"[\s$,(\\)]*{_HEDGE}[a-z $]{{0,12}}(-?\d[\d./]*)", text[end : end + 40])
    if second_guess:  # as in "\boxed{18} or 17"
        values.append(second_guess[1])
    for following, box in itertools.pairwise(reversed(boxes)):
        value, end = _box_content(text, box.end())
        is_beside = 0 <= following.start() - end <= 40 and _BOX_GAP.fullmatch(text, end, following.start())
        if not is_beside:
            break
        values.insert(0, value)
    joined = ", ".join(dict.fromkeys(values))
    return joined if all(values) and len(joined) <= MAX_LENGTH else ""


def _box_content(text: str, start: int) -> tuple[str, int]:
    """Reads the argument of the \\boxed that ends at `start`. Returns it, or "" if it is unclosed, and its end."""
    window = text[start : start + MAX_LENGTH]
    without_braces = re.match(r" +([^\s{$]+)", window)
    if without_braces:
        return without_braces[1], start + without_braces.end()
    if not window.lstrip().startswith("{"):
        return "", start
    depth = 0
    for token in re.finditer(r"\\.|[{}]", window):  # an escaped brace is matched only to be passed over
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return window[window.index("{") + 1 : token.start()].strip(), start + token.end()
    return "", start


def _sentences(text: str) -> list[str]:
    """Splits a text into sentences and lines. Displayed maths stays whole."""
    text = re.sub(_DISPLAY, lambda block: " ".join(block[0].split()), text, flags=re.DOTALL)
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _candidates(sentence: str) -> list[_Candidate]:
    """Lists the values that a sentence states, in order. One that it denies has no text."""
    claim = _REASON.split(sentence)[0]
    if re.search(r"[\d$\\]", claim):  # then the values after "because" are only working
        sentence = claim
    candidates: list[_Candidate] = []
    end = 0
    for run in _RUN.finditer(sentence):
        for value in filter(_HAS_VALUE.search, _split_run(run[0])):
            start = sentence.index(value, max(end, run.start()))
            before = sentence[end:start]  # the words since the last value
            end = start + len(value)
            if candidates and _JOINED.search(before):
                candidates[-1].text += f", {value}"
            elif _NEGATED.search(before):
                candidates.append(_Candidate(_Rank.DENIED, ""))
            elif sentence[:start].count("**") % 2 == 1:
                candidates.append(_Candidate(_Rank.BOLD, value))
            elif "=" in before + value:
                candidates.append(_Candidate(_Rank.RESULT, value))
            elif _ASIDE.search(before) or (candidates and re.fullmatch(r"\([^,]*\)", value)):
                candidates.append(_Candidate(_Rank.ASIDE, value))
            else:
                candidates.append(_Candidate(_Rank.PLAIN, value))
    return candidates


def _split_run(run: str) -> list[str]:
    """Splits a run of maths at Markdown's ** and before a remark in brackets, and trims each part to its value."""
    parts = []
    for part in re.split(r"(?<!\w)\*\*|\*\*(?!\w)|(?<=[\d$%]) \((?=[^()]*\)?[\s,]*$)", run):
        part = re.sub(r"^(?:[\s,*_/)=]|[-+>] |\^\d)+|[-\s,*_/(!]+$", "", part)  # punctuation and bullets at its ends
        # A bracket without a partner belongs to the prose around it. In an interval, "(" may pair with "]".
        if part.count(")") > part.count("(") + part.count("["):
            part = part.removesuffix(")")
        if part.count("(") > part.count(")") + part.count("]"):
            part = part.removeprefix("(")
        if part.count("}") > part.count("{"):
            part = part.removesuffix("}")
        parts.append(re.sub(r"(?<=\d) [mgshL](?:\^?[23²³]|/[sh])?$", "", part))  # a unit of one letter
    return parts
