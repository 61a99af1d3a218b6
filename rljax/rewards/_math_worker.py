"""Compares LaTeX answers symbolically. It runs as a `Worker`."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import grader

from rljax import serving

Value: TypeAlias = sympy.Basic | sympy.MatrixBase  # a parsed answer

_NORMALIZATION = math_verify.LatexNormalizationConfig(malformed_operators=True, boxed="none")
# The parser would add "2 3", and drop the base of "52_8" and the dots of "1, 2, \ldots". Prose would be a product.
_MISREAD = re.compile(r"(?<![_^\d])\d+ +\d|\\[lc]?dots|\.\.|(?<![\\a-zA-Z{])(?!infinity)[a-zA-Z]{4}|[a-z]{2} [a-z]{2}")
_EITHER_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")
_MOST_SIGNS = 3


def read(text: str) -> Value | None:
    """Parses the whole text or returns None. `math_verify.parse` would settle for any fragment that it can read."""
    text = _expand_list(text)
    text = re.sub(r"(?<![_^\d.])(\d+) (\d+)/(\d+)", r"(\1+\2/\3)", text)  # a mixed number
    if _MISREAD.search(re.sub(r"\\(?!.?dots)[a-zA-Z]+", "#", text)):
        return None
    text = re.sub(r"(?<![\w^{])(\d+)_\{?(\d+)\}?", r"N_{\1,\2}", text)  # a numeral with its base becomes a symbol
    # Scientific notation, in which the parser would see Euler's number.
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


def _expand_list(text: str) -> str:
    """Writes a list in full: both signs of each ±, which the parser reads only in a lone value, and each x ≠."""
    if not _EITHER_SIGN.search(text) and "\\ne" not in text:
        return text
    inside_set = re.fullmatch(r"\\\{((?:(?!\\[{}]).)*)\\\}", text)
    items = [
        signed for item in _split_at_commas(inside_set[1] if inside_set else text) for signed in _with_each_sign(item)
    ]
    excluded = re.match(r"[a-zA-Z] ?\\neq?(?![a-z])", items[0])
    if excluded:  # "x ≠ 1, 2" excludes both.
        items = [item if re.search(r"[=<>]|\\[lgn]e", item) else f"{excluded[0]} {item}" for item in items]
    return ", ".join(items)


def _split_at_commas(text: str) -> list[str]:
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
    """Writes an item once for each choice of its ± signs. They are independent, unless a ∓ ties them together."""
    marks = _EITHER_SIGN.findall(item)
    if len(marks) > _MOST_SIGNS:
        return [item]
    choices: Iterable[Sequence[str]]
    if "mp" in marks:
        upper_signs = ["+" if mark == "pm" else "-" for mark in marks]
        lower_signs = ["-" if mark == "pm" else "+" for mark in marks]
        choices = [upper_signs, lower_signs]
    else:
        choices = itertools.product("+-", repeat=len(marks))
    versions = []
    for signs in choices:
        version = item
        for sign in signs:
            version = _EITHER_SIGN.sub(sign, version, count=1)
        versions.append(version)
    return versions


def same(gold: Value, reply: Value) -> bool:
    """Walks both values down to scalars. math-verify alone rounds them, and lets a set stand in for a tuple."""
    if gold == reply:
        return True
    if (_is_conditions(gold) or _is_conditions(reply)) and _same_solutions(gold, reply):
        return True
    if grader.is_equation(reply):
        return _same_as_equation(gold, reply)
    if isinstance(gold, sympy.Eq) and gold.lhs.is_Symbol:  # "5" answers "x = 5"
        return same(gold.rhs, reply)
    if isinstance(reply, sympy.FiniteSet):
        return _same_as_list(gold, _items(reply))
    if isinstance(gold, sympy.FiniteSet):
        return len(_items(gold)) == 1 and same(_items(gold)[0], reply)
    if isinstance(gold, sympy.MatrixBase) and isinstance(reply, sympy.MatrixBase):
        return gold.shape == reply.shape and _same_ordered(list(gold), list(reply))
    if _coordinates(gold) and _coordinates(reply):
        return _same_ordered(_coordinates(gold), _coordinates(reply))
    if any(isinstance(value, sympy.MatrixExpr) and not value.is_Atom for value in (gold, reply)):
        gold = gold.doit()  # works out a sum or a product of matrices
        reply = reply.doit()
        return isinstance(gold, sympy.MatrixBase) and isinstance(reply, sympy.MatrixBase) and same(gold, reply)
    if isinstance(gold, sympy.Expr) and isinstance(reply, sympy.Expr):
        gold = gold.subs(sympy.Symbol("i"), sympy.I).doit()
        reply = reply.subs(sympy.Symbol("i"), sympy.I).doit()
        return gold == reply or bool((gold - reply).equals(0))
    if any(isinstance(value, sympy.Expr | sympy.Tuple | sympy.MatrixBase) for value in (gold, reply)):
        return False  # they are of different kinds
    # Inequalities, intervals and their unions. At the default precision, 2^-99 equals 2^-98.
    return math_verify.verify(gold, reply, numeric_precision=1000, allow_set_relation_comp=True, timeout_seconds=None)


def _same_as_equation(gold: Value, reply: Value) -> bool:
    """Compares a reply that is an equation, or a chain of them."""
    first = grader.take_first_relation(reply)
    last = grader.take_last_relation(reply)
    if not grader.is_equation(gold):
        return same(gold, last.rhs)
    if isinstance(gold, sympy.Eq) and gold.lhs == first.lhs and same(gold.rhs, last.rhs):
        return True
    # Two equations are the same if, with everything moved to one side, one is a multiple of the other.
    if not all(isinstance(side, sympy.Expr) for side in (*gold.args, *reply.args)):
        return False
    ratio = sympy.simplify((gold.args[0] - gold.args[1]) / (reply.args[0] - reply.args[1]))
    return bool(ratio.is_number and ratio.is_finite and not ratio.is_zero)


def _same_as_list(gold: Value, items: list[Value]) -> bool:
    """Compares a reply that lists several items."""
    if isinstance(gold, sympy.FiniteSet):
        return _same_unordered(_items(gold), items)
    all_equations = all(isinstance(item, sympy.Eq) for item in items)
    if all_equations and len(items) > 1 and len({item.lhs for item in items}) == len(items):
        return _same_ordered(_coordinates(gold), items)  # "x = 1, y = 2" names the coordinates of a point.
    return all(same(gold, item) for item in items)  # "3/4 or 0.75" states one value twice.


def _same_solutions(gold: Value, reply: Value) -> bool:
    """Whether two conditions on one unknown allow the same real numbers."""
    if len(gold.free_symbols | reply.free_symbols) != 1:
        return False
    try:
        allowed = _solution_set(gold)
        return allowed is not None and allowed == _solution_set(reply)
    except NotImplementedError:  # SymPy cannot solve them.
        return False


def _is_conditions(value: Value) -> bool:
    """Whether it is x ≠ 3, or a chain or a list of inequalities."""
    if isinstance(value, sympy.FiniteSet):
        return all(map(_is_inequality, value.args))
    return isinstance(value, sympy.Ne | sympy.And) and _is_inequality(value)


def _is_inequality(value: Value) -> bool:
    return isinstance(value, sympy.Rel | sympy.And) and not grader.is_equation(value)


def _solution_set(value: Value) -> sympy.Set | None:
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


def _items(values: Value) -> list[Value]:
    return list(getattr(values, "_unsorted_args", values.args))  # As written: in order, and with repeats.


def _coordinates(value: Value) -> list[Value]:
    """Returns the coordinates of a point or a vector, and nothing for any other value."""
    if isinstance(value, sympy.Interval) and value.is_open:  # The parser cannot tell it from a point.
        return [value.start, value.end]
    is_vector = isinstance(value, sympy.MatrixBase) and 1 in value.shape
    return list(value) if is_vector or isinstance(value, sympy.Tuple) else []


def _same_ordered(gold: Sequence[Value], reply: Sequence[Value]) -> bool:
    return len(gold) == len(reply) and all(map(same, gold, reply))


def _same_unordered(gold: Sequence[Value], reply: list[Value]) -> bool:
    for item in gold:
        index = next((i for i, other in enumerate(reply) if same(item, other)), None)
        if index is None:
            return False
        del reply[index]
    return not reply


def _atom(text: str, *_: object, **__: object) -> Value:
    """Replaces the function through which SymPy hands strings to `eval`. It also makes 0.1 exactly 1/10."""
    return sympy.Symbol(text) if text.isidentifier() else sympy.Rational(text)


def _judge(gold: str, reply: str | None) -> bool:
    sympy.core.random.seed(0)  # `equals` probes at random points.
    expected = read(gold)
    if expected is None:
        return False
    if reply is None:  # the question is only whether the gold answer can be read
        return True
    given = read(reply)
    return given is not None and same(expected, given)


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
