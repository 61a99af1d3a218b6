"""Asking a judge to write about some cases, several times and in both orders, and counting its votes."""

import dataclasses
import json
import math
import random
import zlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import scipy.special

from rljax.chat import read_text
from rljax.data.values import Text, as_chat, last_text
from rljax.errors import Unavailable, UsageError, require
from rljax.rewards import verdicts
from rljax.rewards._model_rewards import LocalModel
from rljax.rewards.endpoint import Endpoint
from rljax.rewards.judge_forms import Case, Form, FormLike, form_of
from rljax.rewards.judges import log_odds


class WritingJudge(Protocol):
    """A `learners.Reader`, an endpoint from `rewards.judge`, or a `ScriptedJudge`."""

    def write(
        self, chats: Sequence[Text], *, samples: int, max_new_tokens: int, temperature: float, seed: int
    ) -> list[list[str | Exception]]:
        """Returns `samples` finished replies to each chat, without their reasoning, or for each why there is none."""


@dataclasses.dataclass(frozen=True)
class ScriptedJudge:
    """A stand-in for a judge in `config.needs`, to test a loop: `script(question, rng)` returns its reply."""

    script: Callable[[str, random.Random], str]

    def write(
        self, chats: Sequence[Text], *, samples: int, max_new_tokens: int, temperature: float, seed: int
    ) -> list[list[str | Exception]]:
        rng = random.Random(seed)
        return [[read_text(self.script(last_text(chat), rng)).answer for _ in range(samples)] for chat in chats]


@dataclasses.dataclass(frozen=True)
class Ballot:
    """One reply of a judge."""

    order: tuple[int, ...]  # the places in the case of the texts, as the judge saw them
    reply: str
    scores: np.ndarray | Exception  # in the case's own order; or why there are none
    merit: float | None = None  # a meta reward model's score of the reply


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A judge's verdict on one `Case`. K is the number of the case's texts, or for spans, of its characters."""

    scores: np.ndarray | Exception  # [K]; or a ValueError if unreadable, or `Unavailable` if the judge was
    ballots: Sequence[Ballot]  # vote by vote; each has two if both orders were shown

    @property
    def text(self) -> str:
        """The judge's first reply."""
        return self.ballots[0].reply


@dataclasses.dataclass(frozen=True)
class Voting:
    """How often and in which way a judge is asked about each case.

    Attributes:
      votes: how many times the judge is asked. A case gets scores only if at least half of its votes can be parsed.
      majority: gives each text its most common score, or the mean of the scores that tie. Otherwise votes are averaged.
      both_orders: for a form that compares responses, each vote asks twice, with the responses in reverse order the
        second time. The vote counts only if both replies can be parsed. The order also rotates from vote to vote.
      temperature: by default 0 for one vote, and 1 for several.
      max_new_tokens: the limit on the judge's reply. A truncated reply counts as unreadable.
      by_odds: scores by the judge's probabilities of two verdicts, and not by a sampled one. A local judge then writes
        no reasoning before its verdict. An endpoint uses its own `max_tokens`.
    """

    votes: int = 1
    majority: bool = False
    both_orders: bool = True
    temperature: float | None = None
    max_new_tokens: int = 512
    by_odds: bool = False

    def __post_init__(self) -> None:
        require(self.votes >= 1, f"A judge's votes must be at least 1, not {self.votes}.")
        require(self.max_new_tokens >= 1, f"A judge's max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require((self.temperature or 0) >= 0, f"A judge's temperature must be 0 or more, not {self.temperature}.")
        require(
            self.votes == 1 or not self.by_odds, "A judge's odds are the same each time, so by_odds takes one vote."
        )

    def orders(self, form: Form, count: int) -> list[list[tuple[int, ...]]]:
        """Returns for each vote the orders in which `count` texts are shown."""
        given = tuple(range(count))
        if not form.compares or count == 1:
            return [[given]] * self.votes
        rotations = [given[vote % count :] + given[: vote % count] for vote in range(self.votes)]
        return [[order, order[::-1]] if self.both_orders else [order] for order in rotations]


def judge_cases(
    judge: WritingJudge,
    form: FormLike,
    cases: Sequence[Case],
    voting: Voting | None = None,
    seed: int = 0,
    meta: LocalModel | None = None,
) -> list[Judgement]:
    """Has a judge score each case. Its random numbers depend only on the questions and the `seed`, such as the step.

    `meta` is a reward model that scores each of the judge's replies to its question. Only the better half of a case's
    readable votes then count, as in SPCT (Liu et al. 2025, arXiv:2504.02495).
    """
    form = form_of(form)
    voting = voting or Voting()
    if not cases:
        return []
    plans = [voting.orders(form, len(case.texts)) for case in cases]
    wanted = [(index, order) for index, plan in enumerate(plans) for vote in plan for order in vote]
    ask = _ballots_by_odds if voting.by_odds else _written_ballots
    requests = [(cases[index], order) for index, order in wanted]
    ballots = ask(judge, form, requests, voting, seed)
    if meta is not None:
        questions = [form.question(case.in_order(order)) for case, order in requests]
        merits = np.nan_to_num(meta.scores(questions, [ballot.reply for ballot in ballots], ()), nan=-np.inf)
        ballots = [
            dataclasses.replace(ballot, merit=merit) for ballot, merit in zip(ballots, merits.tolist(), strict=True)
        ]
    remaining = iter(ballots)
    return [_counted([[next(remaining) for _ in vote] for vote in plan], voting.majority) for plan in plans]


_Request = tuple[Case, tuple[int, ...]]


def _written_ballots(
    judge: WritingJudge, form: Form, requests: Sequence[_Request], voting: Voting, seed: int
) -> list[Ballot]:
    require(
        hasattr(judge, "write"),
        f"A {type(judge).__name__} cannot be a judge that writes, since it has no method `write`.",
    )
    # The votes on one question share its computation, if every question has as many.
    places: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for place, (case, order) in enumerate(requests):
        places.setdefault((id(case), order), []).append(place)
    groups = list(places.values())
    if len(set(map(len, groups))) > 1:
        groups = [[place] for place in range(len(requests))]
    questions = [form.question(case.in_order(order)) for case, order in (requests[group[0]] for group in groups)]
    replies = judge.write(
        questions,
        samples=len(groups[0]),
        max_new_tokens=voting.max_new_tokens,
        temperature=float(voting.votes > 1 if voting.temperature is None else voting.temperature),
        seed=zlib.crc32(json.dumps([seed, questions]).encode()) >> 2,
    )
    ballots = {}
    for group, own in zip(groups, replies, strict=True):
        for place, reply in zip(group, own, strict=True):
            ballots[place] = _ballot(form, *requests[place], reply)
    return [ballots[place] for place in range(len(requests))]


def _ballot(form: Form, case: Case, order: tuple[int, ...], reply: str | Exception) -> Ballot:
    if isinstance(reply, Exception):
        return Ballot(order, "", reply)
    try:
        scores = form.read(reply, case.in_order(order).texts)
    except ValueError as error:
        return Ballot(order, reply, ValueError(f"The judge gave no readable verdict: {error}"))
    return Ballot(order, reply, scores[np.argsort(order)] if form.compares else scores)


def two_verdicts(form: Form) -> tuple[str, str]:
    """Returns the word by which a form's first text scores 1, and that by which it scores 0. It must have no other."""
    parser = form.parser
    if isinstance(parser, verdicts.Winner) and not parser.tie:
        return parser.names[0], parser.names[1]
    if isinstance(parser, verdicts.Grades) and form.unit == "response" and len(parser.words) == 2:
        return parser.words[1], parser.words[0]
    raise UsageError("by_odds needs a form with two verdicts: pair_form with no tie, or score_form with two words.")


def _ballots_by_odds(
    judge: WritingJudge, form: Form, requests: Sequence[_Request], voting: Voting, seed: int
) -> list[Ballot]:
    require(
        hasattr(judge, "choose"),
        f"A {type(judge).__name__} has no odds to read: by_odds needs a local model or an endpoint.",
    )
    first, second = two_verdicts(form)
    questions = [form.question(case.in_order(order)) for case, order in requests]
    if isinstance(judge, Endpoint):
        questions = [as_chat(question, "user") for question in questions]
    else:
        first = f"{form.label} {first}".strip()
        second = f"{form.label} {second}".strip()
    ballots = []
    for (_, order), odds in zip(requests, log_odds(judge, questions, first, second), strict=True):  # type: ignore[arg-type]
        if isinstance(odds, Exception):
            ballots.append(Ballot(order, "", odds))
            continue
        chances = scipy.special.expit([odds, -odds])
        ballots.append(Ballot(order, first if odds > 0 else second, chances[np.argsort(order)]))
    return ballots


def _counted(votes: list[list[Ballot]], majority: bool) -> Judgement:
    """A vote that met an outage is not held against the case, since that says nothing of its texts."""
    ballots = [ballot for vote in votes for ballot in vote]
    readable = []
    unreadable = []
    for vote in votes:
        errors = [ballot.scores for ballot in vote if isinstance(ballot.scores, Exception)]
        faults = [error for error in errors if not isinstance(error, Unavailable)]
        if faults:
            unreadable.append(faults[0])
        elif not errors:
            readable.append(vote)
    if len(unreadable) > len(readable):
        return Judgement(unreadable[0], ballots)
    if not readable:
        return Judgement(next(ballot.scores for ballot in ballots if isinstance(ballot.scores, Exception)), ballots)
    if ballots[0].merit is not None:
        readable.sort(key=lambda vote: -sum(ballot.merit or 0 for ballot in vote))
        readable = readable[: math.ceil(len(readable) / 2)]
    scores = np.array([ballot.scores for vote in readable for ballot in vote])
    return Judgement(commonest(scores) if majority else scores.mean(0), ballots)


def commonest(scores: np.ndarray) -> np.ndarray:
    """Returns the commonest value [K] of each column of `scores` [votes, K], or the mean of those that tie."""
    agreeing = (scores[:, None] == scores[None]).sum(0)
    return scores.mean(0, where=agreeing == agreeing.max(0))
