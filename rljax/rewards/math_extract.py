"""Finds the final answer in a reply or a reference solution.

This runs in the caller's process with no time limit. A pattern that sees the whole text must take linear time, and
the others see at most MAX_LENGTH characters.
"""

# ruff: noqa: RUF001
import collections
import re

from rljax.rewards._math_text import NUMBER_WORDS

MAX_LENGTH = 1000
_MAX_MARKS = 32

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)(?![a-z]))|(?P<hashes>####)"
    r"|\banswer(?: (?:to|for) [\w ]{1,40}?)?[*_}\" ]{0,4}(?:(?:is|are|would be|should be|must be|will be)\b|[:=\n])",
    re.IGNORECASE,
)
# A reply may speak of the command, as its prompt did. Without braces, it boxes only a value that ends the maths.
_BARE_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-z]|\s{0,9}\{| {1,9}(?:[-\d\\][^\s{$]{0,40}|[a-zA-Z])(?: ?\$|\n|\Z))")
_EMPTY_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(?:[\s.…<>_]|\\[lc]?dots|your|final|answer){0,20}\}", re.IGNORECASE)
_FILLER = re.compile(r"(?:[\s:,*_`\"}]|(?:therefore|thus|then|indeed|actually|exactly|about|approximately)\b)*")
_HEDGE = r"(?:or|maybe|perhaps|possibly)\b"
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
_NEGATED = re.compile(r"(?:\bnot|n['’]t|\bthan)(?: be| equal(?: to)?)?\W*$", re.IGNORECASE)
_ASIDE = re.compile(
    r"(?:\b(?:in|for|per|after|over|on|during|each|every|all|the|these|those|step)\W*|\()$", re.IGNORECASE
)
_CALCULATION = re.compile(r"\d\W*(?:[-+*/x×÷]|\\cdot|\\times)\W*\d[^=]*=")


def gold_answer(text: str) -> str:
    """Returns the answer that a reference solution marks, or else the whole of a short text, or ""."""
    if marked := _marked(_without_mentions(text), label=False):
        return marked
    return text if len(text) <= MAX_LENGTH and not _MARK.search(text) else ""


def final_answer(text: str, label: bool = False, finished: bool = True) -> str:
    """Returns the reply's final answer, or "". With `label`, the answer sought is a word and not a value."""
    text = re.sub(r"<\|\w{1,20}\|>|</s>|<eos>|<end_of_turn>", "", text)
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # a guess counts in no block, wherever that is
    if "<answer>" in text:
        text, closed, _ = text.rpartition("<answer>")[2].partition("</answer>")
        finished = finished or bool(closed)
    if (marked := _marked(_without_mentions(text), label)) is not None:
        return marked
    text = _without_mentions(_EMPTY_BOX.split(text)[-1])  # What leads up to an empty box is only working.
    if not finished:  # Its last value is a step on the way, unless that is all it says.
        return text.strip() if re.fullmatch(r"\s?[^\s=]{1,40}\s?", text) else ""
    sentences = _sentences(text[-4 * MAX_LENGTH :])
    # A question gives no answer, unless it has worked one out.
    sentences = [sentence for sentence in sentences if "=" in sentence or not sentence.endswith("?")]
    for sentence in reversed(sentences):
        if len(sentence) > MAX_LENGTH:
            break
        if label:
            stressed = re.findall(r"\*\*[^*]+\*\*|\\text\w*\{[^{}]*\}", sentence)
            return stressed[0] if len(stressed) == 1 and " or " not in sentence else sentence
        if (value := _value(sentence, first=False)) is not None:
            return value
    return sentences[0] if len(sentences) == 1 and len(text) <= MAX_LENGTH else ""


def _without_mentions(text: str) -> str:
    return _BARE_COMMAND.sub("", _EMPTY_BOX.sub("", text))


def _marked(text: str, label: bool) -> str | None:
    """Reads the last box, "####" line or "the answer is" that is followed by an answer."""
    marks = list(collections.deque(_MARK.finditer(text), _MAX_MARKS))  # holding all would set off garbage collection
    for index, mark in reversed(list(enumerate(marks))):
        if mark["box"]:
            return _boxes(text, [earlier for earlier in marks[: index + 1] if earlier["box"]])
        rest = text[mark.end() : mark.end() + 2 * MAX_LENGTH]
        filler = _FILLER.match(rest)
        sentences = _sentences(rest[filler.end() if filler else 0 :])
        if not sentences or (mark["hashes"] and re.match(r" *\**\d+[.)] +\**[A-Z]", rest)):  # A numbered heading.
            continue
        if len(sentence := sentences[0]) > MAX_LENGTH:
            return ""
        if label and not any(earlier["box"] for earlier in marks):
            return _REASON.split(sentence)[0]
        if label or (mark[0][-1] in ":\n" and _CALCULATION.search(sentence.partition("(")[0])):
            continue  # "Answer:" also opens a worked solution, and "check the answer:" a check.
        if (word := sentence.strip("*.!")).lower() in NUMBER_WORDS or re.fullmatch(r"[a-z]|-?infinity", word):
            return word
        if _RUN.match(sentence) and (value := _value(sentence, first=True)) is not None:
            return value
    return None


def _boxes(text: str, marks: list[re.Match[str]]) -> str:
    """Reads the last box. Boxes side by side form a list, so that boxing several guesses earns nothing."""
    value, end = _box(text, marks[-1].end())
    values = [value]
    if guess := re.match(rf"[\s$,(\\)]*{_HEDGE}[a-z $]{{0,12}}(-?\d[\d./]*)", text[end : end + 40]):
        values.append(guess[1])
    for mark, following in zip(marks[-2::-1], marks[::-1], strict=False):
        value, end = _box(text, mark.end())
        if not (0 <= following.start() - end <= 40 and _BOX_GAP.fullmatch(text, end, following.start())):
            break
        values.insert(0, value)
    joined = ", ".join(dict.fromkeys(values))
    return joined if all(values) and len(joined) <= MAX_LENGTH else ""


def _box(text: str, start: int) -> tuple[str, int]:
    window = text[start : start + MAX_LENGTH]
    depth = 0
    if bare := re.match(r" +([^\s{$]+)", window):
        return bare[1], start + bare.end()
    for brace in re.finditer(r"\\.|[{}]", window if window.lstrip().startswith("{") else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return window[window.index("{") + 1 : brace.start()].strip(), start + brace.end()
    return "", start


def _sentences(text: str) -> list[str]:
    text = re.sub(_DISPLAY, lambda block: " ".join(block[0].split()), text, flags=re.DOTALL)
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _value(sentence: str, first: bool) -> str | None:
    """Picks the value that a sentence states: None if it has no value, "" if it only denies one.

    That is the first value, or else the last of the highest rank: bold, the result of "=", plain, an aside.
    """
    claim = _REASON.split(sentence)[0]
    sentence = claim if re.search(r"[\d$\\]", claim) else sentence
    found: list[tuple[int, str]] = []
    end = 0
    for run in _RUN.finditer(sentence):
        for part in _clauses(run[0]):
            if not re.search(r"[\d$\\π∞¼½¾]|pi|[a-z] ?[-+=^] ?[a-z]", part):
                continue
            start = sentence.index(part, max(end, run.start()))
            before = sentence[end:start]
            end = start + len(part)
            if found and re.search(rf"\b{_HEDGE}|^\W*and\W*$|^ *to *$", before):
                found[-1] = (found[-1][0], f"{found[-1][1]}, {part}")
            elif _NEGATED.search(before):
                found.append((-1, ""))
            else:
                bold = sentence[:start].count("**") % 2 == 1
                aside = _ASIDE.search(before) or (found and re.fullmatch(r"\([^,]*\)", part))
                found.append((3 if bold else 2 if "=" in before + part else 0 if aside else 1, part))
    if not found:
        return None
    return found[0][1] if first else max(reversed(found), key=lambda ranked: ranked[0])[1]


def _clauses(run: str) -> list[str]:
    """Trims a run of the punctuation, Markdown, one-letter units and bracketed remarks around its values."""
    parts = []
    for part in re.split(r"(?<!\w)\*\*|\*\*(?!\w)|(?<=[\d$%]) \((?=[^()]*\)?[\s,]*$)", run):
        part = re.sub(r"^(?:[\s,*_/)=]|[-+>] |\^\d)+|[-\s,*_/(!]+$", "", part)
        part = part.removesuffix(")") if part.count(")") > part.count("(") + part.count("[") else part
        part = part.removeprefix("(") if part.count("(") > part.count(")") + part.count("]") else part
        part = part.removesuffix("}") if part.count("}") > part.count("{") else part
        parts.append(re.sub(r"(?<=\d) [mgshL](?:\^?[23²³]|/[sh])?$", "", part))
    return parts
