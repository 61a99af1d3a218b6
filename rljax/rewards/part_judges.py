"""Rewards for the spans, steps or turns of a response, from what a judge writes. docs/judging-parts.md has the details.

Each gives `Parts`. `form` makes the question and its parser, `model` names the judge in `config.needs`, and `Voting`
explains the other settings. A row that lacks a column of the template gets None. A response whose verdict is unreadable
has failed.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rljax import marks
from rljax.chat.replies import whole_text
from rljax.data.json_rows import Row
from rljax.data.values import Text, as_chat
from rljax.errors import Unavailable, require, unknown
from rljax.rewards._judge_call import TRANSCRIPT, JudgeCall, Judges, LogExtra, LogMetric, check_shown, own_temperature
from rljax.rewards._reply_text import answer_text, reply_text
from rljax.rewards.judge_forms import (
    Case,
    Form,
    FormLike,
    form_of,
    require_recordable,
    score_form,
    span_form,
    step_form,
)
from rljax.rewards.parts import Parts, split_steps
from rljax.rewards.quoting import as_shown
from rljax.rewards.scorer import TrainerState
from rljax.rewards.voting import Judgement, Voting

_TOTALS: dict[str, Callable[[Sequence[float]], float]] = {"mean": statistics.fmean, "min": min}
_PRINCIPLES = (
    "The response is one turn of a longer task. It uses what the conversation has shown so far, and invents nothing. "
    "Any call or query in it is well formed, and asks for something that is needed and not yet known. It answers if, "
    "and only if, enough is known."
)

_Columns = Mapping[str, Sequence[object]]
_Result = Parts | Exception | None


def turn_form(*, rubric: str = _PRINCIPLES) -> Form:
    """The default form of `turn_judge`: a `score_form`, whose rubric is three principles for one turn of an agent."""
    return score_form(rubric=rubric)


def _check(
    *units: str, form: FormLike, votes: int, temperature: float | None, max_new_tokens: int, **more: str
) -> None:
    require_recordable(form)
    unit = form_of(form).unit
    require(
        unit in units,
        f"This reward needs a form that scores each {' or '.join(units)}, but this form scores each {unit}.",
    )
    Voting(votes, temperature=temperature, max_new_tokens=max_new_tokens)
    require(more.get("separator") != "", "The separator of a judge's steps must not be empty.")
    if more.get("total", "mean") not in _TOTALS:
        raise unknown("total", more["total"], _TOTALS)


def _check_rows(rows: Sequence[Row], *, form: FormLike, **settings: object) -> None:
    check_shown(form_of(form).columns, rows, settings)


def _judging(*units: str) -> Callable[[marks.Function], marks.Function]:
    """Gives a reward the checks of a judge whose form must score one of these `units`."""

    def mark(fn: marks.Function) -> marks.Function:
        marks.checked_by(functools.partial(_check, *units))(fn)
        marks.checks_rows(_check_rows)(fn)
        return marks.shows_prompts_to("model")(fn)

    return mark


def _part_scores(
    judge: JudgeCall, columns: _Columns, asked: Sequence[Sequence[tuple[Text, Sequence[str]]]]
) -> list[list[float] | Exception | None]:
    """Takes the prompts and texts of each response's cases, which may be none. Returns their scores, joined."""
    rows = judge.rows(columns, len(asked))
    applying = [i for i, row in enumerate(rows) if not judge.form.lacks(row)]
    judged = iter(judge.ask([Case(prompt, texts, rows[i]) for i in applying for prompt, texts in asked[i]]))
    by_row = {i: [next(judged) for _ in asked[i]] for i in applying}
    judge.log_replies(["\n\n".join(each.text for each in by_row.get(i, ())) for i in range(len(asked))])
    return [_joined(by_row[i]) if i in by_row else None for i in range(len(asked))]


def _joined(judgements: Sequence[Judgement]) -> list[float] | Exception:
    """An outage must not hide an unreadable verdict, which the response may have caused."""
    errors = [each.scores for each in judgements if isinstance(each.scores, Exception)]
    if errors:
        return min(errors, key=lambda error: isinstance(error, Unavailable))
    return [score for each in judgements for score in np.asarray(each.scores).tolist()]


def _turns(prompt: Text, transcript: Sequence[Row]) -> list[tuple[list[Row], str, str]]:
    """Returns for each reply of an episode the chat before it, its answer, and what the environment then showed."""
    chat = list(as_chat(prompt, "user"))
    turns: list[tuple[list[Row], str, str]] = []
    for message in transcript:
        if message["role"] == "assistant":
            turns.append((list(chat), answer_text([message]), ""))
            message = {"role": "assistant", "content": turns[-1][1]}
        elif turns:
            before, answer, seen = turns[-1]
            turns[-1] = (before, answer, f"{seen}\n\n{as_shown([message])}")
        chat.append(message)
    return turns


def _last_replies(
    prompts: Sequence[Text], completions: Sequence[Text], columns: _Columns, reasoning: bool
) -> list[tuple[Text, str]]:
    """Returns the text of each response, or of an episode's last reply, after what came before it."""
    results = []
    transcripts: Sequence[Sequence[Row] | None] = columns.get(TRANSCRIPT) or [None] * len(prompts)  # type: ignore[assignment]
    for prompt, completion, transcript in zip(prompts, completions, transcripts, strict=True):
        if "turn_rewards" in columns and transcript:
            turns = _turns(prompt, transcript)
            prompt = turns[-1][0] if turns else prompt
            completion = [message for message in transcript if message["role"] == "assistant"]
        results.append((prompt, whole_text(reply_text(completion)) if reasoning else answer_text(completion)))
    return results


@_judging("span")
def span_judge(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Judges,
    trainer_state: TrainerState | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    form: FormLike = span_form,
    model: str = "judge",
    reasoning: bool = False,
    votes: int = 1,
    majority: bool = False,
    temperature: float | None = None,
    max_new_tokens: int = 512,
    **columns: Sequence[object],
) -> list[_Result]:
    """Scores the spans that a judge quotes from a response: 1 for a good span and -1 for a poor one.

    Votes are counted for each character. The total is the sum of the spans' scores, where adjacent spans with the same
    score count once. The judge sees the response's reasoning only if `reasoning` is set. A response with no text to
    judge counts as failed, so that an empty answer is never safer than an attempt.
    """
    voting = Voting(votes, majority, temperature=own_temperature(temperature), max_new_tokens=max_new_tokens)
    judge = JudgeCall(model, models, form_of(form), voting, trainer_state, log_metric, log_extra)
    replies = _last_replies(prompts, completions, columns, reasoning)
    judged = _part_scores(judge, columns, [[(prompt, [text])] if text.strip() else [] for prompt, text in replies])
    results: list[_Result] = []
    for (_, text), scores in zip(replies, judged, strict=True):
        if not isinstance(scores, list):
            results.append(scores)
        elif not scores:
            results.append(ValueError("The reply has no answer to judge. It is blank, or it never left its reasoning."))
        else:
            cuts = [0, *(np.flatnonzero(np.diff(scores)) + 1).tolist(), len(text)]
            spans = [(start, end, scores[start]) for start, end in itertools.pairwise(cuts) if scores[start]]
            results.append(Parts.of_spans(text, spans))
    return results


@_judging("step")
def step_judge(
    prompts: Sequence[Text],
    completions: Sequence[Text],
    models: Judges,
    trainer_state: TrainerState | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    form: FormLike = step_form,
    model: str = "judge",
    separator: str = "\n\n",
    reasoning: bool = False,
    total: str = "mean",
    votes: int = 1,
    majority: bool = False,
    temperature: float | None = None,
    max_new_tokens: int = 512,
    **columns: Sequence[object],
) -> list[_Result]:
    """Gives each step of a response a judge's score from 0 to 1. Votes are counted for each step.

    Each step ends with `separator`. With the separator "sentences", each sentence is a step. The steps include the
    response's reasoning only if `reasoning` is set. `total` is "mean" or "min", and a response with no steps gets 0.
    """
    voting = Voting(votes, majority, temperature=own_temperature(temperature), max_new_tokens=max_new_tokens)
    judge = JudgeCall(model, models, form_of(form), voting, trainer_state, log_metric, log_extra)
    replies = _last_replies(prompts, completions, columns, reasoning)
    steps = [split_steps(text, separator) for _, text in replies]
    judged = _part_scores(
        judge, columns, [[(prompt, own)] if own else [] for (prompt, _), own in zip(replies, steps, strict=True)]
    )
    return [
        Parts.of_steps(text, scores, separator, _TOTALS[total](scores or [0.0])) if isinstance(scores, list) else scores
        for (_, text), scores in zip(replies, judged, strict=True)
    ]


@_judging("response", "step")
def turn_judge(
    prompts: Sequence[Text],
    transcript: Sequence[Sequence[Row] | None],
    models: Judges,
    trainer_state: TrainerState | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    form: FormLike = turn_form,
    model: str = "judge",
    last: bool = True,
    total: str = "mean",
    votes: int = 1,
    majority: bool = False,
    temperature: float | None = None,
    max_new_tokens: int = 512,
    **columns: Sequence[object],
) -> list[_Result]:
    """Gives each turn of an episode a judge's score from 0 to 1. The judge sees no reasoning.

    A `score_form` asks once for each turn, and shows the conversation up to that reply, so the judge cannot see how the
    episode ended. A `step_form` asks once for the episode, and shows each reply with what the environment answered.
    Without `last`, the last turn is not judged. The `total` is as for `step_judge`.
    """
    form = form_of(form)
    voting = Voting(votes, majority, temperature=own_temperature(temperature), max_new_tokens=max_new_tokens)
    columns[TRANSCRIPT] = transcript
    judge = JudgeCall(model, models, form, voting, trainer_state, log_metric, log_extra)
    asked: list[list[tuple[Text, Sequence[str]]]] = []
    for prompt, messages in zip(prompts, transcript, strict=True):
        turns = _turns(prompt, messages or ())[: None if last else -1]
        if form.unit == "step" and turns:
            asked.append([(turns[0][0], [answer + seen for _, answer, seen in turns])])
        else:
            asked.append([(before, [answer]) for before, answer, _ in turns])
    return [
        Parts.of_turns(scores, _TOTALS[total](scores or [0.0])) if isinstance(scores, list) else scores
        for scores in _part_scores(judge, columns, asked)
    ]
