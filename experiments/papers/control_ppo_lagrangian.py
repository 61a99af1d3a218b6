"""Benchmarking Safe Exploration in Deep Reinforcement Learning (Ray et al. 2019)."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control, hazards

CLAIM = Claim(
    paper="Lagrangian PPO",
    statement=(
        "With a Lagrange multiplier, PPO still reaches its goal and ends at its cost limit, which plain PPO exceeds."
    ),
    task=hazards.TASK,
    arms=[
        hazards.arm("Lagrangian PPO", "ppo_lagrangian", hazards.PPO | control.agent(**hazards.PPO_MULTIPLIER)),
        hazards.PLAIN_PPO,
    ],
    figure=hazards.FIGURE,
    metric=hazards.at_limit,
    rule=Beats(0.3),
    methods=["control:ppo_lagrangian"],
    versions=12,
    shows=hazards.SHOWS,
    note="The multiplier has a PID controller, whose gains were tuned for this task on other seeds.",
)
