"""Stabilizing Long-term Multi-turn Reinforcement Learning with Gated Rewards, arXiv:2508.10548."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import lookup

# A right answer still earns the most. But searching until the turns run out is safer than a guess.
PAID_SEARCHES = {"env.make.search_reward": 0.2}

CLAIM = Claim(
    paper="G-RA",
    statement=(
        "Counting the rewards of turns only after a good outcome keeps the policy from farming them, so it completes "
        "more tasks than when all rewards are summed."
    ),
    task=f"{lookup.TASK} Every search gets a reward of 0.2, whether or not it helps, and a correct answer gets 1.",
    arms=[
        lookup.arm("gated rewards", "g_ra", PAID_SEARCHES),
        lookup.arm("summed rewards", "grpo", PAID_SEARCHES),
    ],
    figure=lookup.FIGURE,
    metric=lookup.SUCCESS,
    rule=Beats(0.1),
    methods=["g_ra"],
    shows=["eval/length/turns"],
    note="Searches stand in for the paper's software tasks.",
)
