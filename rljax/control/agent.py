"""What a control method is: an `Agent`, whose state holds a `Net` for each of its networks."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array
from ml_collections import ConfigDict

from rljax import optimizers
from rljax.control.networks.small import MLP
from rljax.control.replay import Experience
from rljax.control.simulators.simulators import Spec
from rljax.errors import require
from rljax.types import State, Transitions

Report = dict[str, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Net:
    """A network with its weights, Adam's moments, and perhaps the weights of a target network. Call it."""

    module: nn.Module = dataclasses.field(metadata={"static": True})
    params: dict[str, Array]
    moments: Any = None
    delayed: dict[str, Array] | None = None

    @classmethod
    def of(cls, module: nn.Module, key: Array, *inputs: Any, target: bool = False) -> "Net":
        params = traverse_util.flatten_dict(module.init(key, *inputs)["params"], sep="/")
        moments = optax.scale_by_adam().init(params)._asdict()  # type: ignore[attr-defined]
        return cls(module, params, moments, params if target else None)

    def __call__(self, *inputs: Any) -> Any:
        return self.module.apply({"params": traverse_util.unflatten_dict(self.params, sep="/")}, *inputs)

    @property
    def target(self) -> "Net":
        assert self.delayed
        return Net(self.module, self.delayed)

    def followed(self, share: Any) -> "Net":
        """With the target network moved by this share of the way to the trained one."""
        return dataclasses.replace(self, delayed=optax.incremental_update(self.params, self.delayed, share))

    def descend(
        self, loss: Callable[["Net"], tuple[Array, Report]], optimizer: Mapping[str, Any], scale: float = 1.0
    ) -> tuple["Net", Report]:
        """One update on `loss(net)`, at `scale` times the learning rate. Nothing but `net` gets a gradient."""
        gradient_of = jax.value_and_grad(lambda params: loss(Net(self.module, params)), has_aux=True)
        (value, report), gradient = gradient_of(self.params)
        settings = {**optimizer, "rate": scale * optimizer["rate"]}
        params, moments, norm = optimizers.apply(
            self.params, optax.ScaleByAdamState(**self.moments), gradient, settings
        )
        report = report | {"loss": value, "grad_norm": norm, "skipped_updates": ~jnp.isfinite(norm)}
        return Net(self.module, params, moments._asdict(), self.delayed), report


def together(**reports: Report) -> Report:
    """One report of several networks' updates, with each loss also under its network's name."""
    merged = {name: x for report in reports.values() for name, x in report.items()}
    merged |= {f"losses/{name}": report["loss"] for name, report in reports.items()}
    merged |= {name: sum(x[name].mean() for x in reports.values()) for name in ("loss", "skipped_updates")}  # type: ignore[misc]
    return merged | {"grad_norm": jnp.sqrt(sum(x["grad_norm"].mean() ** 2 for x in reports.values()))}


class Seen(NamedTuple):
    """What an agent acts on, in E environments."""

    obs: Array  # [E, ...] normalised
    first: Array  # [E] it begins an episode
    reward: Array  # [E] the environment's own, for the last action
    env_steps: Array  # that training has taken


def within(default: Any, least: float = -math.inf, most: float = math.inf) -> Any:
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
    """A subclass has `init`, `act` and `learn`, each pure and written for one seed. Its fields are its settings.

    Attributes:
      spec: the environment's spaces.
      model: `config.model`.
      gamma: the discount.
    """

    spec: Spec
    model: ConfigDict
    _: dataclasses.KW_ONLY
    gamma: float = within(0.99, 0, 1)

    online: ClassVar[bool] = True  # it acts while it trains
    needs_data: ClassVar[bool] = False
    discrete: ClassVar[tuple[bool, ...]] = (True, False)  # the kinds of action that it can take
    not_inherited: ClassVar[tuple[str, ...]] = ()  # parts of its state that `init_from` leaves alone

    def __post_init__(self) -> None:
        for name, (least, most) in _declared_bounds(type(self)).items():
            value = getattr(self, name)
            if isinstance(value, numbers.Real):
                wanted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                require(least <= float(value) <= most, f"recipe.agent.{name} must be {wanted}, not {value}.")

    def check(self, rollout: ConfigDict) -> None:
        """Refuses sizes that it cannot work with."""

    def init(self, key: Array, returns: Array) -> State:
        """`returns` [2] are the worst and the best of the recorded episodes, if there are any."""
        raise NotImplementedError

    def first_memory(self, count: int) -> Any:
        """What it carries from step to step in each of `count` environments."""
        return ()

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        """The actions, the next memory, and arrays [E, ...] for the `extras` of these transitions."""
        raise NotImplementedError

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        """Runs after each `rollout.length` steps. The means of the report's arrays are logged."""
        raise NotImplementedError

    def mlp(self, outputs: int = 0, **more: Any) -> MLP:
        return MLP(self.spec.shape, tuple(self.model.widths), self.model.activation, outputs, **more)

    @property
    def obs(self) -> Array:
        """An example, to make a network with."""
        return jnp.zeros((1, *self.spec.shape))

    @property
    def action(self) -> Array:
        return jnp.zeros((1, self.spec.actions))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replaying(Agent):
    """An agent with a replay buffer.

    Attributes:
      capacity: the transitions that it keeps.
      warmup: the environment steps before it begins to learn.
      batch: the transitions of an update.
      n_steps: how many rewards a target adds up before it bootstraps.
      data_share: of each batch comes from recorded episodes, if there are any.
    """

    capacity: int = within(1_000_000, 1)
    warmup: int = within(5000, 0)
    batch: int = within(256, 1)
    n_steps: int = within(1, 1)
    data_share: float = within(0.5, 0, 1)

    def check(self, rollout: ConfigDict) -> None:
        least = rollout.envs * rollout.length
        require(self.capacity >= least, f"recipe.agent.capacity must hold a round's {least} transitions.")

    def sample(self, experience: Experience, key: Array) -> Transitions:
        """[batch], with `extras["discount"]` for the value of `next_obs`."""
        recorded = round(self.data_share * self.batch) if experience.data else 0
        sources = zip((experience.replay, experience.data), (self.batch - recorded, recorded), strict=True)
        parts = [
            experience.sample(source, jax.random.fold_in(key, i), count, self.n_steps)
            for i, (source, count) in enumerate(sources)
            if count
        ]
        return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
