"""Reinforcement Learning for Long-Horizon Interactive LLM Agents, arXiv:2502.01600."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

CLAIM = Claim(
    paper="LOOP",
    statement=(
        "Reusing each batch under PPO's clip, with a leave-one-out baseline and no critic, solves more tasks than RLOO "
        "with the same number of episodes."
    ),
    task=f"{rooms.TASK} There are few episodes, so learning more from each one helps.",
    arms=[
        rooms.arm("LOOP", "loop", rooms.SHORT | {"optimizer.learning_rate": 3e-3}),
        rooms.arm("RLOO", "rloo", rooms.SHORT | {"recipe.derive.rewards.beta": 0.0}),
    ],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    versions=2,
    methods=["loop"],
    note=(
        "LOOP makes eight updates a batch and RLOO makes one, because that reuse is the method. Neither has a KL "
        "penalty. The published score on AppWorld is not reproduced."
    ),
)
