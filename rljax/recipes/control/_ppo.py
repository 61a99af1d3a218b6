"""PPO."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.control.agent import Agent, Net, Report, Seen, within
from rljax.control.networks.small import ActorCritic, Policy
from rljax.control.replay import Experience
from rljax.errors import require
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Agent):
    """Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv:1707.06347.

    It has the details of Huang et al. 2022, "The 37 Implementation Details of PPO", except that a time limit
    bootstraps, that values are clipped only if `value_clip` is set, and that normalisation moves between rounds.
    """

    lam: float = within(0.95, 0, 1)
    clip: float = within(0.2, 0)
    value_clip: float = within(math.inf, 0)
    value_coef: float = within(0.5, 0)
    entropy_coef: float = within(0.0, 0)
    epochs: int = within(4, 1)
    minibatches: int = within(4, 1)

    def check(self, rollout: ConfigDict) -> None:
        rows, what = (
            (rollout.envs, "") if self.first_memory(1) else (rollout.envs * rollout.length, " * rollout.length")
        )
        require(
            rows % self.minibatches == 0, f"recipe.agent.minibatches must divide rollout.envs{what}, which is {rows}."
        )

    def network(self) -> nn.Module:
        return ActorCritic(Policy(self.mlp(self.spec.actions, gain=0.01), self.spec.discrete), self.mlp(1))

    def init(self, key: Array, returns: Array) -> State:
        return {"net": Net.of(self.network(), key, self.first_memory(1), self.obs[None], jnp.ones((1, 1), bool))}

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        memory, policy, _ = state["net"](memory, seen.obs[None], seen.first[None])
        action = policy.sample(key) if explore else policy.mode()
        return action[0], memory, {"logprobs": policy.logprob(action)[0]}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        net = state["net"]
        steps = experience.fresh
        memory = experience.memory
        _, policy, values = net(memory, steps.obs, steps.extras["first"])
        gap = jnp.abs(policy.logprob(steps.action) - steps.extras["logprobs"])
        credit, returns = self.credit(steps, values, self.next_values(net, memory, steps))
        rows = dict(
            obs=steps.obs, action=steps.action, valid=steps.valid, values=values, credit=credit, returns=returns
        )
        rows |= {name: steps.extras[name] for name in ("first", "logprobs")}
        if not memory:  # then each step can go into any minibatch
            rows = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), rows)

        def update(net: Net, chosen: Array) -> tuple[Net, Report]:
            batch = experience.shared(jax.tree.map(lambda x: x[:, chosen], rows), 1)
            start = jax.tree.map(lambda x: x[chosen], memory)
            return net.descend(lambda net: self.loss(net, start, batch), experience.optimizer)

        orders = jax.vmap(lambda key: jax.random.permutation(key, rows["valid"].shape[1]))
        chosen = orders(jax.random.split(key, self.epochs)).reshape(self.epochs * self.minibatches, -1)
        net, report = jax.lax.scan(update, net, chosen)
        return {"net": net}, report | {"logprob_gap": gap}

    def next_values(self, net: Net, memory: Any, steps: Transitions) -> Array:
        """[T, E], of each `next_obs` within its own episode."""
        if not memory:
            return net(memory, steps.next_obs, steps.ended)[2]

        def look_ahead(memory: Any, step: Transitions) -> tuple[Any, Array]:
            memory = net(memory, step.obs[None], step.extras["first"][None])[0]
            return memory, net(memory, step.next_obs[None], jnp.zeros_like(step.ended)[None])[2][0]

        return jax.lax.scan(look_ahead, memory, steps)[1]

    def credit(self, steps: Transitions, values: Array, next_values: Array) -> tuple[Array, Array]:
        """Advantages and returns [T, E]. Where an episode or the round is cut off, a value stands for the rest."""
        last = steps.ended.at[-1].set(True)
        rewards = steps.reward + jnp.where(last & ~steps.terminated, self.gamma * next_values, 0)
        discounts: Any = self.gamma * ~last.T
        credit, returns = advantages.gae(rewards.T, values.T, steps.valid.T, gamma=discounts, lam=self.lam)
        return credit.T, returns.T

    def loss(self, net: Net, memory: Any, batch: dict[str, Array]) -> tuple[Array, Report]:
        _, policy, values = net(memory, batch["obs"], batch["first"])
        logprobs = policy.logprob(batch["action"])
        credit = advantages.whiten(batch["credit"], batch["valid"])
        terms = {
            "losses/policy": losses.ppo_clip(logprobs, batch["logprobs"], credit, low=self.clip, high=self.clip),
            "losses/value": losses.value_clip(values, batch["values"], batch["returns"], clip=self.value_clip),
            "entropy": policy.entropy(),
            "kl": batch["logprobs"] - logprobs,
        }
        means = {name: x.sum(where=batch["valid"]) / jnp.maximum(batch["valid"].sum(), 1) for name, x in terms.items()}
        loss = means["losses/policy"] + self.value_coef * means["losses/value"] - self.entropy_coef * means["entropy"]
        return loss, means

    def around(self, core: nn.Module, width: int) -> nn.Module:
        """A network with a `core` that has memory, between a layer that encodes and the two heads."""
        head = self.mlp().copy(shape=(width,))
        actor = Policy(head.copy(outputs=self.spec.actions, gain=0.01), self.spec.discrete)
        return ActorCritic(actor, head.copy(outputs=1), self.mlp().copy(widths=(width,)), core)
