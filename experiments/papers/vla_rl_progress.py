"""VLA-RL, arXiv:2505.18719: its comparison with PPO on the sparse reward."""

import dataclasses

from rljax.claims import Arm, Beats
from rljax.experiments.papers import vla_rl
from rljax.experiments.papers.tasks import point_maze

SPARSE = Arm("PPO on the sparse reward", vla_rl.ppo(point_maze.Maze), uses={"init_from": vla_rl.START})

CLAIM = dataclasses.replace(
    vla_rl.CLAIM,
    statement="A learned progress reward, a curriculum and a critic warm-up make PPO solve more tasks.",
    arms=[vla_rl.VLA_RL, SPARSE],
    rule=Beats(0.05),
    note=(
        "A regression on pixels stands in for the vision model that scores progress. It rewards fetching the key, "
        "which the cloned policy already does in most episodes. The critic's warm-up takes 3 of the 32 steps."
    ),
)
