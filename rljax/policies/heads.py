"""What a recipe adds to a model: a critic, weights of its own, and readouts of the whole vocabulary."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rljax.config import Stage
from rljax.errors import require
from rljax.types import Field

DELAYED = "delayed"  # the name under which a recipe asks for the policy's delayed copy
READOUT_INPUTS = frozenset({"logprobs", "tokens", "stop_ids", "hidden", "head"})  # what every readout may ask for


def entropy(logprobs: jax.Array) -> jax.Array:
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


@dataclasses.dataclass(frozen=True)
class Critic:
    """A value head. `recipes.critic` says what each setting does."""

    separate: bool
    per_reward: bool
    values: int  # for each token
    rate_scale: float = dataclasses.field(compare=False)  # it is not compiled in


@dataclasses.dataclass(frozen=True)
class Heads:
    """The outputs of a policy beyond its log-probabilities.

    Attributes:
      readouts: by name, functions of the whole vocabulary's log-probabilities at one token.
      critic: gives `values`.
      head: makes further weights.
      models: the other models that readouts ask for.
    """

    readouts: tuple[tuple[str, Stage], ...] = (("entropy", Stage.of(entropy)),)
    critic: Critic | None = None
    head: Stage | None = None
    models: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, recipe: ConfigDict, fields: Mapping[str, Field], models: Collection[str] = (), rewards: int = 1
    ) -> "Heads":
        """The heads of a recipe whose batches have these `fields`, in a run with `models` and so many `rewards`."""
        models = {*models, *recipe.models}
        if recipe.delay:
            models.add(DELAYED)
        readouts = {name: Stage.of(fn) for name, fn in {"entropy": entropy, **recipe.readouts}.items()}
        asked = set()
        for name, stage in readouts.items():
            stage.check({*READOUT_INPUTS, *models, *fields})
            asked |= stage.needs - READOUT_INPUTS
            for array in stage.needs - READOUT_INPUTS - models:
                require(
                    fields[array].axes == "PGT",
                    f"The readout {name!r} asks for {array!r}, which is {fields[array].axes}. A readout runs on one "
                    "token at a time, so it takes only arrays that are [P, G, T, ...].",
                )
        critic = None
        if recipe.critic:
            values = rewards + 1 if recipe.critic.per_reward else 1
            critic = Critic(recipe.critic.separate, recipe.critic.per_reward, values, recipe.critic.rate_scale)
        head = Stage.of(recipe.head) if recipe.head else None
        return cls(tuple(readouts.items()), critic, head, frozenset(asked & models))

    def chosen(self, names: Collection[str]) -> dict[str, Stage]:
        """Internal: the readouts among `names`."""
        return {name: stage for name, stage in self.readouts if name in names}
