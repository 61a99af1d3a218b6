"""A learned correction to a cloned policy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control.agent import Net, Report, Seen, within
from rljax.control.replay import Experience
from rljax.recipes.control._bc import BC
from rljax.recipes.control._sac import SAC
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Residual(SAC):
    """Ankile et al. 2025, "Residual Off-Policy RL for Finetuning Behavior Cloning Policies", arXiv:2509.19301.

    It has `SAC`'s critics, without the entropy. The base is a `bc` run, which proposes one action at a time rather than
    a chunk. The warm-up explores with the usual noise.

    Attributes:
      reach: the most that a correction moves an action.
      noise: the deviation of exploration, and of the noise on a target's action, which is clipped at 0.3.
      actor_scale: of the learning rate, for the correction.
      critic_rounds: in which only the critics learn, counted from the start.
    """

    updates: int = 4
    critics: int = 10
    layer_norm: bool = True
    n_steps: int = 3
    entropy_scale: float = dataclasses.field(default=0.0, init=False)
    reach: float = within(0.1, 0)
    noise: float = within(0.05, 0)
    actor_scale: float = within(0.01, 0)
    critic_rounds: int = within(7500, 0)

    needs_data = True

    def init(self, key: Array, returns: Array) -> State:
        keys = jax.random.split(key)
        base = BC(self.spec, self.model).init(key, returns)["actor"]
        actor = Net.of(self.mlp(self.spec.actions, gain=0), keys[0], self.obs, self.action, target=True)
        return {"base": Net(base.module, base.params), "actor": actor, "critic": self.critic(keys[1])}

    def corrected(self, base: Net, actor: Net, obs: Array, noise: Any = 0.0) -> Array:
        proposed = base(obs).mode()
        return jnp.clip(proposed + self.reach * jnp.tanh(actor(obs, proposed)) + noise, -1, 1)

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        noise = explore * self.noise * jax.random.normal(key, (len(seen.obs), self.spec.actions))
        return self.corrected(state["base"], state["actor"], seen.obs, noise), memory, {}

    def targets(self, state: State, critic: Any, batch: Transitions, key: Array) -> Array:
        keys = jax.random.split(key)
        noise = jnp.clip(self.noise * jax.random.normal(keys[0], batch.action.shape), -0.3, 0.3)
        action = self.corrected(state["base"], state["actor"].target, batch.next_obs, noise)
        later = self.least(critic.target(batch.next_obs, action)[..., 0], keys[1])
        return batch.reward + batch.extras["discount"] * later

    def improve(
        self, state: State, obs: Array, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[State, dict[str, Report]]:
        def loss(actor: Net) -> tuple[Array, Report]:
            return -state["critic"](obs, self.corrected(state["base"], actor, obs)).mean(), {}

        scale: Any = self.actor_scale * (experience.round >= self.critic_rounds)
        actor, report = state["actor"].descend(loss, experience.optimizer, scale)
        return state | {"actor": actor.followed(self.polyak)}, {"actor": report}
