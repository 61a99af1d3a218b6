"""Turn-PPO: Turn-Level Advantage Estimation with PPO for Improved Multi-Turn RL, arXiv:2512.17008."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import lookup

CLAIM = Claim(
    paper="Turn-PPO",
    statement="PPO trains a better multi-turn agent when its critic and advantages work on turns, and not on tokens.",
    task=f"{lookup.TASK} A turn is two tokens, and a search's result comes between turns.",
    arms=[lookup.arm("turn-level PPO", "turn_ppo"), lookup.arm("token-level PPO", "ppo")],
    figure=lookup.FIGURE,
    metric=lookup.SUCCESS,
    rule=Beats(0.03),
    methods=["turn_ppo"],
    note=(
        "The recipe clips each token's ratio, whereas the paper clips each turn's. Each arm has its own default "
        "discount and GAE lambda: 0.95 for turns, and 1 for tokens."
    ),
)
