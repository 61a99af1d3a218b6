"""Implicit Q-learning."""

import dataclasses

import jax
from jax import Array

from rljax.advantages.control import advantage_weights, td_target
from rljax.control import AgentState, Experience, Net, Report, Transitions, merge_reports, within
from rljax.control.networks import Ensemble
from rljax.losses.control import expectile_regression, squared_td_error
from rljax.recipes.control._bc import BC


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(BC):
    """Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning", arXiv:2110.06169.

    The learning rate's schedule holds for all three networks, where the authors decay only the actor's.

    Attributes:
      expectile: the value network learns this expectile of Q.
      beta: an action is cloned with the weight `exp(beta * advantage)`, up to 100.
      polyak: the share of the way that the target critics move after each update.
      layer_norm: whether the critics and the value network have it.
    """

    expectile: float = within(0.7, 0, 1)
    beta: float = within(3.0, 0)
    polyak: float = within(0.005, 0, 1)
    layer_norm: bool = False

    def init(self, key: Array, returns: Array) -> AgentState:
        critic_key, value_key, actor_key = jax.random.split(key, 3)
        network = self.mlp(1, layer_norm=self.layer_norm)
        critic = Net.of(Ensemble(network, 2), critic_key, self.obs, self.action, target=True)
        value = Net.of(network, value_key, self.obs)
        return super().init(actor_key, returns) | {"critic": critic, "value": value}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch = self.sample(experience, key)
        action = self.spec.action.as_vector(batch.action)
        q = state["critic"].target(batch.obs, action)[..., 0].min(0)

        def value_loss(value: Net) -> tuple[Array, Report]:
            return self.value_loss(q - value(batch.obs)[:, 0]), {}

        value, value_report = state["value"].descend(value_loss, experience.optimizer)
        weights = advantage_weights(q, value(batch.obs)[:, 0], beta=self.beta)
        actor, actor_report = self.imitate(state["actor"], batch, weights, experience)
        next_values = value(batch.next_obs)[:, 0]

        def critic_loss(critic: Net) -> tuple[Array, Report]:
            return self.critic_loss(critic(batch.obs, action)[..., 0], batch, next_values), {"q": q.mean()}

        critic, critic_report = state["critic"].descend(critic_loss, experience.optimizer)
        state = {"actor": actor, "critic": critic.followed(self.polyak), "value": value}
        return state, merge_reports(value=value_report, actor=actor_report, critic=critic_report)

    def sample(self, experience: Experience, key: Array) -> Transitions:
        """Draws the [batch] transitions of an update."""
        return experience.sample(experience.data, key, self.batch)

    def value_loss(self, advantages: Array) -> Array:
        """The value network's loss, from the target critics' Q minus the value [batch]."""
        return expectile_regression(advantages, expectile=self.expectile).mean()

    def critic_loss(self, q: Array, batch: Transitions, next_values: Array) -> Array:
        """The sum of the two critics' losses, from their `q` [2, batch]."""
        targets = td_target(batch.reward, batch.extras["discount"], next_values)
        return squared_td_error(q, targets).mean(1).sum()
