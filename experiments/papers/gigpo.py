"""Group-in-Group Policy Optimization for LLM Agent Training, arXiv:2505.10978."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

NO_KL = rooms.SHORT | {"recipe.losses.kl.coef": 0.0}  # the penalty would hold both arms to a random walk

CLAIM = Claim(
    paper="GiGPO",
    statement=(
        "Comparing the turns that a group takes from the same state solves more tasks than GRPO, with the same number "
        "of episodes."
    ),
    task=f"{rooms.TASK} A group's episodes meet in the same rooms.",
    arms=[
        rooms.arm("GiGPO", "gigpo", NO_KL),
        rooms.arm("GRPO", "gigpo", NO_KL | {"recipe.derive.advantages.weight": 0.0}),
    ],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    versions=3,
    methods=["gigpo"],
    note="The baseline is the same recipe without the turn-level advantage, so both arms use a token mean.",
)
