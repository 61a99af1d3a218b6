"""SAC with a critic of costs and a Lagrange multiplier."""

import dataclasses

import jax
from jax import Array

from rljax.control import AgentState, Experience, Net, Report, Tree, within
from rljax.control.costs import CostCritic, Lagrangian, costs_as_rewards
from rljax.control.keys import spare_key
from rljax.control.networks import Gaussian
from rljax.recipes.control._sac import SAC


@dataclasses.dataclass(frozen=True, kw_only=True)
class LagrangianSAC(Lagrangian, SAC):  # type: ignore[override]
    """SAC-Lagrangian, as in Ji et al. 2023, "OmniSafe", arXiv:2305.09304.

    A further critic learns the discounted cost, without the entropy, and the actor follows
    `Q - multiplier * cost_Q`. So a new multiplier acts at once, where under `CostLimit` the critics must first learn
    it. The multiplier has the PID controller of `Lagrangian`, which describes its settings, where OmniSafe's follows
    its gradient. The actor's loss is not divided by `1 + multiplier`, since Adam undoes a scale.

    Attributes:
      cost_critics: how many there are. The highest estimate counts.
    """

    cost_critics: int = within(1, 1)

    @property
    def _costs(self) -> CostCritic:
        return CostCritic(self, self.cost_critics, self.polyak)

    def init(self, key: Array, returns: Array) -> AgentState:
        cost_critic = self._costs.init(spare_key(key))
        return super().init(key, returns) | {"cost_critic": cost_critic, "multiplier": self.first_multiplier()}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        multiplier, own_report = self.next_multiplier(state["multiplier"], experience)
        state, report = super().learn(state | {"multiplier": multiplier}, experience, key)
        return state, report | own_report

    def improve(
        self, state: AgentState, obs: Tree, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[AgentState, dict[str, Report]]:
        """Updates the critic of costs, and then the actor and the temperature on values less the priced costs."""
        cost_key, actor_key = jax.random.split(key)
        cost_critic, cost_report = self._fit_costs(state, experience, cost_key)
        price = self.price(state["multiplier"], experience)
        critic = state["critic"]

        def fined(obs: Tree, action: Array) -> Array:
            return critic(obs, action) - price * self._costs.values(cost_critic, obs, action)[:, None]

        state, reports = super().improve(state | {"critic": fined}, obs, experience, actor_key, alpha_scale)
        return state | {"critic": critic, "cost_critic": cost_critic}, reports | {"cost_critic": cost_report}

    def _fit_costs(self, state: AgentState, experience: Experience, key: Array) -> tuple[Net, Report]:
        costs = costs_as_rewards(experience, self.cost, self.gamma)

        def update(critic: Net, keys: Array) -> tuple[Net, Report]:
            batch_key, action_key = keys
            batch = self.sample(costs, batch_key)
            next_action, _ = Gaussian.from_outputs(state["actor"](batch.next_obs)).squashed(action_key)
            return self._costs.update(critic, batch, next_action, experience.optimizer)

        return jax.lax.scan(update, state["cost_critic"], jax.random.split(key, (self.updates, 2)))
