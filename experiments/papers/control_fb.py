"""Does Zero-Shot Reinforcement Learning Exist?, arXiv:2209.14935."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import control, goals, routes

BROAD = goals.Corridor("...../####./.....", stride=1.0, recorded_steps=8, test_steps=16, rounds=400, noise=1.0)
SHARED = control.agent(gamma=0.9, polyak=0.05, batch=64) | {"optimizer.learning_rate": 3e-3}

CLAIM = Claim(
    paper="Forward-backward representations",
    statement=(
        "Given data that cover all actions, one policy for all rewards does nearly as well on a task as an offline "
        "method trained for that task."
    ),
    task=(
        "Reach any cell of a bent corridor of 11 cells from any other, given 1,000 recorded episodes of a noisy script."
    ),
    arms=[BROAD.arm("FB", "fb", SHARED | control.agent(task_size=8)), BROAD.arm("GCIQL", "gciql", SHARED)],
    figure=routes.SUCCESS,
    rule=Matches(0.15, learns=0.6),
    methods=["control:fb"],
    note="A maze stands in for the paper's robots, and goals for their rewards. The paper compares with offline TD3.",
)
