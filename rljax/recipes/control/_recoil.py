"""Imitation from a few expert episodes and many others, without rewards."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import recoil_target
from rljax.control import Experience, Transitions, within
from rljax.errors import require
from rljax.losses.control import gumbel_regression, squared_td_error
from rljax.recipes.control._iql import IQL


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReCOIL(IQL):
    """Sikchi et al. 2023, "Dual RL", arXiv:2302.08560. Q is high on the expert's steps, and consistent elsewhere.

    The paper raises Q on the expert and lowers it on the policy without bound. As in published implementations, this
    has the bounds of LS-IQ (Al-Hafez et al. 2023, arXiv:2303.00599) instead: Q is drawn to `bound / (1 - gamma)` on the
    expert's steps, and any other step earns `-bound`, for ever if it terminates. So it suits tasks where ending is
    failing. V and the actor learn from an even mixture.

    Attributes:
      expert_share: without `data.expert_path`, this share of the episodes, by return, are the expert's.
      bound: the size of the implied rewards.
      temperature: V learns the soft maximum of Q at this temperature.
    """

    expert_share: float = within(0.1, 1e-9, 1)
    bound: float = within(2.0, 0)
    temperature: float = within(5.0, 0)
    beta: float = 0.1
    layer_norm: bool = True
    expectile: float = dataclasses.field(default=0.0, init=False)  # not a setting here

    def check(self, rollout: ConfigDict) -> None:
        require(self.gamma < 1 and self.batch % 2 == 0, "ReCOIL needs a gamma below 1, and an even batch.")

    def sample(self, experience: Experience, key: Array) -> Transitions:
        """Draws the first half of a batch from the expert's episodes, and the second from all."""
        expert_key, data_key = jax.random.split(key)
        expert = experience.sample(experience.expert, expert_key, self.batch // 2)
        others = experience.sample(experience.data, data_key, self.batch // 2)
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), expert, others)

    def value_loss(self, advantages: Array) -> Array:
        return gumbel_regression(advantages, temperature=self.temperature).mean()

    def critic_loss(self, q: Array, batch: Transitions, next_values: Array) -> Array:
        is_expert = jnp.arange(len(next_values)) < len(next_values) // 2
        targets = recoil_target(is_expert, batch.terminated, next_values, gamma=self.gamma, bound=self.bound)
        return squared_td_error(q, targets).mean(1).sum()
