"""SRPO: Self-Referential Policy Optimization for Vision-Language-Action Models, arXiv:2511.15605."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import point_maze, slow_features, small

WALL: small.Settings = {"env.make.layout": point_maze.WALL}
START = point_maze.clone("wall maze clone", WALL)


def arm(name: str, method: str, settings: small.Settings) -> Arm:
    return Arm(name, point_maze.config(method, WALL | {"steps": 14} | settings), uses={"init_from": START})


LEARNED: small.Settings = {"recipe.collect.embed": slow_features.embed}
_STEADIER: small.Settings = {"steps": 20, "rollout.prompts": 16, "optimizer.schedule": "linear"}

CLAIM = Claim(
    paper="SRPO (robotics)",
    statement="A policy that acts from images learns sooner if its failures get credit for looking like successes.",
    task=(
        "`point_maze` from images, with a reward only at the goal. Episodes that start behind a wall seldom get there."
    ),
    arms=[arm("SRPO", "srpo", LEARNED | _STEADIER), arm("GRPO", "grpo", _STEADIER)],
    figure=point_maze.FIGURE,
    metric=point_maze.SUCCESS,
    rule=Beats(0.05),
    methods=["srpo"],
    versions=6,
    note=(
        "Slow features learned from random walks, averaged over an episode's last three frames, stand in for V-JEPA 2. "
        "The gain depends on the task: SRPO does worse than GRPO when there is a key to fetch, or when the cloned "
        "starting policy has not learned to use the image. With half the batch and 14 steps, the claim does not hold: "
        "SRPO leads on each of seeds 0 to 2, but GRPO collapses on one."
    ),
)
