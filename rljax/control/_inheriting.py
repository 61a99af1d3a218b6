"""Starting control agents from what another run has learned. If that has fewer seeds, they are used in turn."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import leaves, record
from rljax.control._actor import Agents
from rljax.control.agent import Agent, AgentState, Wrapper, layers_of
from rljax.control.net import Net, map_nets
from rljax.errors import UsageError, require
from rljax.types import SavedRun

# The settings on which a critic's values depend.
_OF_VALUES = ("normalize.rewards", "env.potential", "recipe.wrappers.", "recipe.agent.gamma", "recipe.agent.reward_")


def with_weights(agent: Agent, fresh: Agents, earlier: SavedRun, config: ConfigDict) -> Agents:
    """Takes over that run's agents and normalisation. The optimisers, and what is `not_inherited`, stay fresh."""
    check_same_agent(earlier, config)
    inherited = _with_fresh_optimizers(earlier, fresh)
    return Agents(_with_fresh_entries(agent, inherited.agent, fresh.agent), inherited.scales)


def _with_fresh_optimizers(earlier: SavedRun, fresh: Agents) -> Agents:
    """That run's values for all the arrays of `fresh` but the optimisers'."""
    without_optimizers = map_nets(lambda net: dataclasses.replace(net, moments=None), fresh.agent)
    found = _restored(earlier, Agents(without_optimizers, fresh.scales))
    inherited = map_nets(lambda new, old: dataclasses.replace(old, moments=new.moments), fresh.agent, found.agent)
    return Agents(inherited, found.scales)


def _with_fresh_entries(agent: Agent, inherited: AgentState, fresh: AgentState) -> AgentState:
    if isinstance(agent, Wrapper):
        inherited = inherited | {"inner": _with_fresh_entries(agent.inner, inherited["inner"], fresh["inner"])}
    return inherited | {key: fresh[key] for key in agent.not_inherited}


def with_base(agent: Agent, fresh: Agents, earlier: SavedRun, config: ConfigDict) -> Agents:
    """Takes the nets that the method's `from_base` names, and the scale of observations that they learned on.

    Critics hold values of that run's rewards. So with them it takes the wrappers too, which may have made those.
    """
    _check_config(earlier, config, ("normalize.observations",))
    *wrappers, method = layers_of(agent)
    state = jax.tree.map(lambda array: array, fresh.agent)  # a copy of its dicts, to write to
    method_state = state
    for _ in wrappers:
        method_state = method_state["inner"]
    names = method.from_base()
    like = {theirs: method_state[ours].frozen() for ours, theirs in names.items()}
    for _ in _wrappers_in(earlier.config):
        like = {"inner": like}
    try:
        found = _restored(earlier, Agents(like, dataclasses.replace(fresh.scales, returns=None)))
    except UsageError as error:
        raise UsageError(
            f"{type(method).__name__} takes its {', '.join(sorted(set(names.values())))} from needs.base, and cannot "
            f"from the run in {earlier.path}, whose agent is {earlier.config['recipe']['agent']['fn']}. {error}"
        ) from error
    nets = found.agent
    for _ in _wrappers_in(earlier.config):
        nets = nets["inner"]
    for ours, theirs in names.items():
        method_state[ours] = _holding(method_state[ours], nets[theirs])
    if "critic" in names:
        _check_same_wrappers(earlier, config)
        _check_config(earlier, config, _OF_VALUES)
        state = _with_wrappers(agent, state, earlier, fresh)
    return Agents(state, dataclasses.replace(fresh.scales, obs=found.scales.obs))


def _with_wrappers(agent: Agent, state: AgentState, earlier: SavedRun, fresh: Agents) -> AgentState:
    """The state with that run's entries of each wrapper. Their optimisers stay fresh."""

    def own_entries(agent: Agent, state: AgentState) -> AgentState:
        if not isinstance(agent, Wrapper):
            return {}
        own = {key: value for key, value in state.items() if key not in agent.not_inherited}
        return own | {"inner": own_entries(agent.inner, state["inner"])}

    def replaced(state: AgentState, entries: AgentState) -> AgentState:
        return state | entries | {"inner": replaced(state["inner"], entries["inner"])} if entries else state

    ours = own_entries(agent, state)
    if not jax.tree.leaves(ours):
        return state
    inherited = _with_fresh_optimizers(earlier, Agents(ours, dataclasses.replace(fresh.scales, returns=None)))
    return replaced(state, inherited.agent)


def _holding(net: Net, other: Net) -> Net:
    """`net` with the weights of `other`, in its target network too. Each is a copy, since a step overwrites them."""
    delayed = None if net.delayed is None else other.params
    params, delayed, variables = jax.tree.map(jnp.copy, (other.params, delayed, other.variables))
    return dataclasses.replace(net, params=params, delayed=delayed, variables=variables)


def check_same_agent(earlier: SavedRun, config: ConfigDict) -> None:
    """Refuses a config under which that run's agents would be other than they are."""
    _check_config(earlier, config, ("normalize.",), {"recipe.agent.fn": record(config.recipe.agent.fn)})
    _check_same_wrappers(earlier, config)


def _check_same_wrappers(earlier: SavedRun, config: ConfigDict) -> None:
    theirs = _wrappers_in(earlier.config)
    ours = _wrappers_in(record(config))
    require(theirs == ours, f"The run in {earlier.path} has the wrappers {theirs}, and this one has {ours}.")


def _wrappers_in(recorded: dict[str, Any]) -> list[str]:
    return [wrapper["fn"] for wrapper in recorded["recipe"].get("wrappers", {}).values()]


def _check_config(
    earlier: SavedRun, config: ConfigDict, prefixes: tuple[str, ...], also: dict[str, object] | None = None
) -> None:
    """Requires that run to have `also`, the same networks, and the same settings under `prefixes`."""
    theirs = dict(leaves(earlier.config))
    wanted = dict(also or {})
    prefixes += ("model.", "env.frames")
    wanted |= {key: value for key, value in leaves(record(config)) if key.startswith(prefixes)}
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
    for path, array in jax.tree.leaves_with_path(found["agent"]):  # what a checkpoint lacks comes back as a mere shape
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        require(not isinstance(array, jax.ShapeDtypeStruct), f"The checkpoint of {earlier.path} has no {name}.")
    return jax.tree.map(placed, meshes.fetch(Agents(found["agent"], found["scales"])), like)
