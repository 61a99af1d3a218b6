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
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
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
    (r"^ | ?\.? ?$", ""),
    (r"\\%| ?\bpercent\b", "%"),
    (r"^(?:negative|minus) ", "-"),
    (r" and a half", " 1/2"),
    (r",? ?\b(?:and|or)\b", ","),
    (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1"),
    (r"\\sqrt ?(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"\\frac ?(\d|\{\d+\}) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{\{(\d+)\}\}", r"{\1}"),
    (r"(?<=\d) ?(hundred|thousand|[mb]illion)\b", lambda scale: f"e{_SCALES[scale[1]]}"),
    (r"^(?!.*\\(?:sin|cos|tan)).*", lambda text: re.sub(r"\^ ?\{?\\circ\}?(?: ?[CF]\b)?|\\degree\b", "", text[0])),
    (r"(?<=\d)(?:\^\{? ?)?(?:st|nd|rd|th|[ckm]m|[km]g|m[lL]|ft|lbs?|oz|mph)\b(?: ?\})?(?:\^\d)?$", ""),
    (rf"([\d}})%]|\\pi)(?: |/){_UNIT}(?:[ /.]+(?:{_UNIT}|a|of|h|s)\b)*(?: ?\^\{{?\d\}}?)?$", r"\1"),
    (r"^[a-zA-Z]? ?\\approx|\\approx.*|^[a-zA-Z ]{4,}[:=]", ""),
    # Between brackets, a comma separates coordinates and not thousands.
    (r"(?<![\d.,(\[])(?<![(\[]-)(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", lambda n: n[0].replace(",", "")),
]
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_CLOCK = r"\d\d?:[0-5]\d(?: ?[ap]m)?"


def tidy(text: str) -> str:
    """Removes delimiters, currency, units and digit grouping, and spells symbols as LaTeX."""
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return NUMBER_WORDS.get(text.lower(), text.strip())


def number(text: str) -> Fraction | None:
    """Reads a decimal, repeating decimal, fraction or mixed number, ignoring a per cent sign."""
    text = re.sub(r" ?\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text.removesuffix("%")).strip()
    sign, text = -1 if text.startswith("-") else 1, re.sub(r"^[-+] ?", "", text)
    if re.fullmatch(_DECIMAL, text):
        return sign * Fraction(text)
    if (parts := re.fullmatch(r"(?:(\d+) )?(\d+) ?/ ?([1-9]\d*)", text)) is not None:
        return sign * (int(parts[1] or 0) + Fraction(int(parts[2]), int(parts[3])))
    if (parts := re.fullmatch(r"(\d*\.(\d*))\\overline\{(\d+)\}", text)) is not None:
        period = Fraction(int(parts[3]), int("9" * len(parts[3]) + "0" * len(parts[2])))
        return sign * (Fraction(f"0{parts[1]}0") + period)
    return None


def same_value(gold: str, reply: str) -> bool | None:
    """Compares two tidied answers. None means that it takes algebra to tell."""
    if not reply or gold == reply:
        return bool(reply)
    if numeral := re.fullmatch(r"([\dA-F.]+)_\{?(\d+)\}?", gold):  # The question names the base, so a reply need not.
        return re.sub(r"[{} ]", "", reply).rpartition("=")[2] in (numeral[1], f"{numeral[1]}_{numeral[2]}")
    if not re.search(r"[,;<>!]|\\[lgn]e", reply):
        reply = re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", reply).rpartition("=")[2].strip()
    expected, given = number(gold), number(reply)
    if expected is None or given is None:
        return None
    # "50%" answers both "what percentage" (50) and "what fraction" (0.5).
    shift = reply.endswith("%") - gold.endswith("%")
    return given in (expected, expected * Fraction(100) ** shift)


def is_label(gold: str) -> bool:
    """Tells whether a gold answer is a word, a choice or a time of day. As algebra, "east" would equal "seat"."""
    label = _label(gold)
    if label in NUMBER_WORDS or label in ("inf", "infinity") or re.search(r"\\(?!text|mbox|mathrm)", gold):
        return False
    quoted = re.fullmatch(rf"\$?{_TEXT}\$?", gold) and re.fullmatch(r"[a-z][a-z ]+", label)
    return bool(quoted or re.fullmatch(rf"[a-z]{{3,}}|no|{_CLOCK}", label) or _choice(gold))


def same_label(gold: str, reply: str) -> bool:
    """Compares words regardless of case. A choice may be followed by its text, as in "(C) 12"."""
    if _choice(gold) and not re.search(r"\bor\b", reply) and len(chosen := re.findall(r"\(([A-E])\)", reply)) == 1:
        reply = chosen[0] if _label(reply).startswith(chosen[0].lower() + " ") else reply
    return _label(gold).replace(" ", "") == _label(reply).replace(" ", "")


def _choice(text: str) -> bool:
    return bool(re.fullmatch(r"\W*[A-E]\W*", re.sub(_TEXT, r"\1", text))) and len(_label(text)) == 1


def _label(text: str) -> str:
    text = re.sub(r"\\[][() ]|[$*().!\"`]", "", re.sub(_TEXT, r"\1", text)).lower().strip(" ,")
    return re.sub(r"^(?:option|choice|the|an) ", "", text)
