"""A learned correction to a cloned policy."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rljax.advantages.control import td_target
from rljax.control import AgentState, Experience, Net, Report, Seen, Transitions, Tree, within
from rljax.recipes.control._bc import BC
from rljax.recipes.control._critics import critic_rounds_warnings
from rljax.recipes.control._sac import SAC


@dataclasses.dataclass(frozen=True, kw_only=True)
class Residual(SAC):
    """Ankile et al. 2025, "Residual Off-Policy RL for Finetuning Behavior Cloning Policies", arXiv:2509.19301.

    It has `SAC`'s critics, without the entropy. The base is a `bc` run, which proposes one action at a time rather than
    a chunk. The warm-up explores with the usual noise.

    Attributes:
      reach: the most that a correction moves an action.
      noise: the deviation of exploration, and of the noise on a target's action, which is clipped at 0.3.
      actor_scale: multiplies the learning rate of the correction.
      critic_rounds: in this many first rounds, only the critics learn.
    """

    updates: int = 4
    critics: int = 10
    layer_norm: bool = True
    n_steps: int = 3
    entropy_scale: float = dataclasses.field(default=0.0, init=False)  # not a setting here
    reach: float = within(0.1, 0)
    noise: float = within(0.05, 0)
    actor_scale: float = within(0.01, 0)
    critic_rounds: int = within(7500, 0)

    needs_data = True

    def _length_warnings(self, rounds: int, env_steps: int) -> list[str]:
        return critic_rounds_warnings(self.critic_rounds, rounds)

    def from_base(self) -> dict[str, str]:
        return {"base": "actor"}

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        base = BC(self.spec, self.model).init(key, returns)["actor"]  # the learner puts that run's weights into it
        actor = Net.of(self.mlp(self.spec.actions, gain=0), actor_key, self.obs, self.action, target=True)
        return {"base": base.frozen(), "actor": actor, "critic": self.critic(critic_key)}

    def corrected(self, base: Net, actor: Net, obs: Tree, noise: ArrayLike = 0.0) -> Array:
        """The base's likeliest action, plus the actor's correction and `noise`."""
        proposed = base(obs).mode()
        return jnp.clip(proposed + self.reach * jnp.tanh(actor(obs, proposed)) + noise, -1, 1)

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        noise = self.noise * jax.random.normal(key, (len(seen.first), self.spec.actions)) if explore else 0.0
        return self.corrected(state["base"], state["actor"], seen.obs, noise), memory, {}

    def targets(self, state: AgentState, critic: Net, batch: Transitions, key: Array) -> Array:
        noise_key, subset_key = jax.random.split(key)
        noise = self.noise * jax.random.normal(noise_key, (len(batch.reward), self.spec.actions))
        action = self.corrected(state["base"], state["actor"].target, batch.next_obs, jnp.clip(noise, -0.3, 0.3))
        next_q = self.least(critic.target(batch.next_obs, action)[..., 0], subset_key)
        return td_target(batch.reward, batch.extras["discount"], next_q)

    def improve(
        self, state: AgentState, obs: Tree, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[AgentState, dict[str, Report]]:
        """Updates the correction on `obs`, by the deterministic policy gradient of the critics' mean."""

        def loss(actor: Net) -> tuple[Array, Report]:
            return -state["critic"](obs, self.corrected(state["base"], actor, obs)).mean(), {}

        scale = jnp.where(experience.round >= self.critic_rounds, self.actor_scale, 0.0)
        actor, report = state["actor"].descend(loss, experience.optimizer, scale)
        return state | {"actor": actor.followed(self.polyak)}, {"actor": report}
