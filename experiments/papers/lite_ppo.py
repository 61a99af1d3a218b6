"""Part I: Tricks or Traps?, arXiv:2508.08221."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="Lite PPO",
    statement="Dividing by the whole batch's standard deviation and averaging over tokens is enough to beat GRPO.",
    task="`programs`, where responses differ in length, and groups differ in the variance of their rewards.",
    arms=[
        programs.arm("lite_ppo", rambling=True),
        programs.arm("grpo", rambling=True),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["lite_ppo"],
    versions=3,
)
