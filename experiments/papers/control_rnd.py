"""Exploration by Random Network Distillation, arXiv:1810.12894."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control
from rljax.recipes.control.rewards import RND

SETTINGS = {
    "env.name": "point_maze",
    "env.args.layout": "S..../####./...../.####/....G",
    "env.args.stride": 1.0,
    "env.args.max_steps": 40,
    "eval.episodes": 64,
    **control.rollout(rounds=12, envs=16, length=40),
    **control.agent(gamma=0.95, epochs=4, minibatches=2, entropy_coef=0.01),
}

CLAIM = Claim(
    paper="RND",
    statement=(
        "With a bonus for the error in predicting a random network's output, PPO finds a reward that it otherwise "
        "misses."
    ),
    task=(
        "Walk a winding corridor of 17 cells within 40 steps. Only the far end gives a reward, and random play seldom "
        "gets there."
    ),
    arms=[
        Arm("PPO with RND", control.config("ppo", SETTINGS, wrappers={"rnd": RND})),
        Arm("PPO", control.config("ppo", SETTINGS)),
    ],
    figure="Fraction of episodes that reach the goal",
    rule=Beats(0.3),
    note="A maze stands in for Montezuma's Revenge. One critic estimates the bonus and the reward together.",
)
