"""Restoring one agent of a checkpoint: only what acting needs, and without its environment where that is possible."""

import dataclasses
import logging
from typing import TYPE_CHECKING

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import leaves, record
from rljax.control import _assets, _inheriting, _setup
from rljax.control._actor import Agents
from rljax.control._frames import FrameStack
from rljax.control._scales import Scales
from rljax.control.agent import Agent
from rljax.control.net import map_nets
from rljax.control.simulators.making import make_simulator
from rljax.control.specs import Spec
from rljax.errors import require
from rljax.types import SavedRun

if TYPE_CHECKING:  # these import Gymnasium, which is optional
    from gymnasium import Space

    from rljax.control.simulators._spaces import ObservationEncoder

log = logging.getLogger("rljax")


@dataclasses.dataclass(frozen=True)
class Restored:
    """One of a run's agents.

    Attributes:
      agent: its method, inside any wrappers.
      arrays: its weights and its normalisation, on the host, without an axis of seeds.
      encoder: turns the environment's observations into one frame of what it reads.
      action_space: the environment's.
      frames: how it stacks frames.
      env_steps: how many steps it has taken in training.
      seed: the seed that it was trained with.
    """

    agent: Agent
    arrays: Agents
    encoder: "ObservationEncoder"
    action_space: "Space"
    frames: FrameStack
    env_steps: int
    seed: int


def restore(config: ConfigDict, saved: SavedRun, seed: int | None) -> Restored:
    """The agent of that run that has this `seed`, or else its first."""
    from rljax.control.simulators._spaces import ObservationEncoder, action_spec

    seeds = range(saved.config["seed"], saved.config["seed"] + saved.config["seeds"])
    seed = seeds[0] if seed is None else seed
    listed = f"the seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"only the seed {seeds[0]}"
    require(seed in seeds, f"The run in {saved.path} has {listed}, and no agent with the seed {seed!r}.")
    _inheriting.check_same_agent(saved, config)
    _warn_of_other_settings(config, saved)

    name = saved.config["env"]["name"]
    conventions = _assets.conventions_of(saved)
    observation_space, action_space = _assets.spaces_of(saved) or _spaces_of_environment(config, conventions.flattens)
    encoder = ObservationEncoder(name, observation_space, conventions.flattens)
    frames = FrameStack(config.env.frames)
    agent = _setup.make_agent(config, frames.spec(Spec(encoder.spec, action_spec(name, action_space))))
    _assets.check_same_spaces(saved, agent.spec, config.env.name)

    def first_arrays() -> Agents:
        state = agent.init(jax.random.key(0), np.zeros(2, np.float32))  # type: ignore[arg-type]
        without_optimizers = map_nets(lambda net: dataclasses.replace(net, moments=None), state)
        return Agents(without_optimizers, Scales.first(agent.spec, config.normalize, conventions.pixels))

    here = jax.NamedSharding(meshes.single(), jax.P())

    def as_stored(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(seeds), *like.shape), like.dtype, sharding=here)

    wanted = jax.tree.map(as_stored, jax.eval_shape(first_arrays))._asdict()
    found = saved.restore(wanted | {"env_steps": 0, "frozen": {}})
    every_seed = jax.device_get(Agents(found["agent"], found["scales"]))
    arrays = jax.tree.map(lambda array: array[seeds.index(seed)], every_seed)
    return Restored(agent, arrays, encoder, action_space, frames, found["env_steps"], seed)


def _spaces_of_environment(config: ConfigDict, flattens: bool) -> tuple["Space", "Space"]:
    simulator = make_simulator(config.env, flattens=flattens)
    return simulator.encoder.space, simulator.action_space


def _warn_of_other_settings(config: ConfigDict, saved: SavedRun) -> None:
    """A config that the user gives may lack a flag that the run was started with."""
    theirs = dict(leaves(saved.config["recipe"], "recipe."))
    for key, value in leaves(record(config.recipe), "recipe."):
        if theirs.get(key, value) != value:
            log.warning(f"The agent acts with {key}={value!r}, as this config says. The run had {theirs[key]!r}.")
