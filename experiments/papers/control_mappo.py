"""The Surprising Effectiveness of PPO in Cooperative, Multi-Agent Games, arXiv:2103.01955."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import games

CLAIM = Claim(
    paper="MAPPO",
    statement=(
        "In a cooperative game, PPO with a centralised critic does as well as off-policy QMIX in the same number of "
        "steps."
    ),
    task=games.SPREAD_TASK,
    arms=[games.MAPPO, games.QMIX],
    figure=games.SPREAD_FIGURE,
    rule=Matches(1.0, learns=-23.0),
    methods=["control:mappo"],
    note="Neither arm is recurrent. The paper trains for millions of steps.",
)
