"""Maximum Likelihood Reinforcement Learning, arXiv:2602.02710."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SETTINGS = programs.TWO_GUESSES | {"eval.samples": 32}  # for a steadier estimate of pass@8

CLAIM = Claim(
    paper="MaxRL",
    statement="Dividing advantages by the success rate puts more weight on hard prompts, and beats GRPO at pass@k.",
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("max_rl", _SETTINGS),
        programs.arm("grpo", _SETTINGS),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["max_rl"],
    versions=6,
    shows=["eval/pass@1"],
)
