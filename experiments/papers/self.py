"""The Reasoning Boundary Paradox."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SETTINGS = programs.TWO_GUESSES | {"optimizer.schedule": "constant"}  # the budget, and no count of steps, ends a run

CLAIM = Claim(
    paper="SELF",
    statement=(
        "Training only on the prompts that greedy decoding fails keeps easy ones from crowding out the rest, and "
        "raises pass@k."
    ),
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("self", _SETTINGS, tokens=3 * programs.TOKENS),
        programs.arm("grpo", _SETTINGS, tokens=3 * programs.TOKENS),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["self"],
    versions=5,
    shows=["eval/pass@1"],
    note="The greedy responses count against the budget.",
)
