"""Soft Actor-Critic Algorithms and Applications, arXiv:1812.05905."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

# Small rounds, so that PPO too makes about one update for each step.
ON_POLICY = control.rollout(rounds=2, envs=10, length=20) | control.agent(epochs=20, minibatches=10)

CLAIM = Claim(
    paper="SAC",
    statement="From the same number of steps, soft actor-critic learns a better policy than PPO does.",
    task=control.NOISY_TASK,
    arms=[control.SAC, Arm("PPO", control.config("ppo", control.NOISY | ON_POLICY, env=control.Reach))],
    figure="Return: minus the distance summed over 20 steps",
    rule=Beats(1.0),
    methods=["control:sac"],
    note="SAC is consistent across seeds, and PPO is not.",
)
