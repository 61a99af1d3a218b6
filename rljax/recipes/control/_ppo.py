"""PPO."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.advantages.control import truncated_gae
from rljax.control import (
    ACTION_KINDS,
    Agent,
    AgentState,
    ArraySpec,
    Experience,
    Net,
    Report,
    Seen,
    Transitions,
    Tree,
    within,
)
from rljax.control.networks import MLP, ActorCritic, InputLayer, LinearHead, Network, Policy
from rljax.errors import require

Step = TypeVar("Step")


class Minibatch(NamedTuple):
    """What PPO's loss reads of each step. Arrays are [T, rows, ...]."""

    obs: Tree
    first: Array
    action: Tree
    valid: Array
    old_logprobs: Array
    old_values: Array
    advantages: Array
    returns: Array
    extras: Report  # the transitions' own, for a subclass's loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Agent):
    """Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv:1707.06347.

    It has the details of Huang et al. 2022, "The 37 Implementation Details of PPO", except that a time limit
    bootstraps, that values are clipped only if `value_clip` is set, and that normalisation moves between rounds.
    Under `rollout.overlap` the old policy is the one that acted, a round earlier, and GAE is not corrected for that.

    Attributes:
      lam: GAE's lambda.
      clip: how far the ratio of an action's probabilities may move from 1.
      epochs: the passes over each round's transitions.
      minibatches: the updates of each pass.
    """

    lam: float = within(0.95, 0, 1)
    clip: float = within(0.2, 0)
    value_clip: float = within(math.inf, 0)
    value_coef: float = within(0.5, 0)
    entropy_coef: float = within(0.0, 0)
    epochs: int = within(4, 1)
    minibatches: int = within(4, 1)

    action_kinds = ACTION_KINDS

    @property
    def is_recurrent(self) -> bool:
        """Whether it has a memory, so that a minibatch must hold whole sequences."""
        return bool(jax.tree.leaves(self.first_memory(1)))

    def check(self, rollout: ConfigDict) -> None:
        rows = rollout.envs if self.is_recurrent else rollout.envs * rollout.length
        what = "rollout.envs" if self.is_recurrent else "rollout.envs * rollout.length"
        require(rows % self.minibatches == 0, f"recipe.agent.minibatches must divide {what}, which is {rows}.")

    def network(self) -> nn.Module | Callable[[nnx.Rngs], nnx.Module]:
        """The actor and the critic, as one module for `Net.of` that is called as `networks.ActorCritic` is."""
        return ActorCritic(Policy(self.mlp(self.spec.actions, gain=0.01), self.spec.action), self.mlp(1))

    def around(self, core: nn.Module, width: int) -> nn.Module:
        """A network with a `core` that has memory, after one layer that encodes and before the actor and the critic."""
        encoder = Network(self.input_layer(), MLP((width,), self.model.activation))
        from_core = InputLayer((ArraySpec((width,)),))
        actor = Network(from_core, self.torso(), LinearHead(self.spec.actions, gain=0.01))
        critic = Network(from_core, self.torso(), LinearHead(1))
        return ActorCritic(Policy(actor, self.spec.action), critic, encoder, core)

    def init(self, key: Array, returns: Array) -> AgentState:
        first = jnp.ones((1, 1), bool)
        return {"net": Net.of(self.network(), key, self.first_memory(1), _as_sequence(self.obs), first)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        memory, policy, _ = state["net"](memory, _as_sequence(seen.obs), seen.first[None])
        action = policy.sample(key) if explore else policy.mode()
        return jax.tree.map(lambda array: array[0], action), memory, {"logprobs": policy.logprob(action)[0]}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        net = state["net"]
        memory = experience.memory
        steps = experience.fresh
        assert steps is not None
        first = steps.extras["first"]
        old_logprobs = steps.extras["logprobs"]
        _, policy, values = net(memory, steps.obs, first)
        logprob_gap = jnp.abs(policy.logprob(steps.action) - old_logprobs)  # between acting and learning
        estimates, returns = self.credit(steps, values, self.next_values(net, memory, steps))
        rows = Minibatch(
            steps.obs, first, steps.action, steps.valid, old_logprobs, values, estimates, returns, steps.extras
        )
        if not self.is_recurrent:  # then each step is a sequence of its own, and can go into any minibatch
            rows = jax.tree.map(lambda array: array.reshape(1, -1, *array.shape[2:]), rows)

        def update(net: Net, chosen: Array) -> tuple[Net, Report]:
            batch = experience.shared(jax.tree.map(lambda array: array[:, chosen], rows), 1)
            first_memory = jax.tree.map(lambda array: array[chosen], memory)
            return net.descend(lambda net: self.loss(net, first_memory, batch), experience.optimizer)

        net, report = jax.lax.scan(update, net, self._minibatch_rows(rows.valid.shape[1], key))
        return {"net": net}, report | {"logprob_gap": logprob_gap}

    def _minibatch_rows(self, count: int, key: Array) -> Array:
        """Which of `count` rows each update has: [epochs * minibatches, rows]. Each epoch shuffles them anew."""
        orders = jax.vmap(lambda key: jax.random.permutation(key, count))(jax.random.split(key, self.epochs))
        return orders.reshape(self.epochs * self.minibatches, -1)

    def next_values(self, net: Net, memory: Tree, steps: Transitions) -> Array:
        """The value [T, E] of each `next_obs`, with the memory of the episode that it belongs to."""
        if not self.is_recurrent:
            _, _, values = net(memory, steps.next_obs, steps.ended)
            return values

        def look_ahead(memory: Tree, step: Transitions) -> tuple[Tree, Array]:
            step = _as_sequence(step)
            memory, _, _ = net(memory, step.obs, step.extras["first"])
            _, _, values = net(memory, step.next_obs, jnp.zeros_like(step.ended))
            return memory, values[0]

        _, values = jax.lax.scan(look_ahead, memory, steps)
        return values

    def credit(self, steps: Transitions, values: Array, next_values: Array) -> tuple[Array, Array]:
        """The advantages and the returns [T, E]."""
        flags = steps.terminated, steps.truncated, steps.valid
        return truncated_gae(steps.reward, values, next_values, *flags, gamma=self.gamma, lam=self.lam)

    def loss(self, net: Net, memory: Tree, batch: Minibatch) -> tuple[Array, Report]:
        """The loss of one minibatch, and the means of its terms."""
        _, policy, values = net(memory, batch.obs, batch.first)
        logprobs = policy.logprob(batch.action)
        whitened = advantages.whiten(batch.advantages, batch.valid)
        terms = {
            "losses/policy": losses.ppo_clip(logprobs, batch.old_logprobs, whitened, low=self.clip, high=self.clip),
            "losses/value": losses.value_clip(values, batch.old_values, batch.returns, clip=self.value_clip),
            "entropy": policy.entropy(),
            "kl": batch.old_logprobs - logprobs,
        }
        count = jnp.maximum(batch.valid.sum(), 1)
        means = {name: term.sum(where=batch.valid) / count for name, term in terms.items()}
        loss = means["losses/policy"] + self.value_coef * means["losses/value"] - self.entropy_coef * means["entropy"]
        return loss, means


def _as_sequence(step: Step) -> Step:
    """Gives the arrays [E, ...] of one step an axis of time: [1, E, ...]."""
    return jax.tree.map(lambda array: array[None], step)
