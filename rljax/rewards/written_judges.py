"""The reward that a judge gives in writing."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image

from rljax import marks
from rljax.config import bind
from rljax.data.json_rows import Row
from rljax.data.values import Text
from rljax.errors import require
from rljax.rewards._judge_call import JudgeCall, Judges, LogExtra, LogMetric, check_shown, own_temperature
from rljax.rewards._model_rewards import named
from rljax.rewards.judge_forms import Case, Form, FormLike, form_of, require_recordable, score_form
from rljax.rewards.judges import HARMLESS, mean_outcome
from rljax.rewards.quoting import judged_text
from rljax.rewards.scorer import TrainerState
from rljax.rewards.voting import Judgement, Voting, two_verdicts

_Ask = Callable[[Sequence[Case]], list[Judgement]]
_SCORE_FORM = bind(score_form)
_VOTING = [field.name for field in dataclasses.fields(Voting)]


def _check(*, form: FormLike, against: str, most: int, **settings: object) -> None:
    require_recordable(form)
    form = form_of(form)
    voting = Voting(**{name: settings[name] for name in _VOTING})  # type: ignore[arg-type]
    if voting.by_odds:
        two_verdicts(form)
    require(
        form.unit not in ("step", "span"),
        f"written_judge scores whole responses, but this form scores each {form.unit}. Use rewards.{form.unit}_judge.",
    )
    require(form.compares or not against, "`against` needs a form that compares: pair_form or list_form.")
    require(most >= 2, f"A judge must be shown at least 2 responses in a list, and `most` is {most}.")


def _check_rows(rows: Sequence[Row], *, form: FormLike, against: str, **settings: object) -> None:
    check_shown(form_of(form).columns | {against} - {""}, rows, {"against", *settings})


def _check_evaluation(name: str, *, form: FormLike, against: str, **_: object) -> None:
    require(
        against or form_of(form).unit != "pair",
        f"The reward {name!r} compares a group's responses with each other, so its mean is always a half, and it "
        f"cannot evaluate. Set rewards.{name}.against to a column of responses to compare with, or name another "
        "reward in eval.reward.",
    )


@marks.checked_by(_check)
@marks.checks_evaluation(_check_evaluation)
@marks.checks_rows(_check_rows)
@marks.shows_prompts_to("model", "meta_model")
def written_judge(
    prompts: Sequence[Text],
    completions: Sequence[Text | PIL.Image.Image],
    models: Judges,
    group_size: int = 1,
    trainer_state: TrainerState | None = None,
    log_metric: LogMetric | None = None,
    log_extra: LogExtra | None = None,
    *,
    form: FormLike = _SCORE_FORM,
    model: str = "judge",
    meta_model: str = "",
    against: str = "",
    most: int = 8,
    votes: int = 1,
    majority: bool = False,
    both_orders: bool = True,
    temperature: float | None = None,
    max_new_tokens: int = 512,
    by_odds: bool = False,
    **columns: Sequence[object],
) -> list[float | Exception | None]:
    """Returns a score from 0 to 1 for each response, parsed from a judge's written verdict. See docs/judges.md.

    `form` makes the judge's prompt and the parser of its verdict, and `model` names the judge in `config.needs`. A
    `score_form` shows the judge one response at a time. A `pair_form` shows every pair of responses in a group. A
    `list_form` shows the whole group, split into lists of at most `most` responses. With `against`, a pair or list form
    instead compares each response with the text in that column. `meta_model` names a reward model that keeps the better
    half of the votes. `Voting` describes the other settings.

    A row that lacks a column of the template gets None. If a verdict cannot be parsed, the response counts as failed.
    """
    form = form_of(form)
    meta = named(models, meta_model) if meta_model else None
    voting = Voting(votes, majority, both_orders, own_temperature(temperature), max_new_tokens, by_odds)
    judge = JudgeCall(model, models, form, voting, trainer_state, log_metric, log_extra)
    ask = functools.partial(judge.ask, meta=meta)  # type: ignore[arg-type]
    texts = list(map(judged_text, completions))
    rows = judge.rows(columns, len(texts), also=against)

    lineups = [
        lineup for lineup in _lineups(form, len(texts), group_size, against, most) if not form.lacks(rows[lineup[0]])
    ]
    cases = [Case(prompts[lineup[0]], [texts[i] for i in lineup], rows[lineup[0]]) for lineup in lineups]
    if against:
        rivals = [judged_text(case.columns.get(against)) for case in cases]  # type: ignore[arg-type]
        lineups = list(itertools.compress(lineups, rivals))
        beside = zip(cases, rivals, strict=True)
        cases = [dataclasses.replace(case, texts=[*case.texts, rival]) for case, rival in beside if rival]
    judgements = ask(cases)

    written = {i: judgement.text for lineup, judgement in zip(lineups, judgements, strict=True) for i in lineup}
    judge.log_replies([written.get(i) for i in range(len(texts))])
    outcomes = _outcomes(ask, lineups, cases, judgements)
    return [mean_outcome(outcomes.get(i, [])) for i in range(len(texts))]


def _lineups(form: Form, count: int, group_size: int, against: str, most: int) -> list[tuple[int, ...]]:
    """Returns the lineups: each has the indices of responses that the judge is shown together."""
    if against or not form.compares:
        return [(i,) for i in range(count)]
    lineups: list[tuple[int, ...]] = []
    for first in range(0, count, group_size):
        group = range(first, first + group_size)
        if form.unit == "pair":
            lineups += itertools.combinations(group, 2)
        else:
            lineups += [tuple(part.tolist()) for part in np.array_split(group, -(-group_size // most))]
    return lineups


def _outcomes(
    ask: _Ask, lineups: Sequence[tuple[int, ...]], cases: Sequence[Case], judgements: Sequence[Judgement]
) -> dict[int, list[float | Exception]]:
    """Returns each response's score in each of its lineups, or why it has none.

    A poor response must not pull the others down by making their verdict unreadable. So each response of that lineup
    is shown beside a harmless text. Those that are unreadable even there have failed, and the rest are judged without
    them.
    """
    suspects = {}
    for lineup, case, judgement in zip(lineups, cases, judgements, strict=True):
        if len(lineup) > 1 and isinstance(judgement.scores, ValueError):
            for i, text in zip(lineup, case.texts, strict=True):
                suspects[i] = dataclasses.replace(case, texts=[text, HARMLESS])
    alone = dict(zip(suspects, ask(list(suspects.values())), strict=True))
    culprits = {i: found.scores for i, found in alone.items() if isinstance(found.scores, ValueError)}

    settled = []
    again = {}
    for lineup, case, judgement in zip(lineups, cases, judgements, strict=True):
        rest = [place for place, i in enumerate(lineup) if i not in culprits]
        if len(rest) == len(lineup) or not isinstance(judgement.scores, ValueError):
            settled.append((lineup, judgement))
        elif len(rest) == 1:
            settled.append(((lineup[rest[0]],), alone[lineup[rest[0]]]))
        elif rest:
            again[tuple(lineup[place] for place in rest)] = case.in_order(rest)
    settled += zip(again, ask(list(again.values())), strict=True)

    outcomes: dict[int, list[float | Exception]] = {}
    for lineup, judgement in settled:
        for place, i in enumerate(lineup):
            scores = judgement.scores
            outcomes.setdefault(i, []).append(scores if isinstance(scores, Exception) else float(scores[place]))
    return outcomes | {i: [error] for i, error in culprits.items()}
