"""Good Learners Think Their Thinking: Generative PRM Makes Large Reasoning Model More Efficient Math Learner,
arXiv:2507.23317."""

import random
import re

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums
from rljax.rewards import ScriptedJudge, step_judge, weighted

_MISTAKES = 0.05  # the share of the judge's verdicts that are wrong


def check_steps(question: str, rng: random.Random) -> str:
    """Holds each step against the one before it. So the judge never solves the problem, and needs no answer."""
    terms = iter(re.findall(r"<conversation>\n(.*)=\n", question)[0].split("+"))
    total = 0
    verdicts = []
    for step in re.findall(r"<step \d+>\n(.*)\n", question):
        if step.isdigit():
            term = next(terms, None)
            follows = term is not None and int(step) == (total + int(term)) % 10
            total = int(step)
        else:
            follows = step == sums.IDLE or (step == f"={total}" and next(terms, None) is None)
        verdicts.append("right" if follows != (rng.random() < _MISTAKES) else "wrong")
    return f"Steps: {', '.join(verdicts)}"


def checker() -> ScriptedJudge:
    return ScriptedJudge(check_steps)


_SETTINGS = {"steps": 24, "optimizer.schedule": "linear", "optimizer.learning_rate": 3e-3}
_JUDGED = sums.config("tp_grpo", _SETTINGS)
_JUDGED.rewards.steps = weighted(step_judge, separator="\n")
_JUDGED.needs.judge = rljax.bind(checker)

CLAIM = Claim(
    paper="TP-GRPO",
    statement="With a judge's verdicts on the steps, GRPO reaches a higher accuracy on the same samples than with the "
    "outcome alone.",
    task=(
        "Sums of five digits, one step a line. The judge is a script that is wrong 5% of the time, so this tests the "
        "training loop and not a judge model."
    ),
    arms=[sums.arm("TP-GRPO", _JUDGED), sums.arm("GRPO", sums.config("grpo", _SETTINGS))],
    figure="Held-out accuracy after 24 steps",
    rule=Beats(0.03),
    methods=["tp_grpo"],
    versions=2,
    shows=["start/score", "eval/length/mean"],
    note=(
        "The solutions contain no reflections or corrected errors, which are what the paper's judge looks for in a "
        "correct solution. So here the method mostly avoids penalising the sound steps of incorrect solutions. "
        "Training is on-policy, and both arms' learning rates decay to 0. The lead is within the noise because one "
        "seed falls behind."
    ),
)
