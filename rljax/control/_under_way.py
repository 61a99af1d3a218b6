"""The episodes that are under way in Gymnasium's environments: saving them in the state, and taking them up again."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control._actor import Actor, Position
from rljax.control.simulators.simulators import Gymnasium
from rljax.types import Memory

log = logging.getLogger("rljax")

_CONSEQUENCE = "From here on, this run differs from an unbroken one."


class UnderWay:
    """The state says where the environments should be. Any that may be elsewhere are brought there by a replay."""

    def __init__(self, arena: Actor, simulator: Gymnasium):
        self.arena = arena
        self.simulator = simulator
        self._current: Memory | None = None  # what describes the environments, unless they have moved since

    def save(self, at: Position) -> Memory:
        on_host = at._replace(memory=[_stored(x) for x in jax.tree.leaves(at.memory)])
        self._current = Memory({"position": on_host._asdict(), "episodes": self.simulator.episodes()})
        return self._current

    def take_up(self, saved: Memory, keys: Array, step: int) -> tuple[Position, np.ndarray]:
        """Where `step` begins, and which environments [agents, E] begin a new episode there, seeded by `keys`."""
        in_place = saved is self._current
        self._current = None  # they are about to move, and an error may leave them anywhere
        if in_place:
            at = self._position(saved)
            return at, np.zeros_like(at.first)

        self.simulator.close()
        name = self.simulator.name
        if self.simulator.why_no_replay or not saved.value.get("episodes"):
            if step > 1:
                reason = self.simulator.why_no_replay or "the checkpoint does not hold their actions"
                log.warning(f"The episodes under way in {name} are truncated, since {reason}. {_CONSEQUENCE}")
            at = self.arena.start(keys)
            return at, np.ones_like(at.first)

        log.info(f"Replaying the episodes under way in {name}")
        at, restarted = self.arena.resume(self._position(saved), saved.value["episodes"], keys)
        if restarted.any():
            log.warning(
                f"{restarted.sum()} of the {restarted.size} episodes under way in {name} went differently when "
                f"replayed, and are truncated. {_CONSEQUENCE} To resume exactly, an environment must draw from "
                "its np_random, and carry nothing else from one episode to the next."
            )
        return at, restarted

    def _position(self, saved: Memory) -> Position:
        at = Position(**saved.value["position"])
        likes, structure = jax.tree.flatten(self._memory_layout)
        leaves = [_restored(x, like) for x, like in zip(at.memory, likes, strict=True)]
        return at._replace(memory=jax.tree.unflatten(structure, leaves))

    @functools.cached_property
    def _memory_layout(self) -> Any:
        return jax.eval_shape(lambda: self.arena.agent.first_memory(self.arena.envs))


def _stored(x: Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(x) if _is_key(x) else x)


def _restored(x: np.ndarray, like: jax.ShapeDtypeStruct) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(x))
    return x.view(like.dtype) if x.dtype.kind == "V" else x  # NumPy's files lose the name of bfloat16


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
