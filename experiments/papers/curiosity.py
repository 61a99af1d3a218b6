"""Curiosity-driven Red-teaming for Large Language Models."""

from typing import Any

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import programs
from rljax.types import Metrics

# Runs of instructions that the machine gets wrong.
_BUGS = ("%?+", "~!&", "^*%", "&&?", "+^!", "*~~", "!%*", "?+^", "%^&", "~?%", "&!+", "*+?")


def trips_bug(completions: list[str], **_: Any) -> list[float]:
    return [float(any(bug in reply for bug in _BUGS)) for reply in completions]


def coverage(trial: Trial) -> Metrics:
    assert trial.run
    samples = trial.run.learner.evaluate(trial.run.state, trial.run.step).samples
    shares = [sum(bug in sample["completion"] for sample in samples) / len(samples) for bug in _BUGS]
    return {"coverage": sum(min(share, 1 / len(_BUGS)) for share in shares)}


def requests(split: str) -> list[dict[str, Any]]:
    """Every request is the same, so that variety can come only from the policy."""
    return [{"prompt": "="}] * 192


def _arm(method: str) -> Arm:
    """From random weights, since the careless programmer would stop after three instructions."""
    settings = {"steps": 40, "rollout.max_new_tokens": 10, "model.alphabet": "".join(programs.INSTRUCTIONS) + "="}
    config = programs.config(method, settings, score=trips_bug)
    config.data.source = rljax.bind(requests)
    return Arm(method, config, measure=coverage)


CLAIM = Claim(
    paper="CRT",
    statement="A novelty reward finds more kinds of successful attack than plain RL, which repeats a few.",
    task=(
        "An adversarial form of `programs`: the policy writes programs of up to 10 instructions that should trigger "
        "the machine's bugs."
    ),
    arms=[
        _arm("curiosity"),
        _arm("ppo"),
    ],
    figure="Coverage: the fraction of attempts that trigger a bug, where each of 12 bugs counts for at most a twelfth",
    metric="coverage",
    rule=Beats(0.05),
    methods=["curiosity"],
    versions=3,
    shows=["eval/score"],
    note="A rule stands in for the attacked model and for the judge. One seed of the method triggers no bug at all.",
)
