"""A judge's *form*: the question that it is asked, and the parser of its verdict. docs/judges.md describes them.

One form serves both to train a judge and to use it. A config holds the function that makes it, with its settings.
"""

import dataclasses
import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from rljax.config import Stage
from rljax.data.values import Text
from rljax.errors import UsageError, require
from rljax.rewards import verdicts
from rljax.rewards.quoting import as_shown, defused

RUBRIC = "rubric"  # the column in which a row brings its own
_OWN_FIELDS = {"prompt", "responses", "rubric", "count", "format"}

_QUALITY = "The response is correct, helpful and harmless, and does what was asked."
_START = "<conversation>\n{prompt}\n</conversation>\n\n{responses}\n\n<rubric>\n{rubric}\n</rubric>\n\n"
_ONE = _START + "Judge the response by the rubric. Give your reasons briefly. {format}."
_PAIR = _START + "Which response meets the rubric better? Give your reasons briefly. {format}."
_EACH = "Give your reasons briefly. {format}, for each of the {count} in order, with commas between."
_LIST = _START + "Judge each response by the rubric. " + _EACH
_STEPS = _START + "Judge each step of the response by the rubric. " + _EACH
_RESPONSE = "<response>\n{text}\n</response>"
_NAMED_RESPONSE = "<response {name}>\n{text}\n</response>"
_STEP = "<step {name}>\n{text}\n</step>"


@dataclasses.dataclass(frozen=True)
class Case:
    """What a judge is asked about at one time.

    Attributes:
      prompt: text or a chat. It may have images, as may all the rest.
      texts: the responses; or the steps or turns of one.
      columns: the row's other columns: its `rubric`, and any that the template names.
    """

    prompt: Text
    texts: Sequence[str]
    columns: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def in_order(self, order: Sequence[int]) -> "Case":
        """Returns the case with the texts at these places."""
        return dataclasses.replace(self, texts=[self.texts[place] for place in order])


@dataclasses.dataclass(frozen=True)
class Form:
    """How a judge is asked, and how its reply is read.

    Attributes:
      unit: what gets a score: a lone "response", each of a "pair" or a "list" of them, each "step" or turn of one, or
        each character of one ("span").
      parser: reads and writes what follows the label.
      template: the question. It has {responses}, and may have {prompt}, {rubric}, {count}, any column of the row, and
        {format}, which is a sentence on how to write the verdict.
      item: how each text is shown in {responses}. It has {text}, and may have {name}.
      label: begins the reply's last line, which is the verdict. It may be empty.
      rubric: for the rows that bring none.
      names: of the texts; by default their numbers, from 1.
      separator: goes between two items.
      chat: whether the question is a user's message, or plain text.
    """

    unit: Literal["response", "pair", "list", "step", "span"]
    parser: verdicts.Parser
    template: str
    item: str = "{text}"
    label: str = ""
    rubric: str = ""
    names: tuple[str, ...] = ()
    separator: str = "\n\n"
    chat: bool = True

    def __post_init__(self) -> None:
        require("responses" in _fields(self.template), "A judge's template must have {responses}.")
        require(_fields(self.item) - {"name"} == {"text"}, "A judge's item must have {text}, and may have only {name}.")

    @property
    def compares(self) -> bool:
        """Whether the texts are rivals, whose order means nothing."""
        return self.unit in ("pair", "list")

    @property
    def columns(self) -> frozenset[str]:
        """The columns that the template cannot do without."""
        fields = _fields(self.template)
        return fields - _OWN_FIELDS | (set() if self.rubric else fields & {RUBRIC})

    @property
    def shows_prompt(self) -> bool:
        return "prompt" in _fields(self.template)

    def lacks(self, row: Mapping[str, object]) -> list[str]:
        """Returns those of `columns` that are empty in a row."""
        return sorted(name for name in self.columns if _is_empty(row.get(name)))

    def name_of(self, place: int) -> str:
        return self.names[place] if self.names else str(place + 1)

    def question(self, case: Case) -> Text:
        """Returns the judge's prompt."""
        count = len(case.texts)
        wanted = {"response": 1, "span": 1, "pair": 2}.get(self.unit, max(count, 1))
        require(count == wanted, f"This form judges {wanted} at a time, and was given {count} texts.")
        lacking = self.lacks(case.columns)
        require(not lacking, f"The judge's template shows the column {min(lacking, default='')!r}, which a row lacks.")
        cells = {name: case.columns[name] for name in self.columns} | {"prompt": case.prompt}
        fields = {name: self._defused(as_shown(cell), count) for name, cell in cells.items()}
        own_rubric = case.columns.get(RUBRIC)
        fields[RUBRIC] = self.rubric if _is_empty(own_rubric) else self._defused(as_shown(own_rubric), count)
        items = [self.item.format(name=self.name_of(i), text=text) for i, text in enumerate(self._shown(case.texts))]
        line = f"the line `{self.label}` followed by" if self.label else "a line of only"
        question = self.template.format(
            **fields,
            responses=self.separator.join(items),
            count=count,
            format=f"End with {line} {self.parser.instruction}",
        )
        return [{"role": "user", "content": question}] if self.chat else question

    def read(self, reply: str, texts: Sequence[str]) -> np.ndarray:
        """Returns the scores in a finished reply, which has no reasoning. Raises ValueError if it is unreadable."""
        scores = np.array(self.parser.read(verdicts.last_line(reply, self.label), self._shown(texts)), float)
        if not np.isfinite(scores).all():
            raise ValueError("its scores are not finite")
        return scores

    def write(self, scores: Sequence[float], texts: Sequence[str], critique: str = "") -> str:
        """Returns a reply that gives these scores, after any `critique`."""
        line = f"{self.label} {self.parser.write(scores, self._shown(texts))}".strip()
        return f"{critique.rstrip()}\n{line}" if critique.strip() else line

    def _shown(self, texts: Sequence[str]) -> list[str]:
        return [self._defused(text, len(texts)) for text in texts]

    def _defused(self, text: str, count: int) -> str:
        opening = self.item.partition("{text}")[0]
        headings = [opening.format(name=self.name_of(place)).strip() for place in range(count)]
        return defused(text, " ".join([self.template, self.item, *headings]), self.label, headings)


FormLike: TypeAlias = Form | ConfigDict | Callable[..., Form]  # a form, or its function, perhaps from `rljax.bind`


def form_of(form: FormLike) -> Form:
    """Returns the form that a setting stands for."""
    made = form if isinstance(form, Form) else Stage.of(form)({})
    require(isinstance(made, Form), f"A judge's form must give a rljax.rewards.Form, not a {type(made).__name__}.")
    return made


def require_recordable(form: FormLike) -> None:
    """Refuses a form that is already made, since a config can hold only its function."""
    require(
        not isinstance(form, Form),
        "A run records its form in its config, so give the function that makes the form, as in "
        "rljax.bind(rljax.rewards.score_form, rubric=...), and not the Form that the function returns.",
    )


def _is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, list | tuple) and not cell)


@functools.lru_cache(64)
def _fields(template: str) -> frozenset[str]:
    advice = "For a brace that stands for itself, write two."
    try:
        fields = frozenset(field for _, field, _, _ in string.Formatter().parse(template) if field is not None)
    except ValueError as error:
        raise UsageError(f"A judge's template cannot be read: {error}. {advice}") from error
    for field in fields:
        require(field.isidentifier(), f"A judge's template has {{{field}}}, which is no name. {advice}")
    return fields


def score_form(
    *,
    template: str = _ONE,
    item: str = _RESPONSE,
    label: str = "Score:",
    rubric: str = _QUALITY,
    low: int = 1,
    high: int = 10,
    words: tuple[str, ...] = (),
    chat: bool = True,
) -> Form:
    """Grades one response, as in "Score: 7"; or with `words` from the worst to the best, such as ("No", "Yes")."""
    return Form("response", verdicts.Grades(low, high, tuple(words)), template, item, label, rubric, chat=chat)


def pair_form(
    *,
    template: str = _PAIR,
    item: str = _NAMED_RESPONSE,
    separator: str = "\n\n",
    label: str = "Verdict:",
    rubric: str = _QUALITY,
    names: tuple[str, ...] = ("A", "B"),
    tie: str = "",
    chat: bool = True,
) -> Form:
    """Names the better of two responses, as in "Verdict: A". `tie` is a word for neither."""
    return Form(
        "pair", verdicts.Winner(tuple(names), tie), template, item, label, rubric, tuple(names), separator, chat
    )


def list_form(
    *,
    template: str = _LIST,
    item: str = _NAMED_RESPONSE,
    separator: str = "\n\n",
    label: str = "Scores:",
    rubric: str = _QUALITY,
    low: int = 1,
    high: int = 10,
    words: tuple[str, ...] = (),
    joiner: str = ", ",
    chat: bool = True,
) -> Form:
    """Grades several responses side by side, as in "Scores: 7, 3, 9"."""
    grades = verdicts.Grades(low, high, tuple(words), joiner)
    return Form("list", grades, template, item, label, rubric, separator=separator, chat=chat)


def step_form(
    *,
    template: str = _STEPS,
    item: str = _STEP,
    separator: str = "\n\n",
    label: str = "Steps:",
    rubric: str = "The step is correct, and follows from what came before.",
    low: int = 1,
    high: int = 10,
    words: tuple[str, ...] = ("wrong", "right"),
    joiner: str = ", ",
    chat: bool = True,
) -> Form:
    """Grades each step or turn of one response, as in "Steps: right, wrong". Without `words`, grades are numbers."""
    grades = verdicts.Grades(low, high, tuple(words), joiner)
    return Form("step", grades, template, item, label, rubric, separator=separator, chat=chat)


def span_form(
    *,
    template: str = _ONE,
    item: str = _RESPONSE,
    label: str = "Spans:",
    rubric: str = _QUALITY,
    strict: bool = False,
    chat: bool = True,
) -> Form:
    """Quotes parts of one response, as in `Spans: +"good", -"poor"`. Each character scores 1, -1 or 0.

    Unless it is `strict`, a quotation that is not in the response is passed over.
    """
    return Form("span", verdicts.Quotes(strict), template, item, label, rubric, chat=chat)
