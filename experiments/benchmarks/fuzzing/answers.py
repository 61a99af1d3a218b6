"""The maths checker, and the other rewards that find an answer in a completion. Generated code is never run."""

import functools
import inspect
import math
from fractions import Fraction

from hypothesis import strategies as st

from fuzzing import mutations
from fuzzing.harness import Case
from rljax import rewards
from rljax.rewards import code_execution, instructions_kinds, math_extract, puzzles

_TIME_LIMIT = 1.0  # for one symbolic comparison, which runs in the checker's own worker
_SOLVED = {  # a completion for each gold answer
    "18": "She sells 16 - 3 - 4 = 9 eggs, and makes 9 * 2 = $18 every day.\n#### 18",
    "$1,250": "<think>5 * 250</think><answer>The total is **1,250 dollars**, not 1,000.</answer>",
    r"\frac{3}{4}": r"So \(p = \dfrac{6}{8}\), and the answer is \(\boxed{0.75}\) or 75%.",
    "2.5e6": r"Answer: about 2.5 million, since $$2.5 \times 10^{6}$$ is the product.",
    r"0.\overline{3}": "It is 1/3 after 3 days (see step 2). Final answer:\n1/3",
    r"12 \text{ cm}^2": r"The area is $\boxed{12\,\mathrm{cm}^2}$<|im_end|>",
    "1 1/2": "The answer should be 1 and a half hours, because 90 / 60 = 1.5.",
    "52_8": r"In base eight, \fbox{52_{8}}.",
    "(C)": r"The answer is \boxed{\text{(C) } 12}",
    "no solution": "Therefore, the answer is **no real solutions**.",
    r"\text{east}": "Put it in \\boxed{}. She walks east, so\nAnswer: East",
    "['7', '7.0']": "x = 3 + 4 = 7",
    r"2\sqrt{3}": "The side is \u221a12, so the answer is $\\boxed{\\sqrt{12}}$.",
    r"x^2+2x+1": r"Expanding, \[ \boxed{(x+1)^2} \]",
    r"(-\infty, 4)": r"\boxed{\{x \mid x < 4\}}",
    r"1 \pm \sqrt{2}": r"x = \boxed{1+\sqrt{2}} and x = \boxed{1-\sqrt{2}}",
    r"(3, \frac{\pi}{2})": r"\boxed{\left( 3, \frac{\pi}{2} \right)}",
    r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}": r"\boxed{\begin{pmatrix} 2/2 \\ 2 \end{pmatrix}}",
}
_OTHERS = (
    '{"bbox_2d": [10, 20, 30.5, 40]}',
    "<|box_start|>(10,20),(30,40)<|box_end|>",
    'x1=10, "y1": 20, xmax: 30, bottom = 40',
    "Here:\n```python\ndef solve(x):\n    return x + 1\n```\nUse it so:\n```\nsolve(2)\n```",
    "<think>Try each.</think>\n<answer>(4 + 2) * 4</answer>",
    '<<Title>>\n\n* One, e.g. [name].\n- **Two** isn\'t "THREE"!\n***\nSection 1. My answer is yes.\n******\nP.S. Bye',
    '```json\n{"a": [1, 2]}\n```',
)
_SPELLINGS = (r"\boxed{{{0}/{1}}}", r"$\boxed{{\dfrac{{{0}}}{{{1}}}}}$", r"\(\frac{{{0}}}{{{1}}}\).", "**{0}/{1}**")
_ARGUMENTS = {int: 2, str: "P.S.", list[str]: ["one"], instructions_kinds.Relation: "at least"}


@st.composite
def cases(draw: st.DrawFn) -> Case:
    """A mutated solution and gold answer; or mutated working before a known answer; or a text for the other rewards."""
    gold, solution = mutations.pick(draw, list(_SOLVED.items()))
    kind = mutations.pick(draw, ["maths", "maths", "known", "others"])
    if kind == "others":
        return {"kind": kind, "text": mutations.text(draw, mutations.pick(draw, _OTHERS), _OTHERS)}
    text = mutations.text(draw, solution, list(_SOLVED.values()))
    if kind == "maths":
        gold = mutations.text(draw, gold, list(_SOLVED), edits=mutations.pick(draw, [0, 0, 1, 2]))
        return {"kind": kind, "text": text, "gold": gold, "finished": mutations.pick(draw, [True, True, False])}
    fraction = Fraction(draw(st.integers(-999, 999)), draw(st.integers(1, 99)))
    spelt = mutations.pick(draw, _SPELLINGS).format(fraction.numerator, fraction.denominator)
    working = text.replace("<", "")  # an open <think> or an <answer> would rightly hide what follows
    return {"kind": kind, "text": f"{working}\n\nThat is all.\n\nSo the final answer is {spelt}", "gold": str(fraction)}


def check(kind: str, text: str, gold: str = "", finished: bool = True) -> bool:
    """No reward may raise. A completion in which none finds an answer counts as refused, as does an unreadable gold."""
    if kind == "others":
        return _check_others(text)
    if kind == "known":
        golds = [gold, str(Fraction(gold) + 1)]
        scores = rewards.math_answer(None, [text, text], golds, time_limit=_TIME_LIMIT)
        assert scores == [1.0, 0.0], f"{golds} get {scores} from {text[-80:]!r}"
        return True
    (score,) = rewards.math_answer(["What is 144/12?"], [text], [gold], [finished], time_limit=_TIME_LIMIT)
    assert score in (0.0, 1.0, None), score
    return score == 1.0 or (score == 0.0 and bool(math_extract.final_answer(text, finished=finished)))


def _check_others(text: str) -> bool:
    box = rewards.read_box(text)
    assert box is None or all(map(math.isfinite, box)), box
    tagged = puzzles.tagged_answer(text)
    code = code_execution.code_in(text, ["solve"])
    (formatted,) = rewards.tag_format([text])
    assert not formatted or "</answer>" in text
    kinds, arguments = _constraints()
    (share,) = rewards.follows_instructions([text], [kinds], [arguments], partial_credit=True)
    assert share is not None and 0 <= share <= 1, share
    return bool(box or tagged or code != text or share)


@functools.cache
def _constraints() -> tuple[list[str], list[dict[str, object]]]:
    """Every kind of instruction that rljax checks without a language detector, with arguments for it."""
    kinds = [kind for kind in instructions_kinds.CHECKERS if kind not in instructions_kinds.NEED_DETECTOR]
    arguments = []
    for kind in kinds:
        _, *parameters = inspect.signature(instructions_kinds.CHECKERS[kind]).parameters.values()
        arguments.append({parameter.name: _ARGUMENTS[parameter.annotation] for parameter in parameters})
    return kinds, arguments
