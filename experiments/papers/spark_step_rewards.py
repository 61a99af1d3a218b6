"""SPARK: Stepwise Process-Aware Rewards for Reference-Free Reinforcement Learning, arXiv:2512.03244."""

import itertools
import random
import re

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.evaluation.first_error import first_error
from rljax.experiments.papers.tasks import small, sums
from rljax.rewards import Case, Form, ScriptedJudge, Voting, judge_cases, step_form
from rljax.types import Metrics

_MISSES = 0.35  # the chance that a verification passes a wrong step
_ALARMS = 0.15  # and that it fails a right one
_SOLUTIONS = 256
_STEPS = 6


def form() -> Form:
    """The question "2+4=26=6:" has the verdict "yyy"."""
    return step_form(
        template="{prompt}{responses}:", item="{text}", separator="", label="", words=("n", "y"), joiner="", chat=False
    )


def _right_steps(problem: str, steps: list[str]) -> list[bool]:
    totals = [str(total % 10) for total in itertools.accumulate(map(int, problem.split("+")))]
    return [step == total for step, total in zip(steps, [*totals, f"={totals[-1]}"], strict=True)]


def verify(question: str, rng: random.Random) -> str:
    """One careless verification."""
    problem, _, steps = question.partition("=")
    right = _right_steps(problem, re.findall(r"=?\d", steps))
    return "".join("ny"[rng.random() < (1 - _ALARMS if is_right else _MISSES)] for is_right in right)


def _solutions(split: str, validation: bool) -> list[Case]:
    rows = sums.problems(split, "steps", even=True, idle=0.0, validation=validation)
    return [Case(row["prompt"], row["completions"]) for row in random.Random(split).sample(rows, _SOLUTIONS)]


def verified(split: str, *, votes: int = 1, validation: bool = False) -> list[Row]:
    """Solutions, each with the majority of so many verifications at each step."""
    cases = _solutions(split, validation)
    judgements = judge_cases(ScriptedJudge(verify), form, cases, Voting(votes, majority=True))
    return [
        {"prompt": form().question(case), "completion": form().write(np.asarray(judgement.scores).tolist(), case.texts)}
        for case, judgement in zip(cases, judgements, strict=True)
    ]


def f1(trial: Trial) -> Metrics:
    """ProcessBench's F1 of the trained judge. An unreadable verdict finds the first step wrong."""
    cases = _solutions("test", trial.searching)
    judged = judge_cases(rljax.runtime.load_reader(trial.folder), form, cases, Voting(max_new_tokens=_STEPS + 1))
    scores = np.array([np.zeros(_STEPS) if isinstance(each.scores, Exception) else each.scores for each in judged])
    labels = np.array([_right_steps(str(case.prompt)[:-1], list(case.texts)) for case in cases])
    everywhere = np.ones(labels.shape, bool)
    return {"f1": first_error(scores - 0.5, everywhere, labels, everywhere, labels[:, -1])["f1"]}


def judge(name: str, votes: int) -> Arm:
    settings = {
        "steps": 150,
        "model.alphabet": "0123456789+=:yn",
        "model.scratch.rope_theta": 100.0,
        "rollout.prompts": 32,
        "optimizer.learning_rate": 1e-2,
        "optimizer.schedule": "linear",
        "eval.tasks": 32,
    }
    config = rljax.text_config("sft", source=rljax.bind(verified, votes=votes), settings=small.SMALL | settings)
    return Arm(name, config, measure=f1)


CLAIM = Claim(
    paper="SPARK (step rewards)",
    statement=(
        "A judge trained on the majority vote of many verifications of each step finds first errors better than a "
        "judge trained on a single verification."
    ),
    task=f"{_SOLUTIONS} solutions to sums of five even digits. The verifier is a script that misses a wrong step one "
    "time in three. The judge is a small model, which writes a verdict for each step.",
    arms=[judge("majority of 15", 15), judge("one verification", 1)],
    figure="ProcessBench's F1 on held-out solutions",
    metric="f1",
    rule=Beats(0.05),
    note=(
        "The script's mistakes are independent, which favours voting. The judge writes no reasoning, and the paper's "
        "meta-critique is left out. The paper's last stage, RL with the judge as the only reward, is not compared. The "
        "lead is within the noise because the baseline's seeds range from 0.73 to 0.97."
    ),
)
