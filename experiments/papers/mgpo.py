"""Tiny Model, Big Logic (VibeThinker-1.5B)."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="VibeThinker (MGPO)",
    statement="Putting most weight on the prompts that are solved half of the time beats GRPO.",
    task="`programs`, whose problems run from easy to nearly hopeless.",
    arms=[
        programs.arm("mgpo"),
        programs.arm("grpo"),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["mgpo"],
    versions=3,
    note=(
        "Only the report's RL stage is tested, and its benchmark scores are not reproduced. Both arms vary by far more "
        "than the margin from seed to seed."
    ),
)
