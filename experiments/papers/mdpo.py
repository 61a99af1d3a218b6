"""Mirror Descent Policy Optimization, arXiv:2005.09814."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

_DECAY = {"optimizer.schedule": "linear"}

CLAIM = Claim(
    paper="MDPO",
    statement="Several updates under a KL penalty to the old policy do at least as well as PPO's clip.",
    task="`programs`, with five updates on each whole batch, so the policy needs a trust region.",
    arms=[
        programs.arm("mdpo", _DECAY),
        programs.arm("ppo", _DECAY | {"recipe.epochs": 5, "recipe.minibatches": 1}),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["mdpo"],
    versions=4,
    note="The paper's tasks are continuous control. Both arms learn, and vary by more than the margin from seed to "
    "seed.",
)
