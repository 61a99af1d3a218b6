"""Tidies an answer into plain LaTeX, and makes the comparisons that need no algebra."""

# ruff: noqa: RUF001
import re
from fractions import Fraction

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
_UNIT = r"(?:[a-zA-Z]{3,}|[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq|yd)"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}
_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
NUMBER_WORDS = {word: str(n) for n, word in enumerate(f"{_COUNTING} seventeen eighteen nineteen twenty".split())}
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∪": r"\cup ", "√": " sqrt", "°": r"^\circ"}
    | {"²": "^2", "³": "^3", "¼": " 1/4", "½": " 1/2", "¾": " 3/4", "€": "", "£": "", "~": " "}
)
# Applied in order.
_REWRITES = [
    (r"(?<=\d)(?:,\\! ?|\{,\}|\\,| )(?=\d{3}(?![\d/]))", ""),
    (r"(?<!\\)\\[][()!]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])|^\*\*|\*\*$", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s+", " "),
    (r"\*\*", "^"),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?<=[\d}]) *\\(?:text|mathrm|mbox) *\{ *(?![ei]\})[a-zA-Z](?:/[a-z]+)? *\}(?:\^\{?\d\}?)?", ""),
    (_TEXT, r" \1 "),
    (r" +", " "),
    # A set that is given by a condition, as in {x | x < 4}, says what the condition does.
    (r"^ ?(?:[A-Z] ?= ?)?\\\{ ?[a-z] ?(?:\\in[^|:]{1,14}?)?(?:\||:|\\mid|\\vert)(.*)\\\}[ .]*$", r"\1"),
    (r"^ | ?\.? ?$", ""),
    (r"\\%| ?\bpercent\b", "%"),
    (r"^(?:negative|minus) ", "-"),
    (r" and a half", " 1/2"),
    (r",? ?\b(?:and|or)\b", ","),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1"),
    (r"\\sqrt ?(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\\frac ?(\d|\{\d+\}) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{\{(\d+)\}\}", r"{\1}"),
    (r"\{(-?\d+) ?\\over ?(\d+)\}", r"\\frac{\1}{\2}"),
    (r"(?<=\d)\.(?=/)", ""),
    (r"(?<=\d) ?(hundred|thousand|[mb]illion)\b", lambda scale: f"e{_SCALES[scale[1]]}"),
    (r"^(?!.*\\(?:sin|cos|tan)).*", lambda text: re.sub(r"\^ ?\{?\\circ\}?(?: ?[CF]\b)?|\\degree\b", "", text[0])),
    (r"(?<=\d)(?:\^\{? ?)?(?:st|nd|rd|th|[ckm]m|[km]g|m[lL]|ft|lbs?|oz|mph)\b(?: ?\})?(?:\^\d)?$", ""),
    (rf"([\d}})%]|\\pi)(?: |/){_UNIT}(?:[ /.]+(?:{_UNIT}|a|of|h|s)\b)*(?: ?\^\{{?\d\}}?)?$", r"\1"),
    (r"^[a-zA-Z]? ?\\approx|\\approx.*|^[a-zA-Z ]{4,}[:=]", ""),
    # Between brackets, a comma separates coordinates and not thousands.
    (r"(?<![\d.,(\[])(?<![(\[]-)(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda n: n[0].replace(",", "")),
]
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_POWER_OF_TEN = re.compile(
    r"(?:(?P<digits>\d+\.?\d*|\.\d+) ?(?:\\times|\\cdot|[*x]) ?)?10 ?\^ ?[{(]? ?(?P<exponent>[-+]?\d{1,3}) ?[})]?"
)
# What stands between the values of a list, a point, an interval, an inequality or a matrix, and around each.
_SEPARATOR = re.compile(r"[,;&<>]=?|\\\\|\\(?:[lg]eq?(?:slant)?|[lg]t|neq?|in|cup|setminus)(?![a-z])")
_OPENING = re.compile(r"^(?:[ (\[{]|\\\{|\\langle|\\begin\{\w+\}(?:\{[clr]+\})?|\\pm)+")
_CLOSING = re.compile(r"(?:[ )\]]|\\\}|\\rangle|\\end\{\w+\})+$")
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
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return NUMBER_WORDS.get(text.lower(), text.strip())


def number(text: str) -> Fraction | None:
    """Reads a decimal, repeating decimal, fraction, mixed number or scientific notation, ignoring a per cent sign."""
    text = re.sub(r" ?\\frac ?\{ ?(-?\d+) ?\} ?\{ ?(-?\d+) ?\}", r" \1/\2", text.removesuffix("%")).strip()
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^[-+] ?", "", text)
    if re.fullmatch(_DECIMAL, text):
        return sign * Fraction(text)
    if (parts := _POWER_OF_TEN.fullmatch(text)) is not None:
        return sign * Fraction(parts["digits"] or 1) * Fraction(10) ** int(parts["exponent"])
    if (parts := re.fullmatch(r"(-?\d+) ?/ ?(-?[1-9]\d*)", text)) is not None:
        return sign * Fraction(int(parts[1]), int(parts[2]))
    if (parts := re.fullmatch(r"(\d+) (\d+) ?/ ?([1-9]\d*)", text)) is not None:
        return sign * (int(parts[1]) + Fraction(int(parts[2]), int(parts[3])))
    if (parts := re.fullmatch(r"(\d*\.(\d*))\\overline\{(\d+)\}", text)) is not None:
        period = Fraction(int(parts[3]), int("9" * len(parts[3]) + "0" * len(parts[2])))
        return sign * (Fraction(f"0{parts[1]}0") + period)
    return None


def same_value(gold: str, reply: str) -> bool | None:
    """Compares two tidied answers. None means that it takes algebra to tell."""
    if not reply or _spelling(gold) == _spelling(reply):
        return bool(reply)
    if numeral := re.fullmatch(r"([\dA-F.]+)_\{?(\d+)\}?", gold):  # The question names the base, so a reply need not.
        return re.sub(r"[{} ]", "", reply).rpartition("=")[2] in (numeral[1], f"{numeral[1]}_{numeral[2]}")
    if is_unfinished(gold, reply):
        return False
    if not re.search(r"[,;<>!]|\\[lgn]e", reply):
        reply = re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", reply).rpartition("=")[2].strip()
    expected = number(gold)
    given = number(reply)
    if expected is None or given is None:
        return None
    # "50%" answers both "what percentage" (50) and "what fraction" (0.5).
    shift = reply.endswith("%") - gold.endswith("%")
    return given in (expected, expected * Fraction(100) ** shift)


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
        return False
    return re.search(rf"(?<![\d.^]){re.escape(_bare(reply))}(?!\.?\d|[-+*/^])", _bare(question)) is not None


def _bare(text: str) -> str:
    """Without the marks in which two spellings of one expression differ."""
    text = re.sub(r"\\[dt]?frac ?\{([^{}]*)\} ?\{", r"\1/", text.translate(_SYMBOLS))
    return re.sub(r"\\(?:left|right|cdot|times|[dt]?frac)|[\s{}*]", "", text)


def _is_unsolved(sides: list[str]) -> bool:
    """Whether an equation has its unknown inside a calculation, as "2x = 10" has."""
    return not _is_plain(sides[0]) and bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])", sides[0]))


def _is_plain(text: str) -> bool:
    bare = _unwrapped(text)
    return not bare or _is_number(text) or bool(_NAME.fullmatch(bare))


def _is_number(text: str) -> bool:
    ratio_as_fraction = _unwrapped(text).replace(":", "/")
    return number(ratio_as_fraction) is not None


def _unwrapped(text: str) -> str:
    text = _CLOSING.sub("", _OPENING.sub("", text))
    return text.removesuffix("}") if text.count("}") > text.count("{") else text


def is_well_formed(gold: str) -> bool:
    """Whether a tidied gold answer looks like a whole formula, and not like prose or a fragment."""
    if gold.count("{") != gold.count("}") or re.search(r"[a-z]{2} [a-z]{2}", re.sub(r"\\[a-zA-Z]+", "#", gold)):
        return False
    return bool(re.search(r"\\[a-zA-Z]|\w ?[=<>^_] ?\S", gold))


def _spelling(text: str) -> str:
    """Without the spaces and braces that mean nothing. The space in the mixed number "1 1/2" means something."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text)


def is_label(gold: str) -> bool:
    """Tells whether a gold answer is a word, a phrase, a choice or a time of day.

    As algebra, "east" would equal "seat".
    """
    label = _label(gold)
    if label == "no solution":
        return True
    if label in NUMBER_WORDS or label in ("inf", "infinity") or re.search(r"\\(?!text|mbox|mathrm)", gold):
        return False
    quoted = re.fullmatch(rf"\$?{_TEXT}\$?", gold) and re.fullmatch(r"[a-z][a-z ]+", label)
    return bool(quoted or re.fullmatch(rf"[a-z]{{3,}}|no|{_CLOCK}", label) or _is_phrase(label) or _choice(gold))


def _is_phrase(label: str) -> bool:
    """A few words, such as "no solution". More are prose, and "sin x" and "x or y" are maths."""
    if not re.fullmatch(r"[a-z'-]+(?:,? [a-z'-]+){1,4}", label):
        return False
    return bool(re.search(r"(?<![\\a-z])[a-z]{3}", tidy(label)))


def same_label(gold: str, reply: str) -> bool:
    """Compares words regardless of case. A choice may be followed by its text, as in "(C) 12"."""
    if _choice(gold) and not re.search(r"\bor\b", reply) and len(chosen := re.findall(r"\(([A-E])\)", reply)) == 1:
        reply = chosen[0] if _label(reply).startswith(chosen[0].lower() + " ") else reply
    return _label(gold).replace(" ", "") == _label(reply).replace(" ", "")


def _choice(text: str) -> bool:
    return bool(re.fullmatch(r"\W*[A-E]\W*", re.sub(_TEXT, r"\1", text))) and len(_label(text)) == 1


def _label(text: str) -> str:
    text = re.sub(r"\\[][() ]|[$*().!\"`]", "", re.sub(_TEXT, r"\1", text)).lower().strip(" ,")
    text = re.sub(r"^(?:option|choice|the|an|there is|there are) ", "", text)
    return next((phrase for phrase, others in _SYNONYMS.items() if re.fullmatch(others, text)), text)
