"""Is Independent Learning All You Need in the StarCraft Multi-Agent Challenge?, arXiv:2011.09533."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import games

CLAIM = Claim(
    paper="IPPO",
    statement="PPO whose critics see only each player's own observation does as well as PPO with a centralised critic.",
    task=games.SPREAD_TASK,
    arms=[games.IPPO, games.MAPPO],
    figure=games.SPREAD_FIGURE,
    rule=Matches(1.0, learns=-23.0),
    methods=["control:ippo"],
    note=(
        "The paper uses StarCraft. Here an observation lacks only the other players' velocities, so the global state "
        "adds little."
    ),
)
