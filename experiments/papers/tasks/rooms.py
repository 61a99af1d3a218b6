"""A house of 24 rooms with three doors each, in which the model has eight moves to find the exit.

Only leaving earns a reward. Episodes keep crossing the same rooms, and good and bad ones share moves, so it matters
which turn gets the credit. The model sees only the room that it is in. As in LMRL Gym's maze, it is scored in the house
that it trains in.
"""

import dataclasses
import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import small

DOORS = ("red\n", "green\n", "blue\n")
WIDTH = 6  # rooms at each distance from the exit
DEPTH = 4  # the longest distance
ROOMS = range(WIDTH * DEPTH)
EXIT = -1
TURNS = 8


def distance(room: int) -> int:
    """The fewest moves from a room to the exit."""
    return room // WIDTH + 1


def behind_doors(room: int) -> dict[str, int]:
    """Where each door leads: one nearer to the exit, one no nearer, and one further away if the house goes further."""
    rng = random.Random(room)
    here = distance(room)
    places = []
    for there in (here - 1, here, min(here + 1, DEPTH)):
        places.append((there - 1) * WIDTH + rng.randrange(WIDTH) if there else EXIT)
    rng.shuffle(places)
    return dict(zip(DOORS, places, strict=True))


PLAN = {room: behind_doors(room) for room in ROOMS}


def _seen(room: int) -> str:
    return "Outside.\n" if room == EXIT else f"Room {room}.\n"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rooms:
    """The environment. Leaving earns 1, and a reply that names no door wastes a move.

    Attributes:
      progress_reward: what a move towards the exit earns, and one away from it costs.
    """

    progress_reward: float = 0.0

    prompt = "Find the exit.\n"
    fixed_tasks = True
    words = (prompt, *DOORS, *map(_seen, (EXIT, *ROOMS)))

    def tasks(self, split: str) -> list[Row]:
        """A task for each starting room, in either split."""
        return [{"room": room} for room in ROOMS]

    def reset(self, task: Row, seed: int) -> tuple[int, str]:
        return task["room"], _seen(task["room"])

    def step(self, state: int, action: str) -> Step:
        door = action.strip() + "\n"
        room = PLAN[state].get(door, state)
        has_left = room == EXIT
        reward = has_left + self.progress_reward * (distance(state) - distance(room))
        return Step(room, _seen(room), reward, done=has_left, legal=door in DOORS, solved=has_left)

    def demonstrate(self, state: int, rng: random.Random) -> str:
        """Recorded episodes are random walks."""
        return rng.choice(DOORS)


def config(method: str, settings: small.Settings | None = None) -> ConfigDict:
    """A run of 640 episodes if the method plays, and on 960 recorded ones if it does not."""
    shared = small.for_episodes(Rooms.words, turns=TURNS, tokens=1, stop="\n") | {
        "env.history": 0,
        "data.source.episodes": 960,
        "optimizer.learning_rate": 3e-3,
        "eval.samples": 16,
    }
    by_family = {"online": {"steps": 20, "rollout.prompts": 4}, "offline": {"steps": 100, "rollout.prompts": 32}}
    made = rljax.text_config(method, env=Rooms, settings=shared, method_settings=by_family)
    return rljax.config.override(made, settings or {})


START = Arm("rooms clone", config("sft", {"steps": 100, "optimizer.schedule": "linear"}))


def arm(name: str, method: str, settings: small.Settings | None = None) -> Arm:
    """An arm that starts from a clone of the random walks."""
    return Arm(name, config(method, settings), uses={"init_from": START})


TASK = "`rooms`: leave a house of 24 rooms within eight moves. Only leaving is rewarded."
FIGURE = "Fraction of episodes that reach the exit"
SUCCESS = "eval/pass@1"
# The experiment `maze` gives PPO the same. Without a discount, a cut-off episode's value would say little.
DISCOUNTED: small.Settings = {
    "recipe.derive.raw_advantages,returns.gamma": 0.9,
    "recipe.derive.raw_advantages,returns.lam": 0.8,
}
# With one update a batch, a high rate works best, and 640 episodes nearly solve the house.
SHORT: small.Settings = {"steps": 12, "optimizer.learning_rate": 1e-2}
GRPO = arm("GRPO", "grpo", SHORT)
PPO = arm("PPO", "ppo", DISCOUNTED)
# The values of two doors differ by about 0.07, so they need a large weight to steer a random walk.
STEERING: small.Settings = {"recipe.derive.targets.gamma": 0.9, "recipe.evaluate.beta": 64.0}
CLONING = arm("behaviour cloning", "sft")
FILTERED = arm("filtered cloning", "filtered_bc", {"recipe.arrange.share": 0.35})  # about all the walks that get out
