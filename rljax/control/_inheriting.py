"""Starting control agents from what another run has learned. If that has fewer seeds, they are used in turn."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import leaves, record
from rljax.control._actor import Agents
from rljax.control.agent import Agent, AgentState, Wrapper, layers_of
from rljax.control.net import map_nets
from rljax.errors import require
from rljax.types import SavedRun

_CLONING = "rljax.recipes:BC"


def with_weights(agent: Agent, fresh: Agents, earlier: SavedRun, config: ConfigDict) -> Agents:
    """Takes over that run's agents and normalisation. The optimisers, and what is `not_inherited`, stay fresh."""
    check_same_agent(earlier, config)
    without_optimizers = map_nets(lambda net: dataclasses.replace(net, moments=None), fresh.agent)
    found = _restored(earlier, Agents(without_optimizers, fresh.scales))
    inherited = map_nets(lambda new, old: dataclasses.replace(old, moments=new.moments), fresh.agent, found.agent)
    return Agents(_with_fresh_entries(agent, inherited, fresh.agent), found.scales)


def _with_fresh_entries(agent: Agent, inherited: AgentState, fresh: AgentState) -> AgentState:
    if isinstance(agent, Wrapper):
        inherited = inherited | {"inner": _with_fresh_entries(agent.inner, inherited["inner"], fresh["inner"])}
    return inherited | {key: fresh[key] for key in agent.not_inherited}


def with_base(agent: Agent, fresh: Agents, earlier: SavedRun, config: ConfigDict) -> Agents:
    """Takes a cloned policy as the method's "base", with the scale of observations that it was trained on."""
    _check_config(earlier, config, _CLONING, "normalize.observations")
    state = jax.tree.map(lambda array: array, fresh.agent)  # a copy of its dicts, to write to
    method_state = state
    for _ in layers_of(agent)[:-1]:
        method_state = method_state["inner"]
    found = _restored(earlier, Agents({"actor": method_state["base"]}, dataclasses.replace(fresh.scales, returns=None)))
    method_state["base"] = found.agent["actor"]
    return Agents(state, dataclasses.replace(fresh.scales, obs=found.scales.obs))


def check_same_agent(earlier: SavedRun, config: ConfigDict) -> None:
    """Refuses a config under which that run's agents would be other than they are."""
    _check_config(earlier, config, record(config.recipe.agent.fn), "normalize.")
    theirs = _wrappers_in(earlier.config)
    ours = _wrappers_in(record(config))
    require(theirs == ours, f"The run in {earlier.path} has the wrappers {theirs}, and this one has {ours}.")


def _wrappers_in(recorded: dict[str, Any]) -> list[str]:
    return [wrapper["fn"] for wrapper in recorded["recipe"].get("wrappers", {}).values()]


def _check_config(earlier: SavedRun, config: ConfigDict, agent_name: str, prefix: str) -> None:
    """Requires that run to have this agent, the same networks, and the same settings under `prefix`."""
    theirs = dict(leaves(earlier.config))
    wanted = {"recipe.agent.fn": agent_name}
    wanted |= {key: value for key, value in leaves(record(config)) if key.startswith(("model.", "env.frames", prefix))}
    for key, value in wanted.items():
        found = theirs.get(key)
        require(found == value, f"The run in {earlier.path} has {key}={found!r}, and this one needs {value!r}.")


def _restored(earlier: SavedRun, like: Agents) -> Agents:
    """That run's values for the arrays of `like`, with this run's seeds and shardings."""
    seeds = earlier.config["seeds"]

    def as_stored(array: jax.Array) -> jax.ShapeDtypeStruct:
        everywhere = jax.NamedSharding(array.sharding.mesh, jax.P())  # type: ignore[attr-defined]
        return jax.ShapeDtypeStruct((seeds, *array.shape[1:]), array.dtype, sharding=everywhere)

    def placed(stored: np.ndarray, array: jax.Array) -> jax.Array:
        in_turn = stored[np.arange(len(array)) % seeds]
        return jax.make_array_from_callback(array.shape, array.sharding, in_turn.__getitem__)

    found = earlier.restore(jax.tree.map(as_stored, like._asdict()) | {"frozen": {}})
    return jax.tree.map(placed, meshes.fetch(Agents(found["agent"], found["scales"])), like)
