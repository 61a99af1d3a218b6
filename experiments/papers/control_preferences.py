"""Deep Reinforcement Learning from Human Preferences, arXiv:1706.03741."""

import rljax
from rljax.claims import Arm, Claim, Matches
from rljax.experiments.papers.tasks import control
from rljax.recipes.control.rewards import Preferences

SETTINGS = control.rollout(rounds=10, envs=32, length=20) | control.agent(gamma=0.9, epochs=4, minibatches=2)
TAUGHT = rljax.bind(Preferences, budget=600, queries=50, every=3200, segment=5, updates=60)

CLAIM = Claim(
    paper="RL from human preferences",
    statement=(
        "From comparisons that cover under 1% of its steps, an agent learns nearly as well as from the true reward."
    ),
    task="Move a point to a goal in 64,000 steps, from 600 comparisons of segments of 5 steps.",
    arms=[
        Arm("Preferences", control.config("ppo", SETTINGS, env=control.Reach, wrappers={"preferences": TAUGHT})),
        Arm("The true reward", control.config("ppo", SETTINGS, env=control.Reach)),
    ],
    figure="Return: minus the distance summed over 20 steps; standing still gives -21.",
    rule=Matches(1.0, learns=-5.0),
    versions=2,
    note=(
        "A script that prefers the higher true return stands in for the person, as in the paper's synthetic queries. "
        "PPO stands in for TRPO. The result depends on the set-up. Without the paper's initial batch of comparisons, "
        "and with tanh in the reward networks, the claim does not hold (-5.7 against -2.4 on seeds 0 to 2)."
    ),
)
