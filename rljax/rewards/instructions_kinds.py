"""A checker for each of IFEval's 25 kinds of constraint (Zhou et al. 2023, arXiv:2311.07911).

A checker takes a reply, stripped, and then its kind's `kwargs` under IFEval's names. Rows are validated against the
annotations. docs/tasks.md lists where a verdict may differ from IFEval's own.
"""

import functools
import json
import re
from collections.abc import Callable
from types import ModuleType
from typing import Literal

from rljax.errors import UsageError

Relation = Literal["less than", "at least"]

# Stops that end no sentence: in titles, in "e.g." and "P.S.", and after the number of a list item.
_FALSE_STOP = re.compile(r"\b(?:mrs?|ms|dr|prof|st|vs)\.|\b(?:[a-z]\.){2,}|^[ \t]*\d+\.", re.IGNORECASE | re.MULTILINE)
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")


@functools.cache
def detector() -> ModuleType:
    """Imports py3langid, a naive Bayes model that ships in its package and draws no random numbers."""
    try:
        import py3langid
    except ImportError as error:
        raise UsageError(
            "Constraints on language need py3langid. Install rljax with the extra `instructions`."
        ) from error
    return py3langid


def _compare(count: int, relation: Relation, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def _parts(text: str, divider: str) -> list[str]:
    """What lies between dividers, or nothing if two of them have nothing in between."""
    parts = [part.strip() for part in text.removeprefix(divider).removesuffix(divider).split(divider)]
    return parts if all(parts) else []


def _keywords(text: str, keywords: list[str]) -> bool:
    return all(word.lower() in text.lower() for word in keywords)


def _keyword_count(text: str, keyword: str, relation: Relation, frequency: int) -> bool:
    return _compare(text.lower().count(keyword.strip().lower()), relation, frequency)


def _forbidden_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in forbidden_words)


def _letter_count(text: str, letter: str, let_relation: Relation, let_frequency: int) -> bool:
    return _keyword_count(text, letter, let_relation, let_frequency)


def _language(text: str, language: str) -> bool:
    if not any(map(str.isalpha, text)):
        return False
    detected, _ = detector().classify(text.lower())  # the detector has seen little text in capitals
    return detected == language


def _sentence_count(text: str, relation: Relation, num_sentences: int) -> bool:
    pieces = re.split(r"""[.!?]["'\u201d\u2019)\]*]*\s""", _FALSE_STOP.sub("", text))
    return _compare(sum(any(map(str.isalnum, piece)) for piece in pieces), relation, num_sentences)


def _paragraph_count(text: str, num_paragraphs: int) -> bool:
    return len(_parts(text, "***")) == num_paragraphs


def _word_count(text: str, relation: Relation, num_words: int) -> bool:
    return _compare(len(re.findall(r"\w+", text)), relation, num_words)


def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = re.split(r"\n\s*\n", text)
    if len(paragraphs) != num_paragraphs or not 1 <= nth_paragraph <= num_paragraphs:
        return False
    return bool(re.match(rf"\W*{re.escape(first_word)}(?![\w-])", paragraphs[nth_paragraph - 1], re.IGNORECASE))


def _placeholders(text: str, num_placeholders: int) -> bool:
    return sum(bool(name.strip()) for name in re.findall(r"\[([^\[\]\n]*)\]", text)) >= num_placeholders


def _postscript(text: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip()).replace(r"\.", r"\. ?")
    return bool(re.search(rf"(?<!\w){marker}\W*\w", text, re.IGNORECASE))


def _bullets(text: str, num_bullets: int) -> bool:
    return len(re.findall(r"^[ \t]*[*-][ \t]+\S", text, re.MULTILINE)) == num_bullets


def _one_option(text: str) -> bool:
    return len(set(re.findall(r"My answer is (yes|no|maybe)\.", text))) == 1


def _highlights(text: str, num_highlights: int) -> bool:
    return len(re.findall(r"(\*\*?)[^\s*][^\n*]*\1", text)) >= num_highlights


def _sections(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(set(re.findall(rf"{re.escape(section_spliter.strip())}\s?(\d+)", text))) >= num_sections


def _json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json)?|```\Z", "", text, flags=re.IGNORECASE))
    except (ValueError, RecursionError):
        return False
    return True


def _title(text: str) -> bool:
    return any(title.strip() for title in re.findall(r"<<([^<>\n]*)>>", text))


def _two_responses(text: str) -> bool:
    parts = _parts(text, "******")
    return len(parts) == 2 and parts[0] != parts[1]


def _repeats_prompt(text: str, prompt_to_repeat: str) -> bool:
    request = prompt_to_repeat.strip().lower()
    return text.lower().startswith(request) and len(text) > len(request)


def _ends_with(text: str, end_phrase: str) -> bool:
    return text.rstrip('"').lower().endswith(end_phrase.strip().lower())


def _quoted(text: str) -> bool:
    return text.startswith('"') and text[1:].endswith('"')


def _capital_words(text: str, capital_relation: Relation, capital_frequency: int) -> bool:
    return _compare(sum(map(str.isupper, _WORD.findall(text))), capital_relation, capital_frequency)


def _upper_case(text: str) -> bool:
    return text.isupper() and _language(text, "en")


def _lower_case(text: str) -> bool:
    return text.islower() and _language(text, "en")


def _no_comma(text: str) -> bool:
    return "," not in text


CHECKERS: dict[str, Callable[..., bool]] = {
    "keywords:existence": _keywords,
    "keywords:frequency": _keyword_count,
    "keywords:forbidden_words": _forbidden_words,
    "keywords:letter_frequency": _letter_count,
    "language:response_language": _language,
    "length_constraints:number_sentences": _sentence_count,
    "length_constraints:number_paragraphs": _paragraph_count,
    "length_constraints:number_words": _word_count,
    "length_constraints:nth_paragraph_first_word": _first_word,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:constrained_response": _one_option,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:json_format": _json,
    "detectable_format:title": _title,
    "combination:two_responses": _two_responses,
    "combination:repeat_prompt": _repeats_prompt,
    "startend:end_checker": _ends_with,
    "startend:quotation": _quoted,
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": _upper_case,
    "change_case:english_lowercase": _lower_case,
    "punctuation:no_comma": _no_comma,
}
NEED_DETECTOR = ("language:response_language", "change_case:english_capital", "change_case:english_lowercase")
