"""GRAPE: Generalizing Robot Policy via Preference Alignment, arXiv:2411.19309."""

from collections.abc import Callable

from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import recipes
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import point_maze, small

HAZARDS: small.Settings = {"env.make.layout": point_maze.HAZARDS, "env.make.clumsiness": 0.4}
START = point_maze.clone("hazard maze clone", HAZARDS)


def collisions(episode: Row) -> int:
    """The cost that asks for safety: how many moves ended on a hazard."""
    maze = point_maze.tables(point_maze.HAZARDS)
    state = episode["start"]
    count = 0
    for action in map(point_maze.number_of, episode["actions"]):
        count += int(maze.collides[state, action])
        state = maze.following[state, action]
    return count


def safely(transcript: list[list[Row]], start: list[int], turn_rewards: list[list[float]], **_: object) -> list[float]:
    """Whether each episode reached the goal with no collision. Nothing is trained on it."""
    scores = []
    for messages, state, rewards in zip(transcript, start, turn_rewards, strict=True):
        actions = [message["content"] for message in messages if message["role"] == "assistant"]
        scores.append(float(any(rewards) and not collisions({"start": state, "actions": actions})))
    return scores


def successes(valid: Array, correct: Array) -> Array:
    return valid & correct


def arm(name: str, recipe: ConfigDict) -> Arm:
    config = point_maze.config("grape", HAZARDS | {"steps": 16, "eval.reward": "env", "correct.reward": "env"})
    config.rewards.safely = rljax.rewards.weighted(safely, 0.0)
    config.recipe = recipe
    return Arm(name, config, uses={"init_from": START})


def ranking(costs: Callable[[Row], int]) -> ConfigDict:
    """GRAPE's recipe. An episode's costs are far smaller here than a robot's, so they weigh more."""
    recipe = recipes.grape()
    recipe.collect.costs = costs
    recipe.collect.cost_weight = 0.5
    return recipe


SAFE = arm("GRAPE", ranking(collisions))
IMITATING = recipes.online(derive={"valid": successes}, losses=recipes.cloning().losses)

CLAIM = Claim(
    paper="GRAPE",
    statement="Preferences between whole episodes, ranked by success and a cost, teach a policy to succeed safely.",
    task="`point_maze` from images, where the short way to the goal crosses hazards.",
    arms=[SAFE, arm("SFT on successes", IMITATING)],
    figure="Fraction of episodes that reach the goal with no collision",
    metric="eval/rewards/safely",
    rule=Beats(0.1),
    methods=["grape"],
    versions=4,
    shows=[point_maze.SUCCESS, "eval/length/turns"],
    note=(
        "A script counts collisions, in place of the costs that a vision model writes. The cost weight is 0.5, in "
        "place of 0.01. The baseline imitates its own successes, and never sees the cost. On the search seed, a cost "
        "on turns in place of collisions lowers the result from 0.66 to 0.25, and makes episodes no shorter."
    ),
)
