"""Pass@k Training, arXiv:2508.10751."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SETTINGS = programs.TWO_GUESSES | {"eval.samples": 32}  # for a steadier estimate of pass@8

CLAIM = Claim(
    paper="Pass@k Training",
    statement=(
        "Rewarding any set of k responses that contains a correct one keeps the policy exploring, and beats GRPO at "
        "pass@k."
    ),
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("pass_at_k", _SETTINGS | {"recipe.derive.advantages.k": 4}),
        programs.arm("grpo", _SETTINGS),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["pass_at_k"],
    versions=6,
    shows=["eval/pass@1"],
)
