"""Starting control agents from what another run has learned. If that has fewer seeds, they are used in turn."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import leaves, record
from rljax.control.agent import Net
from rljax.errors import require
from rljax.types import SavedRun, State

_CLONING = "rljax.recipes:BC"


def with_weights(state: State, earlier: SavedRun, config: ConfigDict, kept: tuple[str, ...]) -> State:
    """With its networks and its normalisation. The optimisers, and the agent's parts in `kept`, stay fresh."""

    def nets(tree: Any, fn: Any, *more: Any) -> Any:
        return jax.tree.map(lambda x, *y: fn(x, *y) if isinstance(x, Net) else (x, *y)[-1], tree, *more, is_leaf=is_net)

    def is_net(x: Any) -> bool:
        return isinstance(x, Net)

    check_same(earlier, config)
    bare = nets(state["agent"], lambda net: dataclasses.replace(net, moments=None))
    found = _restored(earlier, {"agent": bare, "scales": state["scales"]})
    agent = nets(state["agent"], lambda new, old: dataclasses.replace(old, moments=new.moments), found["agent"])
    return state | found | {"agent": agent | {key: state["agent"][key] for key in kept}}


def with_base(state: State, earlier: SavedRun, config: ConfigDict) -> State:
    """With a cloned policy as the agent's "base", and with the scale of observations that it was trained on."""
    _check(earlier, config, _CLONING, "normalize.observations")
    like = {"agent": {"actor": state["agent"]["base"]}, "scales": dataclasses.replace(state["scales"], returns=None)}
    found = _restored(earlier, like)
    scales = dataclasses.replace(state["scales"], obs=found["scales"].obs)
    return state | {"agent": state["agent"] | {"base": found["agent"]["actor"]}, "scales": scales}


def check_same(earlier: SavedRun, config: ConfigDict) -> None:
    """Refuses a config under which that run's agents would be other than they are."""
    _check(earlier, config, record(config.recipe.agent.fn), "normalize.")


def _check(earlier: SavedRun, config: ConfigDict, agent: str, *more: str) -> None:
    theirs = dict(leaves(earlier.config))
    wanted = {key: x for key, x in leaves(record(config)) if key.startswith(("model.", *more))}
    for key, value in ({"recipe.agent.fn": agent} | wanted).items():
        found = theirs.get(key)
        require(found == value, f"The run in {earlier.path} has {key}={found!r}, and this one needs {value!r}.")


def _restored(earlier: SavedRun, like: State) -> State:
    seeds = earlier.config["seeds"]

    def theirs(x: jax.Array) -> jax.ShapeDtypeStruct:
        everywhere = jax.NamedSharding(x.sharding.mesh, jax.P())  # type: ignore[attr-defined]
        return jax.ShapeDtypeStruct((seeds, *x.shape[1:]), x.dtype, sharding=everywhere)

    def ours(found: np.ndarray, x: jax.Array) -> jax.Array:
        return jax.make_array_from_callback(x.shape, x.sharding, found[np.arange(len(x)) % seeds].__getitem__)

    found = earlier.restore(jax.tree.map(theirs, like) | {"frozen": {}})
    return jax.tree.map(ours, meshes.fetch({name: found[name] for name in like}), like)
