"""Finding a text's steps and sentences, and the places in it that a judge has quoted."""

import collections
import difflib
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

SENTENCES = "sentences"  # as a separator, it cuts after each sentence and each line

_SENTENCE_END = re.compile(r"""(?<![.!?])[.!?]++["'”’)]*(?=\s)|[。！？]+|\n""")  # noqa: RUF001
_WORD = re.compile(r"\w+")
_NOT_SPACE = re.compile(r"\S")
_ELLIPSIS = re.compile(r"\.{3,}|…")
_FEWEST_WORDS = 4  # of a quote that may have wrong ones
_LEAST_SHARE = 0.75  # of its words that must then be right
# The search for a misquotation takes quadratic time where both texts repeat themselves, as those of a looping model do.
_MOST_WORDS = 1000  # of a quote that is not exact
_MOST_EQUAL_WORDS = 1_000_000  # pairs of a word of the quote and the same word in the text

Place = tuple[int, int]  # the characters `text[start:end]`


class Span(NamedTuple):
    """A score for the characters `text[start:end]`."""

    start: int
    end: int
    score: float


def steps_of(text: str, separator: str = "\n\n") -> list[Place]:
    """Cuts a text into steps, each with the separator and the white space that follow it. None is blank.

    With the separator "sentences", a step ends with a line, or with the punctuation that ends a sentence.
    """
    if not separator:
        raise ValueError("The separator of steps must not be empty.")
    ending = _SENTENCE_END if separator == SENTENCES else re.compile(re.escape(separator))
    starts = [0]
    first = _NOT_SPACE.search(text)  # of the present step
    for found in ending.finditer(text):
        if not first or found.start() <= first.start():
            continue
        before = text[first.start() : found.start()].strip()
        if separator == SENTENCES and before.isdigit() and found[0] == ".":  # it numbers an item
            continue
        end = found.end()
        while end < len(text) and text[end] == "\n":  # a space stays with the next word, as it does in a token
            end += 1
        starts.append(end)
        first = _NOT_SPACE.search(text, end)
    if not first:
        starts.pop()
    return list(itertools.pairwise([*starts, len(text)])) if starts else []


def places_of(quote: str, text: str) -> list[Place]:
    """Returns every place at which the text has the quote, in order, or else its nearest misquotation.

    The first of these that is found counts: the quote as whole words; the quote inside words; its words in any case,
    with any spaces and punctuation between them and anything in place of "..."; and a passage that has three quarters
    of its words in order, if it has at least four.
    """
    quote = quote.strip() or quote
    if not quote:
        return []
    if quote in text:
        exact = re.escape(quote)
        opening = r"(?<!\w)" if _WORD.match(quote[0]) else ""
        closing = r"(?!\w)" if _WORD.match(quote[-1]) else ""
        as_words = [found.span() for found in re.finditer(opening + exact + closing, text)]
        return as_words or [found.span() for found in re.finditer(exact, text)]
    if len(_WORD.findall(quote)) > _MOST_WORDS:
        return []
    return _with_same_words(quote, text) or _with_most_words(quote, text)


def _with_same_words(quote: str, text: str) -> list[Place]:
    runs = filter(None, map(_WORD.findall, _ELLIPSIS.split(quote)))
    patterns = [re.compile(r"(?<!\w)" + r"\W+".join(words) + r"(?!\w)", re.IGNORECASE) for words in runs]
    places: list[Place] = []
    end = 0
    while patterns:
        starts = []
        for pattern in patterns:
            found = pattern.search(text, end)
            if not found:
                return places
            starts.append(found.start())
            end = found.end()
        places.append((starts[0], end))
    return places


def _with_most_words(quote: str, text: str) -> list[Place]:
    wanted = _WORD.findall(quote.casefold())
    if len(wanted) < _FEWEST_WORDS:
        return []
    found = list(_WORD.finditer(text))
    words = [word[0].casefold() for word in found]
    counts = collections.Counter(words)
    if sum(counts[word] for word in wanted) > _MOST_EQUAL_WORDS:
        return []
    anchor = difflib.SequenceMatcher(None, words, wanted, autojunk=False).find_longest_match()
    # Only the words near the longest common run count, lest common words far away stretch the passage.
    slack = len(wanted) // _FEWEST_WORDS
    first = max(anchor.a - anchor.b - slack, 0)
    near = words[first : anchor.a - anchor.b + len(wanted) + slack]
    *blocks, _ = difflib.SequenceMatcher(None, near, wanted, autojunk=False).get_matching_blocks()
    if sum(block.size for block in blocks) < _LEAST_SHARE * len(wanted):
        return []
    return [(found[first + blocks[0].a].start(), found[first + blocks[-1].a + blocks[-1].size - 1].end())]


def locate(quotes: Iterable[tuple[str, float]], text: str) -> tuple[list[Span], list[str]]:
    """Returns the spans that some scored quotes stand for, in order, and the quotes that are not in the text.

    Where a quote occurs several times, praise goes only to the first place, however often it is quoted, so that
    repeating a good phrase earns nothing. Blame, which is a score below 0, goes to every place that has had no praise.
    """
    scores: dict[Place, float] = {}
    missed = []
    distinct = dict.fromkeys((quote, float(score)) for quote, score in quotes)
    for quote, score in sorted(distinct, key=lambda scored: scored[1] < 0):
        places = places_of(quote, text)
        if not places:
            missed.append(quote)
        for place in places if score < 0 else places[:1]:
            scores.setdefault(place, score)
    return sorted(Span(start, end, score) for (start, end), score in scores.items()), missed
