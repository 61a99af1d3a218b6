"""Imitation from a few expert episodes and many others, without rewards."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control.agent import within
from rljax.control.replay import Experience
from rljax.errors import require
from rljax.recipes.control._f_dvl import gumbel_loss
from rljax.recipes.control._iql import IQL
from rljax.types import Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReCOIL(IQL):
    """Sikchi et al. 2023, "Dual RL", arXiv:2302.08560. Q is high on the expert's steps, and consistent elsewhere.

    The paper raises Q on the expert and lowers it on the policy without bound. As in published implementations, this
    has the bounds of LS-IQ (Al-Hafez et al. 2023, arXiv:2303.00599) instead: Q is drawn to `bound / (1 - gamma)` on the
    expert's steps, and any other step earns `-bound`, for ever if it terminates. So it suits tasks where ending is
    failing. V and the actor learn from an even mixture.

    Attributes:
      expert_share: without `data.expert_path`, this share of the episodes, by return, are the expert's.
      temperature: of the soft maximum of Q that V learns.
    """

    expert_share: float = within(0.1, 1e-9, 1)
    bound: float = within(2.0, 0)
    temperature: float = within(5.0, 0)
    beta: float = 0.1
    layer_norm: bool = True
    expectile: float = dataclasses.field(default=0.0, init=False)

    def check(self, rollout: ConfigDict) -> None:
        require(self.gamma < 1 and self.batch % 2 == 0, "ReCOIL needs a gamma below 1, and an even batch.")

    def sample(self, experience: Experience, key: Array) -> Transitions:
        """The expert's half comes first."""
        sources = zip((experience.expert, experience.data), jax.random.split(key), strict=True)
        return jax.tree.map(lambda *x: jnp.concatenate(x), *(experience.sample(*x, self.batch // 2) for x in sources))

    def value_loss(self, advantages: Any) -> Array:
        return gumbel_loss(advantages / self.temperature)

    def critic_loss(self, q: Any, batch: Transitions, next_values: Array) -> Array:
        most = self.bound / (1 - self.gamma)
        others = -self.bound + self.gamma * jnp.where(batch.terminated, -most, next_values)
        return jnp.square(q - others.at[: len(others) // 2].set(most)).mean(1).sum()
