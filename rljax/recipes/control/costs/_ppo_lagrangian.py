"""PPO with a critic of costs and a Lagrange multiplier."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages import masked_mean
from rljax.control import AgentState, Experience, Net, Report, Transitions, merge_reports
from rljax.control.costs import Lagrangian, step_costs
from rljax.control.keys import spare_key
from rljax.recipes.control._ppo import PPO


@dataclasses.dataclass(frozen=True, kw_only=True)
class LagrangianPPO(Lagrangian, PPO):  # type: ignore[override]
    """Ray et al. 2019, "Benchmarking Safe Exploration in Deep Reinforcement Learning".

    A second critic learns the discounted cost, and the policy follows `advantage - multiplier * cost_advantage`. That
    difference is whitened, which takes the place of dividing it by `1 + multiplier`. The multiplier has the PID
    controller of `Lagrangian`, which describes its settings, where the paper's follows its gradient.

    Attributes:
      initial: it starts high, since a policy that has settled on a costly way no longer explores the others.
    """

    initial: float = 1.0

    def init(self, key: Array, returns: Array) -> AgentState:
        cost_critic = Net.of(self.mlp(1, gain=0.01), spare_key(key), self.obs)
        return super().init(key, returns) | {"cost_critic": cost_critic, "multiplier": self.first_multiplier()}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        policy_key, cost_key = jax.random.split(key)
        multiplier, own_report = self.next_multiplier(state["multiplier"], experience)
        steps = experience.fresh
        assert steps is not None
        critic = state["cost_critic"]
        costs = steps._replace(reward=step_costs(steps, self.cost))
        cost_advantages, cost_returns = super().credit(costs, critic(steps.obs)[..., 0], critic(steps.next_obs)[..., 0])
        fined = steps._replace(extras=steps.extras | {"fine": self.price(multiplier, experience) * cost_advantages})
        state, report = super().learn(state, dataclasses.replace(experience, fresh=fined), policy_key)
        critic, critic_report = self._fit_costs(critic, experience, cost_returns, cost_key)
        state = state | {"cost_critic": critic, "multiplier": multiplier}
        return state, merge_reports(ppo=report, cost_critic=critic_report) | own_report

    def credit(self, steps: Transitions, values: Array, next_values: Array) -> tuple[Array, Array]:
        """The advantages of the reward less those of the cost at its price, and the returns of the reward: [T, E]."""
        estimates, returns = super().credit(steps, values, next_values)
        return estimates - steps.extras["fine"], returns

    def _fit_costs(self, critic: Net, experience: Experience, returns: Array, key: Array) -> tuple[Net, Report]:
        """Trains the critic of costs towards `returns` [T, E], with as many updates as the policy has."""
        steps = experience.fresh
        assert steps is not None
        rows = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), (steps.obs, returns, steps.valid))

        def update(critic: Net, chosen: Array) -> tuple[Net, Report]:
            obs, targets, valid = experience.shared(jax.tree.map(lambda array: array[chosen], rows), 0)

            def loss(critic: Net) -> tuple[Array, Report]:
                errors = 0.5 * jnp.square(critic(obs)[..., 0] - targets)
                return masked_mean(errors, valid), {}

            return critic.descend(loss, experience.optimizer)

        return jax.lax.scan(update, critic, self._minibatch_rows(returns.size, key))
