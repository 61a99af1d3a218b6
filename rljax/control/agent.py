"""What a control method is: an `Agent`, which may have a replay buffer, and may be wrapped by others."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control.keys import spare_key
from rljax.control.net import Net as Net
from rljax.control.net import Report
from rljax.control.networks import MLP, InputLayer, LinearHead, Network
from rljax.control.replay import Experience, Replay
from rljax.control.specs import ActionKind, Spec
from rljax.errors import require
from rljax.types import Transitions, Tree

# All that an agent learns, as a pytree whose entries are its own to choose: nets, arrays, and dicts of those.
AgentState = dict[str, Any]
Setting = TypeVar("Setting")


class Seen(NamedTuple):
    """What an agent acts on, in E environments."""

    obs: Tree  # [E, ...] normalised
    first: Array  # [E] whether it begins an episode
    reward: Array  # [E] the environment's own, for the last action
    env_steps: Array  # that training has taken so far


def within(default: Setting, least: float = -math.inf, most: float = math.inf) -> Setting:
    """Declares an agent's setting with its bounds, both inclusive: `epsilon: float = within(0.05, 0, 1)`.

    A subclass that only gives the setting another default keeps these bounds.
    """
    return dataclasses.field(default=default, metadata={"bounds": (least, most)})


def _declared_bounds(agent: type) -> dict[str, tuple[float, float]]:
    bounds = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(agent.__mro__)):
        for field in dataclasses.fields(ancestor):
            if "bounds" in field.metadata:
                bounds[field.name] = field.metadata["bounds"]
    return bounds


@dataclasses.dataclass(frozen=True)
class Agent:
    """A control method. A subclass has `init`, `act` and `learn`, each pure and written for one seed.

    Its keyword-only fields are its settings, which appear in the config under `recipe.agent`.

    Attributes:
      spec: what it observes and does.
      model: `config.model`.
      gamma: the discount.
    """

    spec: Spec
    model: ConfigDict
    _: dataclasses.KW_ONLY
    gamma: float = within(0.99, 0, 1)

    online: ClassVar[bool] = True  # whether it acts while it trains
    needs_data: ClassVar[bool] = False  # whether it cannot learn without recorded episodes
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete", "continuous")  # those that it can take
    info_keys: ClassVar[tuple[str, ...]] = ()  # the numbers of the environment's `info` that it learns from
    not_inherited: ClassVar[tuple[str, ...]] = ()  # the entries of its state that `init_from` leaves fresh
    _section: ClassVar[str] = "recipe.agent."  # how a message names its settings

    def __post_init__(self) -> None:
        for name, (least, most) in _declared_bounds(type(self)).items():
            value = getattr(self, name)
            if isinstance(value, numbers.Real):
                wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                require(least <= float(value) <= most, f"{self._section}{name} must be {wanted}, not {value}.")

    def check(self, rollout: ConfigDict) -> None:
        """Raises `UsageError` for settings, or sizes in `config.rollout`, that it cannot work with."""

    def _check_config(self, config: ConfigDict) -> None:
        """Raises `UsageError` for settings elsewhere in the run's config that it cannot work with."""

    def _length_warnings(self, rounds: int, env_steps: int) -> list[str]:
        """A warning for each opening phase of its own that would last the whole of a run of this length."""
        return []

    def init(self, key: Array, returns: Array) -> AgentState:
        """The state before any learning. `returns` [2] are the worst and the best of the recorded episodes, if any."""
        raise NotImplementedError

    def from_base(self) -> dict[str, str]:
        """The nets of its state that start with the weights of the run `needs.base`, each with its name there."""
        return {}

    def with_data(self, state: AgentState, data: Replay) -> AgentState:
        """Fills in what `init`'s state takes from the recorded episodes. It runs once, when a run with some begins."""
        return state

    def first_memory(self, count: int) -> Tree:
        """What it carries from step to step while it acts, as arrays [count, ...] for `count` environments."""
        return ()

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        """Returns the actions [E], the next memory, and any arrays [E, ...] to keep in the transitions' `extras`."""
        raise NotImplementedError

    def remember(self, state: AgentState, replay: Replay, fresh: Transitions, key: Array) -> Replay:
        """Writes to the replay buffer, if it has one. It runs once a round, before `learn`, and during the warm-up too.

        `fresh` is the round's transitions [T, E]. Like the buffer's, they are not normalised.
        """
        return replay.adding(fresh)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        """Returns the next state, and arrays whose means are logged. It runs after each `rollout.length` steps."""
        raise NotImplementedError

    def input_layer(self) -> Callable[..., Array]:
        """The first part of each of its networks. Override it to read observations in another way."""
        return InputLayer(self.spec.arrays)

    def torso(self, layer_norm: bool = False) -> Callable[..., Array]:
        """The hidden layers of each of its networks, as `config.model` says. Override it for a module of your own."""
        return MLP(tuple(self.model.widths), self.model.activation, layer_norm)

    def mlp(self, outputs: int = 0, *, gain: float = 1.0, layer_norm: bool = False) -> Network:
        """A network of its input layer, its torso, and a linear head whose first weights are scaled by `gain`."""
        return Network(self.input_layer(), self.torso(layer_norm), LinearHead(outputs, gain) if outputs else None)

    @property
    def obs(self) -> Tree:
        """A batch of one observation, to initialise a network with."""
        return jax.tree.map(lambda array: jnp.zeros((1, *array.shape)), self.spec.observation)

    @property
    def action(self) -> Array:
        """A batch of one action as a vector, to initialise a critic with."""
        return jnp.zeros((1, self.spec.actions))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replaying(Agent):
    """An agent with a replay buffer.

    Attributes:
      capacity: how many transitions the buffer keeps.
      warmup: the environment steps before it begins to learn.
      batch: the transitions of an update.
      n_steps: how many rewards a target adds up before it bootstraps.
      data_share: the share of each batch that comes from recorded episodes, if there are any.
    """

    capacity: int = within(1_000_000, 1)
    warmup: int = within(5000, 0)
    batch: int = within(256, 1)
    n_steps: int = within(1, 1)
    data_share: float = within(0.5, 0, 1)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        least = rollout.envs * rollout.length
        require(self.capacity >= least, f"recipe.agent.capacity must hold a round's {least} transitions.")

    def sample(self, experience: Experience, key: Array) -> Transitions:
        """Draws [batch] transitions from the buffer, followed by those from recorded episodes. Offline, only those."""
        if not self.online:
            return self.drawn(experience, experience.data, jax.random.fold_in(key, 1), self.batch)
        recorded = 0 if experience.data is None else round(self.data_share * self.batch)
        parts = []
        if recorded < self.batch:
            replay_key = jax.random.fold_in(key, 0)
            parts.append(self.drawn(experience, experience.replay, replay_key, self.batch - recorded))
        if recorded:
            parts.append(self.drawn(experience, experience.data, jax.random.fold_in(key, 1), recorded))
        return _concatenated(parts)

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        """The [count] transitions that `sample` takes from one source."""
        return experience.sample(source, key, count, self.n_steps)


def _concatenated(batches: list[Transitions]) -> Transitions:
    """Joins batches, with only the extras that all of them have."""
    shared = set.intersection(*(set(batch.extras) for batch in batches))
    batches = [batch._replace(extras={name: batch.extras[name] for name in shared}) for batch in batches]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapper(Agent):
    """An agent around another, to change its rewards, its actions or what it remembers, whatever its method.

    By itself it changes nothing. Override any method, and call `super()` to reach the inner agent. The state has that
    agent's under "inner", and any further entries are the wrapper's own. `control_config(wrappers=...)` takes
    subclasses, whose settings appear under `recipe.wrappers.NAME`.

    Attributes:
      inner: the agent that it wraps, which may be another wrapper. The discount is that one's.
    """

    inner: Agent
    gamma: float = dataclasses.field(default=0.0, init=False)

    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete", "multi_discrete", "continuous", "hybrid")
    _section = "The wrapper's setting "

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", self.inner.gamma)
        super().__post_init__()

    def check(self, rollout: ConfigDict) -> None:
        self.inner.check(rollout)

    def init(self, key: Array, returns: Array) -> AgentState:
        return {"inner": self.inner.init(key, returns)}

    def with_data(self, state: AgentState, data: Replay) -> AgentState:
        return state | {"inner": self.inner.with_data(state["inner"], data)}

    def first_memory(self, count: int) -> Tree:
        return self.inner.first_memory(count)

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return self.inner.act(state["inner"], memory, seen, key, explore)

    def remember(self, state: AgentState, replay: Replay, fresh: Transitions, key: Array) -> Replay:
        return self.inner.remember(state["inner"], replay, fresh, key)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        inner, report = self.inner.learn(state["inner"], experience, key)
        return state | {"inner": inner}, report

    def _own_key(self, key: Array) -> Array:
        """A key for this wrapper alone. The inner agent keeps `key`, and so draws as it would without the wrapper."""
        return spare_key(key, len(layers_of(self)))


def layers_of(agent: Agent) -> list[Agent]:
    """An agent's wrappers from the outermost in, and last the method itself."""
    layers = [agent]
    while isinstance(layers[-1], Wrapper):
        layers.append(layers[-1].inner)
    return layers


def first_learning_round(agent: Agent, round_size: int) -> int:
    """The round, counted from 0, that completes any warm-up of an agent whose rounds have `round_size` steps."""
    warmup = getattr(layers_of(agent)[-1], "warmup", 0)
    return max(math.ceil(warmup / round_size) - 1, 0)


def info_keys_of(agent: Agent) -> list[str]:
    """Internal: the numbers of `info` that an agent, or any of its wrappers, learns from."""
    return sorted({name for layer in layers_of(agent) for name in layer.info_keys})
