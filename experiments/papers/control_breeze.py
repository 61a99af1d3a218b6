"""Towards Robust Zero-Shot Reinforcement Learning, arXiv:2510.15382."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control, goals, routes

NARROW = goals.Corridor("...../####./.....", stride=1.0, recorded_steps=8, test_steps=16, rounds=200, noise=0.1)
SHARED = control.agent(gamma=0.9, polyak=0.05, task_size=8, batch=64) | {"optimizer.learning_rate": 3e-3}
IN_SAMPLE = {
    **control.agent(layers=1, samples=16, actor_polyak=0.05, expectile=0.9, beta=0.3),
    "model.denoising_steps": 5,
    "model.blocks": 1,
}

CLAIM = Claim(
    paper="BREEZE",
    statement=(
        "By staying close to the recorded actions, BREEZE does better on new rewards than plain forward-backward "
        "representations."
    ),
    task=(
        "Reach any cell of a bent corridor of 11 cells from any other, given 1,000 recorded episodes of a script with "
        "little noise. Training uses no reward, and each goal is evaluated zero-shot."
    ),
    arms=[NARROW.arm("BREEZE", "breeze", SHARED | IN_SAMPLE), NARROW.arm("FB", "fb", SHARED)],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    methods=["control:breeze"],
    note="A maze stands in for the robots of ExORL, and goals for their rewards.",
)
