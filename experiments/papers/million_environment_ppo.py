"""Preventing Learning Stagnation in PPO by Scaling to 1 Million Parallel Environments."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

SETTINGS = {
    "env.args.dimensions": 2,
    "env.args.noise": 2.0,
    "optimizer.schedule": "constant",
    "optimizer.learning_rate": 1e-3,
    "eval.episodes": 2048,
    **control.agent(gamma=0.9, epochs=4),
}


def arm(envs: int) -> Arm:
    """A minibatch is always 80 steps, so every arm has the same samples and the same number of updates."""
    sizes = control.rollout(rounds=768 // envs, envs=envs, length=20) | control.agent(minibatches=envs // 4)
    return Arm(f"{envs} environments", control.config("ppo", SETTINGS | sizes, env=control.Reach))


CLAIM = Claim(
    paper="Million-environment PPO",
    statement=(
        "With more parallel environments, and more minibatches of the same size, PPO plateaus at a higher return."
    ),
    task=(
        "Move a point to a goal, for 154,000 steps. Each reward has noise with a standard deviation of 2, so small "
        "batches give misleading gradients."
    ),
    arms=[arm(128), arm(4)],
    figure="Return: minus the distance summed over 20 steps",
    rule=Beats(0.5),
    note="The paper's run of a million environments is not reproduced.",
)
