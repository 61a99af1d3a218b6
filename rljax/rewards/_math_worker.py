"""Compares LaTeX answers symbolically. It runs as a `Worker`."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import grader

from rljax import serving

_NORMALIZATION = math_verify.LatexNormalizationConfig(malformed_operators=True, boxed="none")
# The parser would add "2 3", and drop the base of "52_8" and the dots of "1, 2, \ldots". Prose would be a product.
_MISREAD = re.compile(r"(?<![_^\d])\d+ +\d|\\[lc]?dots|\.\.|(?<![\\a-zA-Z{])(?!infinity)[a-zA-Z]{4}|[a-z]{2} [a-z]{2}")
_EITHER_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")
_MOST_SIGNS = 3


def read(text: str) -> Any:
    """Parses the whole text or returns None. `math_verify.parse` would settle for any fragment that it can read."""
    text = _spelled_out(text)
    text = re.sub(r"(?<![_^\d.])(\d+) (\d+)/(\d+)", r"(\1+\2/\3)", text)
    if _MISREAD.search(re.sub(r"\\(?!.?dots)[a-zA-Z]+", "#", text)):
        return None
    text = re.sub(r"(?<![\w^{])(\d+)_\{?(\d+)\}?", r"N_{\1,\2}", text)
    text = re.sub(r"(?<![\w.^])([\d.]+)e([-+]?)0*(\d+)\b", r"(\1 \\cdot 10^{\2\3})", text)
    # The parser takes "2(3)" for a mixed number, 5.
    text = re.sub(r"((?<![_^\d])\d+(?= ?\()|\)(?= ?[(\d]))", r"\1 \\cdot ", text).replace("%", r"\%")
    try:
        value = latex2sympy(
            text,
            convert_degrees=True,
            normalization_config=_NORMALIZATION,
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
        return None if value.has(sympy.nan, sympy.zoo) else value
    except (MemoryError, RecursionError):
        raise
    except Exception:  # The parser reports bad syntax as a bare Exception.
        return None


def _spelled_out(text: str) -> str:
    """Writes a list in full: both signs of each ±, which the parser reads only in a lone value, and each x ≠."""
    if not _EITHER_SIGN.search(text) and "\\ne" not in text:
        return text
    inside_set = re.fullmatch(r"\\\{((?:(?!\\[{}]).)*)\\\}", text)
    items = [signed for item in _listed(inside_set[1] if inside_set else text) for signed in _with_each_sign(item)]
    if excluded := re.match(r"[a-zA-Z] ?\\neq?(?![a-z])", items[0]):  # "x ≠ 1, 2" excludes both.
        items = [item if re.search(r"[=<>]|\\[lgn]e", item) else f"{excluded[0]} {item}" for item in items]
    return ", ".join(items)


def _listed(text: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    items = [""]
    depth = 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return items


def _with_each_sign(item: str) -> list[str]:
    """Signs are independent, as in (±1, ±1), unless a ∓ ties them together."""
    marks = _EITHER_SIGN.findall(item)
    if len(marks) > _MOST_SIGNS:
        return [item]
    choices: Iterable[Sequence[str]] = itertools.product("+-", repeat=len(marks))
    if "mp" in marks:
        choices = [[signs[mark == "mp"] for mark in marks] for signs in ("+-", "-+")]
    template = _EITHER_SIGN.sub("±", item)
    return [functools.reduce(lambda text, sign: text.replace("±", sign, 1), signs, template) for signs in choices]


def same(gold: Any, reply: Any) -> bool:
    """Walks both values down to scalars. math-verify alone rounds them, and lets a set stand in for a tuple."""
    if gold == reply:
        return True
    if (_is_conditions(gold) or _is_conditions(reply)) and _same_solutions(gold, reply):
        return True
    if grader.is_equation(reply):
        first = grader.take_first_relation(reply)
        last = grader.take_last_relation(reply)
        if not grader.is_equation(gold):
            return same(gold, last.rhs)
        if isinstance(gold, sympy.Eq) and gold.lhs == first.lhs and same(gold.rhs, last.rhs):
            return True
        sides = [side for equation in (gold, reply) for side in equation.args]
        if not all(isinstance(side, sympy.Expr) for side in sides):
            return False
        ratio = sympy.simplify((sides[0] - sides[1]) / (sides[2] - sides[3]))
        return bool(ratio.is_number and ratio.is_finite and not ratio.is_zero)
    if isinstance(gold, sympy.Eq) and gold.lhs.is_Symbol:
        return same(gold.rhs, reply)
    if isinstance(reply, sympy.FiniteSet):
        given = _items(reply)
        if isinstance(gold, sympy.FiniteSet):
            return _same_unordered(_items(gold), given)
        if all(isinstance(item, sympy.Eq) for item in given) and len({item.lhs for item in given}) == len(given) > 1:
            return _same_ordered(_coordinates(gold), given)  # "x = 1, y = 2" names the coordinates of a point.
        return all(same(gold, item) for item in given)  # "3/4 or 0.75" states one value twice.
    if isinstance(gold, sympy.FiniteSet):
        return len(_items(gold)) == 1 and same(_items(gold)[0], reply)
    if isinstance(gold, sympy.MatrixBase) and isinstance(reply, sympy.MatrixBase):
        return gold.shape == reply.shape and _same_ordered(list(gold), list(reply))
    if _coordinates(gold) and _coordinates(reply):
        return _same_ordered(_coordinates(gold), _coordinates(reply))
    if any(isinstance(value, sympy.MatrixExpr) and not value.is_Atom for value in (gold, reply)):
        gold = gold.doit()
        reply = reply.doit()
        return all(isinstance(value, sympy.MatrixBase) for value in (gold, reply)) and same(gold, reply)
    if isinstance(gold, sympy.Expr) and isinstance(reply, sympy.Expr):
        gold, reply = (value.subs(sympy.Symbol("i"), sympy.I).doit() for value in (gold, reply))
        return gold == reply or bool((gold - reply).equals(0))
    if any(isinstance(value, sympy.Expr | sympy.Tuple | sympy.MatrixBase) for value in (gold, reply)):
        return False
    # Inequalities, intervals and their unions. At the default precision, 2^-99 equals 2^-98.
    return math_verify.verify(gold, reply, numeric_precision=1000, allow_set_relation_comp=True, timeout_seconds=None)


def _same_solutions(gold: Any, reply: Any) -> bool:
    if len(gold.free_symbols | reply.free_symbols) != 1:
        return False
    try:
        allowed = _solution_set(gold)
        return allowed is not None and allowed == _solution_set(reply)
    except NotImplementedError:  # SymPy cannot solve them.
        return False


def _is_conditions(value: Any) -> bool:
    """Whether it is x ≠ 3, or a chain or a list of inequalities."""
    if isinstance(value, sympy.FiniteSet):
        return all(map(_is_inequality, value.args))
    return isinstance(value, sympy.Ne | sympy.And) and _is_inequality(value)


def _is_inequality(value: Any) -> bool:
    return isinstance(value, sympy.Rel | sympy.And) and not grader.is_equation(value)


def _solution_set(value: Any) -> Any:
    """The real numbers that inequalities in one unknown allow, or that a set holds. None for any other value."""
    if _is_inequality(value):
        return value.as_set()
    if _is_conditions(value):
        # "And" and "or" have both become commas. No answer joins overlapping parts by "or", or disjoint ones by "and".
        parts = [condition.as_set() for condition in value.args]
        common = sympy.Intersection(*parts)
        return sympy.Union(*parts) if common.is_empty else common
    if grader.is_equation(value) and value.lhs.is_Symbol:  # as the parser reads "x is in"
        value = value.rhs
    return value.doit().simplify() if isinstance(value, sympy.Set) else None


def _items(values: Any) -> list[Any]:
    return list(getattr(values, "_unsorted_args", values.args))  # As written: in order, and with repeats.


def _coordinates(value: Any) -> list[Any]:
    if isinstance(value, sympy.Interval) and value.is_open:  # The parser cannot tell it from a point.
        return [value.start, value.end]
    is_vector = isinstance(value, sympy.MatrixBase) and 1 in value.shape
    return list(value) if is_vector or isinstance(value, sympy.Tuple) else []


def _same_ordered(gold: Sequence[Any], reply: Sequence[Any]) -> bool:
    return len(gold) == len(reply) and all(map(same, gold, reply))


def _same_unordered(gold: Sequence[Any], reply: list[Any]) -> bool:
    for item in gold:
        if (index := next((i for i, other in enumerate(reply) if same(item, other)), None)) is None:
            return False
        del reply[index]
    return not reply


def _atom(text: str, *_: Any, **__: Any) -> Any:
    """Replaces the function through which SymPy hands strings to `eval`. It also makes 0.1 exactly 1/10."""
    return sympy.Symbol(text) if text.isidentifier() else sympy.Rational(text)


def _judge(gold: str, reply: str | None) -> bool:
    sympy.core.random.seed(0)  # `equals` probes at random points.
    if (expected := read(gold)) is None or reply is None:
        return expected is not None
    return (given := read(reply)) is not None and same(expected, given)


def _prepare() -> None:
    sympy.parsing.sympy_parser.parse_expr = _atom
    grader.TIMEOUT_WARNING_SHOWN = True
    _judge(r"\frac{x}{2}", r"\sqrt{2}")  # Lazy imports must not count against the first reply.


def _verdict(gold: str, reply: str | None, time_limit: float) -> str:
    serving.limit(time_limit)
    try:
        return "yes" if _judge(gold, reply) else "no"
    except Exception:
        return "errors"


if __name__ == "__main__":
    serving.serve(_verdict, _prepare)
