"""Methods that differ in how a token's loss limits the step.

Most differ from GRPO only once the policy has moved within a batch, so they take four updates a batch, our own choice.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.advantages import gae
from rljax.config import bind, use
from rljax.learners import Rollout, Task, term
from rljax.losses.ratio import log_ratio
from rljax.marks import compares_group, zero_without
from rljax.models.packed import RULED_OUT
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import centred, critic, like_grpo, online, policy_terms
from rljax.types import Rollouts


def dapo() -> ConfigDict:
    """A higher upper clip, a token mean, a penalty near the length limit, and only groups whose rewards differ.

    For rewards of 0 and 1, those are the groups that are partly right, which the paper keeps. If `rounds` do not fill
    the batch, the discarded groups do, where the authors stop with an error.
    """
    return online(
        collect=until_mixed_groups,
        derive=dict(rewards=overlong_penalty, advantages=advantages.group_relative),
        losses=policy_terms(losses.ppo_clip, losses.token_mean, high=0.28),
        minibatches=4,
    )


@compares_group
def until_mixed_groups(
    rollout: Rollout, tasks: Sequence[Task], next_tasks: Callable[[], list[Task]], *, rounds: int = 10
) -> Rollouts:
    batch = rollout(tasks)
    for _ in range(rounds - 1):
        if _mixed(batch).sum() >= len(tasks):
            break
        batch = Rollouts.join([batch, rollout(next_tasks())])
    rollout.counts["groups/discarded"] += len(batch.tokens) - len(tasks)
    return batch.take(np.argsort(~_mixed(batch), kind="stable")[: len(tasks)])


def _mixed(batch: Rollouts) -> np.ndarray:
    highest = batch.rewards.max(1, where=batch.valid, initial=-np.inf)
    return batch.rewards.min(1, where=batch.valid, initial=np.inf) < highest


def overlong_penalty(
    rewards: Array, mask: Array, max_length: Array, *, share: float = 0.2, factor: float = 0.5
) -> Array:
    """Takes up to `factor` from a reward, rising over the last `share` of the length limit.

    The paper's factor is 1, on rewards of -1 and 1. Half of that suits rewards of 0 and 1.
    """
    return rewards - factor * jnp.maximum(mask.sum(-1) / max_length - (1 - share), 0) / share


def gspo() -> ConfigDict:
    """One ratio for a whole response, the geometric mean of its tokens', under a very tight clip."""
    return like_grpo(losses=policy_terms(sequence_clip, losses.sequence_mean), minibatches=4)


@zero_without("advantages")
def sequence_clip(
    logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, low: float = 3e-4, high: float = 4e-4
) -> Array:
    mean = mean_where(logprobs - old_logprobs, mask, -1, keepdims=True)
    return losses.ppo_clip(mean, jnp.zeros_like(mean), advantages, low=low, high=high)


def cispo() -> ConfigDict:
    """DAPO with the ratio capped as a constant weight, so that no token loses its gradient. The cap is verl's."""
    recipe = dapo()
    recipe.losses = policy_terms(capped_weight, losses.token_mean)
    return recipe


@zero_without("advantages")
def capped_weight(logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, cap: float = 1.2) -> Array:
    return losses.importance_weights(logprobs, old_logprobs, mask, cap=cap) * losses.reinforce(logprobs, advantages)


def sapo() -> ConfigDict:
    """A sigmoid gate in place of the clip, which closes sooner for negative advantages."""
    return like_grpo(losses=policy_terms(soft_gate, losses.sequence_mean), minibatches=4)


@zero_without("advantages")
def soft_gate(
    logprobs: Array, old_logprobs: Array, advantages: Array, *, positive: float = 1.0, negative: float = 1.05
) -> Array:
    tau = jnp.where(advantages > 0, positive, negative)
    return -advantages * 4 / tau * jax.nn.sigmoid(tau * jnp.expm1(log_ratio(logprobs, old_logprobs)))


def dppo() -> ConfigDict:
    """Bounds the change in a token's probability since it was sampled, not the ratio.

    This is the paper's binary TV form, with prime-rl's bound of 0.2 and its token mean.
    """
    return online(derive=centred(), losses=policy_terms(probability_gate, losses.token_mean), minibatches=4)


@zero_without("advantages")
def probability_gate(
    logprobs: Array, sampler_logprobs: Array, advantages: Array, *, low: float = 0.2, high: float = 0.2
) -> Array:
    change = jnp.exp(logprobs) - jnp.exp(sampler_logprobs)
    inside = jnp.where(advantages > 0, change <= high, change >= -low)
    return -advantages * inside * jnp.exp(log_ratio(logprobs, sampler_logprobs))


def rec() -> ConfigDict:
    """REINFORCE on the tokens that PPO would not clip, without the ratio: the paper's REC-OneSide-NoIS."""
    return online(derive=centred(), losses=policy_terms(one_sided, losses.token_mean), minibatches=4)


@zero_without("advantages")
def one_sided(
    logprobs: Array, old_logprobs: Array, advantages: Array, *, low: float = 0.2, high: float = 0.2, weigh: bool = False
) -> Array:
    """With `weigh`, the ratio is a weight, and the gradient is that of PPO's clip."""
    ratio = jax.lax.stop_gradient(jnp.exp(log_ratio(logprobs, old_logprobs)))
    inside = jnp.where(advantages > 0, ratio <= 1 + high, ratio >= 1 - low)
    return inside * (ratio if weigh else 1.0) * losses.reinforce(logprobs, advantages)


def opmd() -> ConfigDict:
    """REINFORCE on whole responses, less a squared penalty on how far each has moved.

    It follows the report's description only; `tau` is our own choice. The optimiser is not reset between batches.
    """
    return online(derive=centred(), losses=policy_terms(mirror_descent, losses.sequence_mean), minibatches=4)


def mirror_descent(logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, tau: float = 0.1) -> Array:
    moved = (logprobs - old_logprobs).sum(-1, where=mask)
    return losses.reinforce(logprobs, advantages).sum(-1, where=mask) + tau / 2 * moved**2


def asymre() -> ConfigDict:
    """REINFORCE against a baseline a little below the group's mean, so that even a tied group is imitated."""
    return online(derive=dict(advantages=above_lowered_mean), losses=policy_terms(losses.reinforce, losses.token_mean))


@compares_group
def above_lowered_mean(rewards: Array, valid: Array, *, delta: float = -0.1) -> Array:
    return advantages.group_relative(rewards, valid, scale=False) - delta


def mdpo() -> ConfigDict:
    """Five unclipped steps on each batch, held by a KL to the old policy that tightens as the run goes on.

    The paper is about control, and takes the KL exactly. Here it is estimated from the sampled tokens, and the
    critic is PPO's.
    """
    return online(
        derive={
            "token_rewards": advantages.token_rewards,
            "raw_advantages,returns": bind(advantages.gae, gamma=0.99, lam=0.95),
            "advantages": bind(advantages.whiten, x=use("raw_advantages")),
        },
        losses=policy_terms(kl_proximal, losses.token_mean)
        | dict(value=term(losses.value_clip, coef=0.1, rowwise=True)),
        critic=critic(),
        epochs=5,
    )


def kl_proximal(logprobs: Array, old_logprobs: Array, advantages: Array, progress: Array) -> Array:
    return jnp.exp(log_ratio(logprobs, old_logprobs)) * (
        losses.kl(logprobs, old_logprobs) / (1 - progress) - advantages
    )


def rover() -> ConfigDict:
    """Regresses each token's change in log-probability on its advantage plus the next step's mean change."""
    return online(
        derive=centred(),
        losses=policy_terms(uniform_policy_error, losses.token_mean),
        readouts=dict(mean_logprob=vocabulary_mean),
        minibatches=4,
    )


def vocabulary_mean(logprobs: Array) -> Array:
    return logprobs.mean(-1, where=logprobs > RULED_OUT / 10)  # without the tokens that an environment rules out


def uniform_policy_error(
    logprobs: Array, old_logprobs: Array, mean_logprob: Array, old_mean_logprob: Array, advantages: Array, mask: Array
) -> Array:
    change = jnp.where(mask, mean_logprob - old_mean_logprob, 0.0)
    following = gae(jnp.zeros_like(change), change, mask, lam=0.0)[1]  # at the policy's next token
    return jnp.square(logprobs - old_logprobs - jax.lax.stop_gradient(advantages + following))
