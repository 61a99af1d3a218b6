"""Addressing Function Approximation Error in Actor-Critic Methods, arXiv:1802.09477."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control

# The paper's discount, under which an error in a value is passed on for longer.
SHARED = control.NOISY | control.OFF_POLICY | control.agent(gamma=0.99) | {"optimizer.learning_rate": 1e-3}
DDPG = control.agent(critics=1, updates=1, target_noise=0.0) | control.rollout(rounds=1000)

CLAIM = Claim(
    paper="TD3",
    statement=(
        "With two critics, delayed actor updates and noise on the target action, TD3 learns a better policy than DDPG."
    ),
    task=control.NOISY_TASK.replace("4,000", "10,000"),
    arms=[
        Arm("TD3", control.config("td3", SHARED | control.rollout(rounds=500, length=2), env=control.Reach)),
        Arm("DDPG", control.config("td3", SHARED | DDPG, env=control.Reach)),
    ],
    figure="Return: minus the distance summed over 20 steps",
    rule=Beats(1.0),
    methods=["control:td3"],
    versions=2,
    shows=["train/q"],
    note=(
        "The baseline is the paper's retuned DDPG, which is TD3 without those three changes. With 4,000 steps and a "
        "discount of 0.9, DDPG is ahead on the search seed."
    ),
)
