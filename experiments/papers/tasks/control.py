"""Tiny environments for the control papers, scripted players that record episodes in them, and the shared arms."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.control import Agent, AgentState, Experience, Report, Seen, Tree
from rljax.experiments.papers.tasks.small import Settings

STRIDE = 0.2  # how far a point moves along an axis in a step, at most
GOAL = (0.6, -0.4)  # of `Rooms`
DOOR = 0.4  # the wall of `Rooms` is open above this height

_LIGHT: Settings = {
    "steps": 10,
    "model.widths": (32, 32),
    "optimizer.learning_rate": 3e-3,
    "eval.every": 0,
    "eval.episodes": 256,
    "checkpoint.best": False,
    "log.samples": 0,
}


def config(method: str, settings: Settings, **parts: Any) -> ConfigDict:
    """A short run of small networks. `parts` are those of `rljax.control_config`, such as `env`."""
    return rljax.control_config(method=method, settings=_LIGHT | settings, **parts)


def agent(**settings: object) -> Settings:
    return {f"recipe.agent.{name}": value for name, value in settings.items()}


def rollout(*, rounds: int, envs: int = 1, length: int = 1) -> Settings:
    return {"rollout.rounds": rounds, "rollout.envs": envs, "rollout.length": length}


# Environments


class State(NamedTuple):
    obs: Array
    time: Array


class Observed(environment.Environment):
    """An environment whose state is its observation. A subclass has `start` and `move`."""

    steps = 20  # the time limit
    size: int  # of an observation
    dimensions = 2  # of an action

    def start(self, key: Array) -> Array:
        return jax.random.uniform(key, (self.size,), minval=-1)

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        """The next observation, the reward, and whether the episode has terminated."""
        raise NotImplementedError

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=self.steps)

    def reset_env(self, key: Array, params: object) -> tuple[Array, State]:
        obs = self.start(key)
        return obs, State(obs, jnp.zeros((), int))

    def step_env(
        self, key: Array, state: State, action: Array, params: object
    ) -> tuple[Array, State, Array, Array, dict[str, Array]]:
        obs, reward, terminated = self.move(key, state.obs, action)
        return obs, State(obs, state.time + 1), reward, terminated, {}

    def observation_space(self, params: object) -> spaces.Space:
        return spaces.Box(-jnp.inf, jnp.inf, (self.size,))

    def action_space(self, params: object) -> spaces.Space:
        return spaces.Box(-1, 1, (self.dimensions,))


class Reach(Observed):
    """A point moves to a goal, and sees its place and the goal's. Each step costs the distance between them.

    Args:
      dimensions: of the space.
      noise: the deviation of the noise on each reward.
      radius: if set, the only reward is 1 for coming this near, which ends the episode.
    """

    def __init__(self, dimensions: int = 2, noise: float = 0.0, radius: float = 0.0):
        self.dimensions = dimensions
        self.size = 2 * dimensions
        self.noise = noise
        self.radius = radius

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        place, goal = jnp.split(obs, 2)
        place = jnp.clip(place + STRIDE * action, -1.5, 1.5)
        distance = jnp.linalg.norm(goal - place)
        has_arrived = distance < self.radius
        reward = has_arrived if self.radius else -distance
        return jnp.concatenate([place, goal]), reward + self.noise * jax.random.normal(key), has_arrived


class Rooms(Observed):
    """A square with a wall down its middle, which has a door at the top. Each step near `GOAL` pays 1.

    Args:
      prize: if set, the first such step pays this, and ends the episode.
    """

    steps = 24
    size = 2

    def __init__(self, prize: float = 0.0):
        self.prize = prize

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        place = jnp.clip(obs + STRIDE * action, -1, 1)
        hits_wall = ((obs[0] > 0) != (place[0] > 0)) & (place[1] < DOOR)
        place = place.at[0].set(jnp.where(hits_wall, obs[0], place[0]))
        is_at_goal = jnp.linalg.norm(place - jnp.array(GOAL)) < 0.35
        return place, is_at_goal * (self.prize or 1.0), is_at_goal & (self.prize > 0)


# Recorded episodes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scripted(Agent):
    """A player that learns nothing. A subclass has `act`."""

    noise: float = 0.3  # on its actions, while it explores

    online = False

    def init(self, key: Array, returns: Array) -> AgentState:
        return {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        return state, {}

    def towards(self, offset: Array, key: Array, explore: bool) -> Array:
        """The actions [E, D] that cover as much of each `offset` as one step can."""
        action = jnp.clip(offset / STRIDE, -1, 1)
        return jnp.clip(action + explore * self.noise * jax.random.normal(key, action.shape), -1, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Walker(Scripted):
    """Walks in `Rooms`, by way of the door if need be.

    Attributes:
      leg: it chooses a new destination after so many steps.
      on_task: the chance that this is the goal, and not a random place.
    """

    leg: int = 6
    on_task: float = 1.0

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, 2)), jnp.zeros(count, int)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        destination, time = memory
        place = jnp.asarray(seen.obs)
        place_key, coin_key, noise_key = jax.random.split(key, 3)
        time = jnp.where(seen.first, 0, time + 1)
        is_on_task = jax.random.bernoulli(coin_key, self.on_task, (len(place), 1))
        chosen = jnp.where(is_on_task, jnp.array(GOAL), jax.random.uniform(place_key, place.shape, minval=-1))
        destination = jnp.where((time % self.leg == 0)[:, None], chosen, destination)

        side = jnp.sign(destination[:, :1])
        past_door = jnp.concatenate([side * STRIDE, jnp.full_like(side, DOOR + STRIDE)], 1)
        next_place = jnp.where(jnp.sign(place[:, :1]) == side, destination, past_door)
        return self.towards(next_place - place, noise_key, explore), (destination, time), {}


def playing(player: type[Scripted], env: type[Observed] | None, settings: Settings) -> ConfigDict:
    """A run that only evaluates a scripted player."""
    untouched = {"steps": 0, "normalize.observations": False, "normalize.rewards": False}
    return config("ppo", untouched | settings, agent=player, env=env)


def recording(player: type[Scripted], env: type[Observed] | None, episodes: int, settings: Settings) -> Arm:
    """The episodes of a scripted player, for `uses={"data.path": ...}`."""
    recorded = {"eval.record": True, "eval.explore": True, "eval.episodes": episodes, "log.samples": episodes}
    return Arm(f"{player.__name__} episodes", playing(player, env, recorded | settings))


IN_ROOMS = "Steps spent at the goal, out of 24"
OFFLINE: Settings = rollout(rounds=300) | agent(batch=128) | {"normalize.rewards": False}
WITH_CRITICS: Settings = OFFLINE | agent(gamma=0.9, polyak=0.05) | {"optimizer.learning_rate": 1e-2}

WANDERING_TASK = (
    "Find a prize in two rooms, from 400 episodes of a script that heads for a new random place every 2 steps. "
    "The path must be stitched together from many episodes."
)
WANDERING_FIGURE = "Return: 10 times the fraction of episodes that find the prize"


def from_wandering(name: str, method: str, **settings: object) -> Arm:
    """An arm that learns `WANDERING_TASK`, with these settings of its agent."""
    prize: Settings = {"env.args.prize": 10.0}
    data = recording(Walker, Rooms, 400, prize | agent(on_task=0.0, leg=2))
    return Arm(name, config(method, prize | WITH_CRITICS | agent(**settings), env=Rooms), uses={"data.path": data})


# Learning to reach a goal from noisy rewards

NOISY_TASK = (
    "Move a point to a goal in 3 dimensions, in 4,000 steps. Noise of standard deviation 1 makes returns random."
)
NOISY: Settings = {"env.args.dimensions": 3, "env.args.noise": 1.0, "recipe.agent.gamma": 0.9}
OFF_POLICY: Settings = agent(batch=64, warmup=200, capacity=10_000, polyak=0.02)
SAC = Arm("SAC", config("sac", NOISY | OFF_POLICY | rollout(rounds=400), env=Reach))


# Remembering


class LSTMCore(nn.Module):
    @nn.compact
    def __call__(self, memory: Any, features: Array, first: Array) -> tuple[Any, Array]:
        """The next memory and the outputs [T, E, W], from `features` [T, E, W] and `first` [T, E]."""
        width = features.shape[-1]
        from_inputs = nn.Dense(4 * width)(features)
        recurrent = self.param("recurrent", nn.initializers.orthogonal(), (width, 4 * width))

        def step(memory: Any, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
            from_input, is_first = inputs
            cell, hidden = (jnp.where(is_first[:, None], 0, array) for array in memory)
            write, keep, read, candidate = jnp.split(from_input + hidden @ recurrent, 4, -1)
            cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * jnp.tanh(candidate)  # it starts out remembering
            hidden = nn.sigmoid(read) * jnp.tanh(cell)
            return (cell, hidden), hidden

        return jax.lax.scan(step, memory, (from_inputs, first))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTM(rljax.recipes.control.PPO):
    """PPO with an LSTM where `gtrxl` and `s5` have their own memories."""

    width: int = 16

    def network(self) -> nn.Module:
        return self.around(LSTMCore(), self.width)

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, self.width)), jnp.zeros((count, self.width))


RECALL_TASK = "bsuite's memory chain: recall a bit at the end of an episode of 96 steps, for a reward of 1 or -1."
RECALL_FIGURE = "The mean return of all training episodes, which is higher the sooner it learns"
RECALL: Settings = {
    "env.args.memory_length": 95,
    "optimizer.learning_rate": 1e-2,
    "model.widths": (16,),
    "eval.episodes": 32,
    **rollout(rounds=8, envs=16, length=96),
    **agent(width=16, minibatches=2, gamma=0.5),  # only the last action counts, so a short horizon loses nothing
}
RECALLING_LSTM = Arm("LSTM", config("s5", RECALL, agent=LSTM))
