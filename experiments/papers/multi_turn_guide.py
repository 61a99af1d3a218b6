"""A Practitioner's Guide to Multi-turn Agentic Reinforcement Learning."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

DENSE = rooms.arm("PPO, dense rewards", "ppo", rooms.DISCOUNTED | {"env.make.progress_reward": 0.25})

CLAIM = Claim(
    paper="Multi-turn RL guide",
    statement="Dense rewards for each turn make PPO learn a multi-turn task faster than a single final reward does.",
    task=(
        f"{rooms.TASK} With dense rewards, a move towards the exit also gets 0.25, and a move away from it gets -0.25."
    ),
    arms=[DENSE, rooms.PPO],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    note=(
        "This is one of the study's findings. Its findings on harder environments and on the amount of SFT are not "
        "tested."
    ),
)
