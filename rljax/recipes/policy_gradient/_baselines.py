"""Methods that differ in what a reward is measured against.

Each takes one update a batch, so no clip fires until `recipe.minibatches` is set.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import centred, kl_penalised, less_kl, like_grpo, online, policy_terms
from rljax.types import Rollouts


def rloo() -> ConfigDict:
    """REINFORCE on whole responses, against the mean of the group's others, with the KL penalty in the reward."""
    return online(
        derive=dict(rewards=less_kl, advantages=advantages.leave_one_out),
        losses=policy_terms(losses.reinforce, losses.sequence_sum),
    )


def reinforce_pp() -> ConfigDict:
    """PPO without a critic: each token's return, KL penalty included, whitened over the batch. It needs no groups."""
    return online(
        derive={"token_rewards,kl_coef": kl_penalised, "advantages": whitened_returns},
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def whitened_returns(token_rewards: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    return advantages.whiten(advantages.gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma)[1], mask)


def remax() -> ConfigDict:
    """REINFORCE against the reward of a greedy response, which is not trained on. There is no KL penalty."""
    return online(
        collect=with_greedy_rewards,
        derive=dict(advantages=above_greedy),
        losses=policy_terms(losses.reinforce, losses.sequence_sum),
    )


@adds(greedy_rewards=1)
def with_greedy_rewards(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    batch = rollout(tasks)
    greedy = rollout(tasks, group_size=1, temperature=0.0)
    return batch.replace(valid=batch.valid & greedy.valid).adding(greedy_rewards=greedy.rewards[:, 0])


def above_greedy(rewards: Array, greedy_rewards: Array) -> Array:
    return rewards - greedy_rewards[:, None]


def dr_grpo() -> ConfigDict:
    """GRPO without its two divisions: by the group's spread, and by the response's own length."""
    return online(derive=centred(), losses=policy_terms(losses.ppo_clip, losses.constant_length))


def lite_ppo() -> ConfigDict:
    """The group's mean, the whole batch's spread, and a mean over tokens."""
    return online(derive=dict(advantages=batch_scaled), losses=policy_terms(losses.ppo_clip, losses.token_mean))


@compares_group
def batch_scaled(rewards: Array, valid: Array) -> Array:
    return advantages.group_relative(rewards, valid, scale=False) / (_batch_spread(rewards, valid) + 1e-6)


def _batch_spread(x: Array, valid: Array) -> Array:
    deviations = advantages.group_relative(x.ravel(), valid.ravel(), scale=False)
    return jnp.sqrt(jnp.square(deviations).sum() / jnp.maximum(valid.sum() - 1, 1))


def opo() -> ConfigDict:
    """Exactly on-policy, against the group's mean reward weighted by length."""
    return online(derive=dict(advantages=length_weighted), losses=policy_terms(losses.reinforce, losses.token_mean))


@compares_group
def length_weighted(rewards: Array, valid: Array, mask: Array) -> Array:
    deviations = advantages.group_relative(rewards, valid, scale=False)
    lengths = mask.sum(-1)
    return deviations - (lengths * deviations).sum(-1, keepdims=True) / jnp.maximum(lengths.sum(-1, keepdims=True), 1)


def gdpo() -> ConfigDict:
    """Each reward function is standardised in its group before they are added; the sum is, over the batch."""
    return like_grpo(derive=dict(advantages=standardised_apart))


@compares_group
def standardised_apart(reward_parts: Array, reward_weights: Array, valid: Array, *, eps: float = 1e-4) -> Array:
    each = advantages.group_relative(reward_parts.swapaxes(1, 2), eps=eps).swapaxes(1, 2)
    total = (reward_weights * each).sum(-1)
    return advantages.group_relative(total.ravel(), valid.ravel(), eps=eps).reshape(valid.shape)


def max_rl() -> ConfigDict:
    """Divides by the group's mean reward, not its spread, to approach maximum likelihood. For rewards from 0 up."""
    return online(derive=dict(advantages=over_mean), losses=policy_terms(losses.ppo_clip, losses.token_mean))


@compares_group
def over_mean(rewards: Array, valid: Array) -> Array:
    mean = mean_where(rewards, valid, -1, keepdims=True)
    return jnp.where(mean > 0, advantages.group_relative(rewards, valid, scale=False) / mean, 0.0)
