"""Diffusion Policy: Visuomotor Policy Learning via Action Diffusion, arXiv:2303.04137."""

import dataclasses

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, routes
from rljax.types import Metrics

SETTINGS = routes.EASY | routes.RECORDED
DIFFUSION = routes.clone(SETTINGS | {"model.chunk": 1}, routes.GOOD, "Diffusion")
GAUSSIAN = routes.config("bc", SETTINGS | control.rollout(rounds=200) | control.agent(batch=128))


def by_both_routes(metrics: Metrics) -> float:
    return 2 * min(metrics["upper"], metrics["lower"])


CLAIM = Claim(
    paper="Diffusion Policy",
    statement=(
        "When demonstrations take two routes, a cloned diffusion policy keeps both, whereas a Gaussian policy averages "
        "them."
    ),
    task="Reach the goal of a forked maze, from 200 episodes of a script that swerves up or down. Straight ahead is a "
    "dead end.",
    arms=[
        dataclasses.replace(DIFFUSION, measure=routes.shares),
        Arm("Gaussian", GAUSSIAN, uses=routes.GOOD, measure=routes.shares),
    ],
    figure="Twice the fraction of episodes that reach the goal by the rarer route",
    metric=by_both_routes,
    rule=Beats(0.2),
    methods=["control:diffusion_bc"],
    versions=4,
    shows=["eval/score", "upper", "lower"],
    note=(
        "Both arms choose one action at a time, so only the distribution differs. The Gaussian policy acts with its "
        "mean. Averaging does harm only where it cannot be undone: in the maze layout `two_routes`, it costs two steps "
        "at the start, and both policies always succeed."
    ),
)
