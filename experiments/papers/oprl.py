"""Online Process Reward Learning for Agentic Reinforcement Learning, arXiv:2509.19199."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

CLAIM = Claim(
    paper="OPRL",
    statement=(
        "Turn-level rewards from a second model, which trains by DPO on the policy's episodes, solve more tasks than "
        "the outcome's advantage alone."
    ),
    task=f"{rooms.TASK} The outcome does not say which moves helped.",
    arms=[rooms.arm("OPRL", "oprl", rooms.SHORT), rooms.GRPO],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    versions=2,
    methods=["oprl"],
    note=(
        "The second model's rewards do harm: success falls at learning rates at which GRPO still improves. That model "
        "has only 12 batches to learn from."
    ),
)
