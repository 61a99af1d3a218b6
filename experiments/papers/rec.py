"""Group-Relative REINFORCE Is Secretly an Off-Policy Algorithm."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

_LONGER = programs.MUCH_REUSE | {"steps": programs.STEPS, "optimizer.schedule": "linear"}

CLAIM = Claim(
    paper="REC",
    statement=(
        "Off-policy, what matters in GRPO is the clip and not the importance weight, which can be dropped at no cost."
    ),
    task="`programs`, with 16 updates on each batch, so that the importance weights differ from 1.",
    arms=[
        programs.arm("rec", _LONGER),
        programs.arm("grpo", _LONGER),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["rec"],
    versions=4,
)
