"""Back to Basics, arXiv:2402.14740."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="RLOO",
    statement="Starting from a fine-tuned model, REINFORCE with a leave-one-out baseline beats PPO.",
    task="`programs`, with one reward for a whole response. PPO's critic starts untrained.",
    arms=[
        programs.arm("rloo"),
        programs.arm("ppo", programs.ONE_UPDATE),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["rloo"],
    versions=3,
    note="Both arms take one update a batch.",
)
