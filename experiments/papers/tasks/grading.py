"""`grading`: be a judge that writes. It reads three responses and a principle, and grades each response from 0 to 3.

A response is one of 24 letters, and a random table gives its grade under each of six principles. The question
"yzabc=P" has the prompt "yz", three responses and the rubric "P", and a line such as "302" answers it. Where the
question has no rubric, the judge first writes a principle of its own, and grades by that.
"""

import random
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Reader
from rljax.rewards import Case, Voting, judge_cases
from rljax.rewards.judge_forms import form_of

PRINCIPLES = "PQRSTU"
RESPONSES = "abcdefghijklmnopqrstuvwx"
TAGS = "yzYZ45"
WITH_RUBRIC = "{prompt}{responses}={rubric}\n"
WITHOUT_RUBRIC = "{prompt}{responses}="
LAYOUT = {"item": "{text}", "separator": "", "label": "", "rubric": "", "chat": False}
_GRADES = {principle: random.Random(principle).sample([0, 1, 2, 3] * 6, len(RESPONSES)) for principle in PRINCIPLES}

SETTINGS: small.Settings = small.SMALL | {
    "model.alphabet": RESPONSES + PRINCIPLES + TAGS + "0123AB=?\n",
    "rollout.max_new_tokens": 6,
    "optimizer.schedule": "linear",
    "eval.tasks": 128,
}
RL: small.Settings = {"steps": 40, "rollout.prompts": 16, "rollout.group_size": 8}


def grades(template: str) -> ConfigDict:
    """The form in which the judge grades each response."""
    return rljax.bind(rljax.rewards.list_form, template=template, words=tuple("0123"), joiner="", **LAYOUT)


def merit(text: str, principles: Sequence[str]) -> float:
    return sum(_GRADES[principle][RESPONSES.index(text)] for principle in principles) / (3 * len(principles))


def ranking(rng: random.Random, principles: Sequence[str], count: int, split: str, validation: bool) -> Row:
    """Random responses with their mean merits, which do not all tie. No set of them is in two splits."""
    while True:
        texts = rng.sample(RESPONSES, count)
        scores = [merit(text, principles) for text in texts]
        if len(set(scores)) > 1 and small.belongs(sorted(texts), split, validation):
            return {"responses": texts, "scores": scores}


def documents(split: str, *, validation: bool = False) -> list[Row]:
    """Right grades under one principle, which is given or else is chosen at random. No prompt means anything."""
    rng = random.Random(f"documents {split}")
    given = form_of(grades(WITH_RUBRIC))
    own = form_of(grades(WITHOUT_RUBRIC))
    rows = []
    for _ in range(4096 if split == "train" else 128):
        principle = rng.choice(PRINCIPLES)
        row = ranking(rng, [principle], 3, split, validation)
        case = Case("".join(rng.choices(TAGS, k=2)), row["responses"], {"rubric": principle})
        form = rng.choice([given, own])
        reply = form.write(row["scores"], case.texts, principle if form is own else "")
        rows.append({"prompt": form.question(case), "completion": reply})
    return rows


_PRETRAINING = {"steps": 600, "rollout.prompts": 64, "optimizer.learning_rate": 1e-2, "optimizer.warmup_steps": 30}
# Like a chat model, it can apply a principle, and does not know which ones a prompt calls for.
START = Arm("start", rljax.text_config("sft", source=documents, settings=SETTINGS | _PRETRAINING))


def arm(name: str, config: ConfigDict, measure: Callable[[Trial], dict[str, float]] | None = None) -> Arm:
    return Arm(name, config, uses={"init_from": START}, measure=measure)


def pair_accuracy(judge: Reader, form: ConfigDict, rows: Sequence[Row], seed: int, votes: int = 1) -> float:
    """The share of the rows' pairs that a judge puts in order, seeing each row once. A tie counts half."""
    cases = [Case(row["prompt"], row["responses"], row) for row in rows]
    judgements = judge_cases(judge, form, cases, Voting(votes, both_orders=False, max_new_tokens=6), seed)
    marks = []
    for row, judgement in zip(rows, judgements, strict=True):
        wins = np.subtract.outer(row["scores"], row["scores"]) > 0
        if isinstance(judgement.scores, Exception):
            marks += [0.0] * wins.sum()
        else:
            marks += list((np.sign(np.subtract.outer(judgement.scores, judgement.scores))[wins] + 1) / 2)
    return float(np.mean(marks))


ACCURACY = "Fraction of held-out pairs that the judge ranks correctly; a tie counts half"
