"""Proximal Policy Optimization Algorithms, arXiv:1707.06347."""

import math

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

SETTINGS = {
    "env.args.dimensions": 6,
    "optimizer.learning_rate": 1e-3,
    **control.rollout(rounds=12, envs=16, length=20),
    **control.agent(gamma=0.9, epochs=10, minibatches=5),
}


def arm(name: str, clip: float) -> Arm:
    return Arm(name, control.config("ppo", SETTINGS | control.agent(clip=clip), env=control.Reach))


CLAIM = Claim(
    paper="PPO",
    statement=(
        "With several epochs on each batch, the clipped objective learns better than the same objective without the "
        "clip."
    ),
    task=(
        "Move a point to a goal in 6 dimensions. Ten epochs on each batch of 320 steps can move the policy far from "
        "the one that sampled."
    ),
    arms=[arm("PPO", 0.2), arm("No clipping", math.inf)],
    figure="Return: minus the distance summed over 20 steps",
    rule=Beats(1.0),
    methods=["control:ppo"],
    versions=2,
    note="The clipped objective leads on every seed, and learns at learning rates at which the unclipped one fails.",
)
