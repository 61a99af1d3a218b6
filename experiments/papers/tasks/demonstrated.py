"""`point_maze` with a hairpin bend, and scripts that record episodes in it, for the claims about a second source.

Each step at the goal pays 1. Random play seldom gets there, so an agent gains much from recorded episodes or their
states. The dials are the script's `speed` and `noise`, and the number of episodes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.claims import Arm
from rljax.control import AgentState, Experience, Replaying, Report, Seen, Transitions, Tree
from rljax.control.mazes import PointMaze
from rljax.experiments.papers.tasks import control, routes
from rljax.experiments.papers.tasks.small import Settings
from rljax.recipes.control import IQL

HAIRPIN = "S..../####./G...."
MAZE = routes.maze(HAIRPIN, stride=1.0, max_steps=24, continuing=True)

TASK = "Go round a hairpin bend to a goal that random play seldom finds"
FIGURE = "Steps spent at the goal, out of 24"

OFF_POLICY: Settings = control.agent(gamma=0.9, batch=64, warmup=100, capacity=4000, polyak=0.05)
SPARSE: Settings = control.agent(backup_entropy=False, first_alpha=0.1)
_PLAIN: Settings = {"normalize.observations": False, "normalize.rewards": False, "eval.episodes": 64}


def config(method: str, settings: Settings, **parts: Any) -> ConfigDict:
    return control.config(method, MAZE | _PLAIN | settings, **parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operator(control.Scripted):
    """Follows the maze's own expert, slowly and unsteadily, as a person at the controls might.

    Attributes:
      speed: multiplies its actions.
    """

    speed: float = 0.55

    layout = HAIRPIN

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return self.heading(seen, None, key), memory, {}

    def heading(self, seen: Seen, destinations: Array | None, key: Array) -> Array:
        """The actions [E, 2] towards `destinations` [E, 2], or else towards the goal."""
        rules = PointMaze(layout=self.layout, stride=1.0)
        states = jax.vmap(rules.state_of)(jnp.asarray(seen.obs))
        if destinations is not None:
            states = states._replace(goal=destinations)
        action = self.speed * jax.vmap(rules.expert)(states)
        return jnp.clip(action + self.noise * jax.random.normal(key, action.shape), -1, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Player(Operator):
    """Plays with no task in mind: it heads for another end of a corridor every `leg` steps."""

    speed: float = 1.0
    leg: int = 6

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, 2)), jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        destinations, time = memory
        place_key, noise_key = jax.random.split(key)
        time = jnp.where(seen.first, 0, time + 1)
        ends = jnp.array([[0.5, 0.5], [4.5, 0.5], [4.5, 2.5], [0.5, 2.5]])
        drawn = jax.random.choice(place_key, ends, time.shape)
        destinations = jnp.where((time % self.leg == 0)[:, None], drawn, destinations)
        return self.heading(seen, destinations, noise_key), (destinations, time), {}


def demonstrations(episodes: int, **settings: object) -> dict[str, Arm]:
    """An arm's `uses`, for so many of the operator's episodes."""
    return {"data.path": control.recording(Operator, None, episodes, MAZE | control.agent(**settings))}


FEW = demonstrations(20)
MANY = demonstrations(100)
NARROW = demonstrations(20, noise=0.1)
PLAY = {"data.path": control.recording(Player, None, 20, MAZE | {"env.args.layout": HAIRPIN.replace("S", ".")})}

CLONE = Arm("Cloning", config("bc", control.OFFLINE | control.rollout(rounds=200)), uses=MANY)

PLAYING: Settings = OFF_POLICY | control.rollout(rounds=200, envs=2)  # 4,000 steps
SAC = Arm("SAC", config("sac", PLAYING))


# Offline training, and then online tuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineIQL(IQL, Replaying):
    """Goes on from an `iql` run, with the same updates. Half of each batch is from its own play."""

    online = True

    def from_base(self) -> dict[str, str]:
        return {name: name for name in ("actor", "critic", "value")}

    def sample(self, experience: Experience, key: Array) -> Transitions:
        return Replaying.sample(self, experience, key)


def offline_then_online(data: dict[str, Arm]) -> list[Arm]:
    """IQL with 2,000 updates offline and 2,000 while it plays; IQL with all 4,000 offline; and SAC with no data."""
    iql = control.agent(gamma=0.9, batch=64, polyak=0.05, beta=10.0)
    pretrained = Arm("Pretrained IQL", config("iql", iql | control.rollout(rounds=200)), uses=data)
    tuned = config("iql", PLAYING | iql, agent=OnlineIQL)
    return [
        Arm("Offline, then online", tuned, uses=data | {"needs.base.path": pretrained}),
        Arm("Offline only", config("iql", iql | control.rollout(rounds=400)), uses=data),
        SAC,
    ]
