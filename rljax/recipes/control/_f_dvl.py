"""Dual value learning."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from rljax.control.agent import within
from rljax.errors import require, unknown
from rljax.recipes.control._iql import IQL
from rljax.types import Transitions

_DIVERGENCES = ("chi_square", "total_variation", "reverse_kl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FDVL(IQL):
    """Sikchi et al. 2023, "Dual RL", arXiv:2302.08560: `IQL`, with a loss for V that comes from an f-divergence.

    The losses are those of the authors' code.

    Attributes:
      lam: the nearer to 1, the nearer V is to the best Q.
      temperature: takes its place under "reverse_kl", which is extreme Q-learning.
    """

    divergence: str = "chi_square"
    lam: float = within(0.7, 0, 1)
    temperature: float = within(2.0, 0)
    layer_norm: bool = True
    expectile: float = dataclasses.field(default=0.0, init=False)

    def check(self, rollout: ConfigDict) -> None:
        if self.divergence not in _DIVERGENCES:
            raise unknown("recipe.agent.divergence", self.divergence, _DIVERGENCES)
        bounded = self.divergence != "total_variation" or self.lam >= 0.5
        require(bounded, "Under total_variation, recipe.agent.lam must be at least 0.5, or the loss has no minimum.")

    def value_loss(self, advantages: Any) -> Array:
        if self.divergence == "reverse_kl":
            return gumbel_loss(advantages / self.temperature)
        conjugate = advantages + advantages**2 / 4 if self.divergence == "chi_square" else advantages
        return (self.lam * jnp.maximum(conjugate, 0) - (1 - self.lam) * advantages).mean()

    def critic_loss(self, q: Any, batch: Transitions, next_values: Array) -> Array:
        return optax.huber_loss(q - batch.reward - batch.extras["discount"] * next_values, delta=20).mean(1).sum()


def gumbel_loss(x: Array) -> Array:
    """The mean of `exp(x) - x - 1`, with `x` held below 7, and scaled down by the largest `exp(x)`."""
    x = jnp.minimum(x, 7)
    return (jnp.exp(x) - x - 1).mean() * jnp.exp(-jax.lax.stop_gradient(jnp.maximum(x.max(), -1)))
