"""Tidies an answer into plain LaTeX, and makes the comparisons that need no algebra."""

# ruff: noqa: RUF001
import re
from collections.abc import Callable
from fractions import Fraction

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"  # \text{...} and its like
_UNIT = r"(?:[a-zA-Z]{3,}|[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq|yd)"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}  # as powers of ten
_COUNTING = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(value) for value, word in enumerate(_COUNTING.split())}
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∪": r"\cup ", "√": " sqrt", "°": r"^\circ"}
    | {"²": "^2", "³": "^3", "¼": " 1/4", "½": " 1/2", "¾": " 3/4", "€": "", "£": "", "~": " "}
)


def _without_degrees(whole: re.Match[str]) -> str:
    return re.sub(r"\^ ?\{?\\circ\}?(?: ?[CF]\b)?|\\degree\b", "", whole[0])


# Patterns and their replacements, applied in order.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Thousands that are grouped by LaTeX or a space, as in 10,\!080 and 10 080.
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,| )(?=\d{3}(?![\d/]))", ""),
    # Delimiters of maths, dollar signs, commands for size, and Markdown's bold.
    (r"(?<!\\)\\[][()!]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])|^\*\*|\*\*$", ""),
    # Every kind of space.
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s+", " "),
    (r"\*\*", "^"),
    (r"\\[dt]frac", r"\\frac"),
    # A unit of one letter, as in 18\,\mathrm{m}^2. The constants e and i are no units.
    (r"(?<=[\d}]) *\\(?:text|mathrm|mbox) *\{ *(?![ei]\})[a-zA-Z](?:/[a-z]+)? *\}(?:\^\{?\d\}?)?", ""),
    (_TEXT, r" \1 "),
    (r" +", " "),
    # A set that is given by a condition, as in {x | x < 4}, says what the condition does.
    (r"^ ?(?:[A-Z] ?= ?)?\\\{ ?[a-z] ?(?:\\in[^|:]{1,14}?)?(?:\||:|\\mid|\\vert)(.*)\\\}[ .]*$", r"\1"),
    # A full stop at the end, and words that stand for symbols.
    (r"^ | ?\.? ?$", ""),
    (r"\\%| ?\bpercent\b", "%"),
    (r"^(?:negative|minus) ", "-"),
    (r" and a half", " 1/2"),
    (r",? ?\b(?:and|or)\b", ","),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1"),
    # Roots and fractions get one pair of braces around each argument.
    (r"\\sqrt ?(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\\frac ?(\d|\{\d+\}) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{\{(\d+)\}\}", r"{\1}"),
    (r"\{(-?\d+) ?\\over ?(\d+)\}", r"\\frac{\1}{\2}"),
    # The point in 1./2, and "1.5 million".
    (r"(?<=\d)\.(?=/)", ""),
    (r"(?<=\d) ?(hundred|thousand|[mb]illion)\b", lambda scale: f"e{_SCALES[scale[1]]}"),
    # Degrees are only a unit, unless there is a trigonometric function.
    (r"^(?!.*\\(?:sin|cos|tan)).*", _without_degrees),
    # An ordinal's ending or a unit that touches its number, as in 18th and 18kg.
    (r"(?<=\d)(?:\^\{? ?)?(?:st|nd|rd|th|[ckm]m|[km]g|m[lL]|ft|lbs?|oz|mph)\b(?: ?\})?(?:\^\d)?$", ""),
    # Units in words, as in "18 dollars a day".
    (rf"([\d}})%]|\\pi)(?: |/){_UNIT}(?:[ /.]+(?:{_UNIT}|a|of|h|s)\b)*(?: ?\^\{{?\d\}}?)?$", r"\1"),
    # An approximation beside the exact value, and a leading label such as "Total:".
    (r"^[a-zA-Z]? ?\\approx|\\approx.*|^[a-zA-Z ]{4,}[:=]", ""),
    # Between brackets, a comma separates coordinates and not thousands.
    (r"(?<![\d.,(\[])(?<![(\[]-)(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda found: found[0].replace(",", "")),
]
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_POWER_OF_TEN = re.compile(
    r"(?:(?P<digits>\d+\.?\d*|\.\d+) ?(?:\\times|\\cdot|[*x]) ?)?10 ?\^ ?[{(]? ?(?P<exponent>[-+]?\d{1,3}) ?[})]?"
)
# What stands between the values of a list, a point, an interval, an inequality or a matrix, and around each.
_SEPARATOR = re.compile(r"[,;&<>]=?|\\\\|\\(?:[lg]eq?(?:slant)?|[lg]t|neq?|in|cup|setminus)(?![a-z])")
_OPENING = re.compile(r"^(?:[ (\[{]|\\\{|\\langle|\\begin\{\w+\}(?:\{[clr]+\})?|\\pm)+")
_CLOSING = re.compile(r"(?:[ )\]]|\\\}|\\rangle|\\end\{\w+\})+$")
# A variable, infinity, or the set of real numbers.
_NAME = re.compile(r"(?:[a-zA-Z]|\\[a-z]+)(?:_\w|_\{\w+\})?|[-+]? ?\\infty|\\mathbb ?\{?R\}?")
_SYNONYMS = {
    "no solution": r"no (?:real )?(?:solutions?|roots?)(?: exists?)?|empty set|none"
    r"|\\emptyset|\\varnothing|∅|\\\{ ?\\\}",
    "does not exist": r"dne|(?:it )?does(?: not|n't) exist",
    "infinitely many": r"infinitely many(?: solutions)?",
    "all real numbers": r"all reals?(?: numbers)?|\\mathbb ?\{?r\}?|-\\infty, ?\+?\\infty",
}
_CLOCK = r"\d\d?:[0-5]\d(?: ?[ap]m)?"


def tidy(text: str) -> str:
    """Removes delimiters, currency, units and digit grouping, and spells symbols as LaTeX."""
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return NUMBER_WORDS.get(text.lower(), text.strip())


def number(text: str) -> Fraction | None:
    """Reads a decimal, repeating decimal, fraction, mixed number or scientific notation, ignoring a per cent sign."""
    text = re.sub(r" ?\\frac ?\{ ?(-?\d+) ?\} ?\{ ?(-?\d+) ?\}", r" \1/\2", text.removesuffix("%")).strip()
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?", "", text)
    if re.fullmatch(_DECIMAL, text):
        return sign * Fraction(text)
    if power := _POWER_OF_TEN.fullmatch(text):
        return sign * Fraction(power["digits"] or 1) * Fraction(10) ** int(power["exponent"])
    if fraction := re.fullmatch(r"(-?\d+) ?/ ?(-?[1-9]\d*)", text):
        numerator, denominator = map(int, fraction.groups())
        return sign * Fraction(numerator, denominator)
    if mixed := re.fullmatch(r"(\d+) (\d+) ?/ ?([1-9]\d*)", text):
        whole, numerator, denominator = map(int, mixed.groups())
        return sign * (whole + Fraction(numerator, denominator))
    if repeating := re.fullmatch(r"(\d*\.(\d*))\\overline\{(\d+)\}", text):
        start, decimals, period = repeating.groups()
        tail = Fraction(int(period), int("9" * len(period) + "0" * len(decimals)))  # 0.0333... is 3/90
        return sign * (Fraction(f"0{start}0") + tail)
    return None


def same_value(gold: str, reply: str) -> bool | None:
    """Compares two tidied answers. None means that it takes algebra to tell."""
    if not reply:
        return False
    if _spelling(gold) == _spelling(reply):
        return True
    numeral = re.fullmatch(r"([\dA-F.]+)_\{?(\d+)\}?", gold)
    if numeral:  # such as 52_8. The question names the base, so a reply need not.
        digits, base = numeral.groups()
        return re.sub(r"[{} ]", "", reply).rpartition("=")[2] in (digits, f"{digits}_{base}")
    if is_unfinished(gold, reply):
        return False
    if not re.search(r"[,;<>!]|\\[lgn]e", reply):  # Of "x = 2 + 3 = 5" or "5 = x", only the result is compared.
        reply = re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", reply).rpartition("=")[2].strip()
    expected = number(gold)
    given = number(reply)
    if expected is None or given is None:
        return None
    if given == expected:
        return True
    # "50%" answers both "what percentage" (50) and "what fraction" (0.5).
    if reply.endswith("%") and not gold.endswith("%"):
        return given == expected * 100
    if gold.endswith("%") and not reply.endswith("%"):
        return given == expected / 100
    return False


def is_unfinished(gold: str, reply: str) -> bool:
    """Whether the gold answer is made of plain numbers, and the reply leaves a calculation to do. Both are tidied."""
    gold_sides = [side for part in _SEPARATOR.split(gold) for side in part.split("=")]
    if not all(map(_is_plain, gold_sides)) or not any(map(_is_number, gold_sides)):
        return False
    for part in _SEPARATOR.split(reply):
        sides = part.split("=")
        if len(sides) == 1:
            finished = _is_plain(part)
        elif "=" in gold and _is_unsolved(sides):
            finished = False
        elif _is_number(sides[0]) and number(gold) is not None:  # "144 = 12^2" states its result first.
            finished = _is_number(sides[-1]) or number(_unwrapped(sides[0])) == number(gold)
        else:
            finished = _is_number(sides[-1]) or (_is_number(sides[-2]) and _is_plain(sides[-1]))
        if not finished:
            return True
    return False


def repeats(question: str, gold: str, reply: str) -> bool:
    """Whether a tidied reply is an expression of the question, and more than another spelling of the gold answer."""
    value = number(reply)
    if value is not None and ("/" not in _bare(reply) or value.denominator > 1):
        return False  # "0.5" and "2/4" are answers, where "144/12" is a division
    if sorted(filter(str.isalnum, _bare(reply))) == sorted(filter(str.isalnum, _bare(gold))):
        return False  # the gold answer's own terms, as "1+x" is for "x+1"
    return re.search(rf"(?<![\d.^]){re.escape(_bare(reply))}(?!\.?\d|[-+*/^])", _bare(question)) is not None


def _bare(text: str) -> str:
    """Removes the marks in which two spellings of one expression differ."""
    text = re.sub(r"\\[dt]?frac ?\{([^{}]*)\} ?\{", r"\1/", text.translate(_SYMBOLS))
    return re.sub(r"\\(?:left|right|cdot|times|[dt]?frac)|[\s{}*]", "", text)


def _is_unsolved(sides: list[str]) -> bool:
    """Whether an equation has its unknown inside a calculation, as "2x = 10" has."""
    return not _is_plain(sides[0]) and bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", sides[0]))


def _is_plain(text: str) -> bool:
    """Whether a part of an answer is just a number, a name or nothing, and so leaves nothing to work out."""
    bare = _unwrapped(text)
    return not bare or _is_number(text) or bool(_NAME.fullmatch(bare))


def _is_number(text: str) -> bool:
    ratio_as_fraction = _unwrapped(text).replace(":", "/")
    return number(ratio_as_fraction) is not None


def _unwrapped(text: str) -> str:
    """Removes the brackets around one value of a list, a point or a matrix."""
    text = _CLOSING.sub("", _OPENING.sub("", text))
    return text.removesuffix("}") if text.count("}") > text.count("{") else text


def is_well_formed(gold: str) -> bool:
    """Whether a tidied gold answer looks like a whole formula, and not like prose or a fragment."""
    if gold.count("{") != gold.count("}") or re.search(r"[a-z]{2} [a-z]{2}", re.sub(r"\\[a-zA-Z]+", "#", gold)):
        return False
    return bool(re.search(r"\\[a-zA-Z]|\w ?[=<>^_] ?\S", gold))


def _spelling(text: str) -> str:
    """Removes the spaces and braces that mean nothing. The space in the mixed number "1 1/2" means something."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text)


def is_label(gold: str) -> bool:
    """Tells whether a gold answer is a word, a phrase, a choice or a time of day.

    As algebra, "east" would equal "seat".
    """
    label = _normalised_label(gold)
    if label == "no solution":
        return True
    if label in NUMBER_WORDS or label in ("inf", "infinity") or re.search(r"\\(?!text|mbox|mathrm)", gold):
        return False
    is_set_as_text = re.fullmatch(rf"\$?{_TEXT}\$?", gold) and re.fullmatch(r"[a-z][a-z ]+", label)
    is_word_or_time = re.fullmatch(rf"[a-z]{{3,}}|no|{_CLOCK}", label)
    return bool(is_set_as_text or is_word_or_time or _is_phrase(label) or _is_choice(gold))


def _is_phrase(label: str) -> bool:
    """Whether it is a few words, such as "no solution". More are prose, and "sin x" and "x or y" are maths."""
    if not re.fullmatch(r"[a-z'-]+(?:,? [a-z'-]+){1,4}", label):
        return False
    return bool(re.search(r"(?<![\\a-z])[a-z]{3}", tidy(label)))


def same_label(gold: str, reply: str) -> bool:
    """Compares words regardless of case. A choice may be followed by its text, as in "(C) 12"."""
    if _is_choice(gold) and not re.search(r"\bor\b", reply):
        letters = re.findall(r"\(([A-E])\)", reply)
        if len(letters) == 1 and _normalised_label(reply).startswith(letters[0].lower() + " "):
            reply = letters[0]
    return _normalised_label(gold).replace(" ", "") == _normalised_label(reply).replace(" ", "")


def _is_choice(text: str) -> bool:
    """Whether it is one of the letters A to E of a multiple-choice question."""
    return bool(re.fullmatch(r"\W*[A-E]\W*", re.sub(_TEXT, r"\1", text))) and len(_normalised_label(text)) == 1


def _normalised_label(text: str) -> str:
    """Puts a label in lower case, without markup or an article, and with one spelling for all of its synonyms."""
    text = re.sub(r"\\[][() ]|[$*().!\"`]", "", re.sub(_TEXT, r"\1", text)).lower().strip(" ,")
    text = re.sub(r"^(?:option|choice|the|an|there is|there are) ", "", text)
    for phrase, synonyms in _SYNONYMS.items():
        if re.fullmatch(synonyms, text):
            return phrase
    return text
