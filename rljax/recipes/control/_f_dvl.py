"""Dual value learning."""

import dataclasses

from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import td_target
from rljax.control import Transitions, within
from rljax.errors import require, unknown
from rljax.losses.control import chi_square_dual, gumbel_regression, huber_td_error, total_variation_dual
from rljax.recipes.control._iql import IQL

_DIVERGENCES = ("chi_square", "total_variation", "reverse_kl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FDVL(IQL):
    """Sikchi et al. 2023, "Dual RL", arXiv:2302.08560: `IQL`, with a loss for V that comes from an f-divergence.

    The losses are those of the authors' code.

    Attributes:
      divergence: "chi_square", "total_variation", or "reverse_kl", which is extreme Q-learning.
      lam: the nearer to 1, the nearer V is to the best Q.
      temperature: takes the place of `lam` under "reverse_kl".
    """

    divergence: str = "chi_square"
    lam: float = within(0.7, 0, 1)
    temperature: float = within(2.0, 0)
    layer_norm: bool = True
    expectile: float = dataclasses.field(default=0.0, init=False)  # not a setting here

    def check(self, rollout: ConfigDict) -> None:
        if self.divergence not in _DIVERGENCES:
            raise unknown("recipe.agent.divergence", self.divergence, _DIVERGENCES)
        bounded = self.divergence != "total_variation" or self.lam >= 0.5
        require(bounded, "Under total_variation, recipe.agent.lam must be at least 0.5, or the loss has no minimum.")

    def value_loss(self, advantages: Array) -> Array:
        if self.divergence == "reverse_kl":
            return gumbel_regression(advantages, temperature=self.temperature).mean()
        if self.divergence == "chi_square":
            return chi_square_dual(advantages, lam=self.lam).mean()
        return total_variation_dual(advantages, lam=self.lam).mean()

    def critic_loss(self, q: Array, batch: Transitions, next_values: Array) -> Array:
        targets = td_target(batch.reward, batch.extras["discount"], next_values)
        return huber_td_error(q, targets, delta=20).mean(1).sum()
