"""Methods that choose which prompts and responses count, and for how much."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, use
from rljax.learners import Rollout, Task
from rljax.marks import adds, compares_group, reads_correct
from rljax.recipes._arrays import first_best, mean_where
from rljax.recipes._online import like_grpo, online, policy_terms, ppo
from rljax.rewards import answer_text
from rljax.rewards.math_extract import final_answer
from rljax.types import Rollouts


def pass_at_k() -> ConfigDict:
    """Rewards a group for holding a right response among any k, which keeps the policy varied. Our k is 2."""
    return online(
        derive=dict(advantages=bind(advantages.pass_at_k, rewards=use("correct"), k=2)),
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def mgpo() -> ConfigDict:
    """Weighs most the prompts that are solved half of the time. It follows the report only; `lam` is our own choice."""
    return like_grpo(derive=dict(advantages=near_half))


@compares_group
def near_half(rewards: Array, correct: Array, valid: Array, *, lam: float = 1.0) -> Array:
    p = mean_where(correct, valid, -1, keepdims=True)
    distance = jax.scipy.special.xlogy(p, 2 * p) + jax.scipy.special.xlogy(1 - p, 2 * (1 - p))
    return jnp.exp(-lam * distance) * advantages.group_relative(rewards, valid)


def psr() -> ConfigDict:
    """Only raises right responses, with no baseline."""
    return _signed(dict(valid=bind(with_outcome, right=True), advantages=by_outcome))


def nsr() -> ConfigDict:
    """Only lowers wrong responses, with no baseline."""
    return _signed(dict(valid=bind(with_outcome, right=False), advantages=by_outcome))


def w_reinforce() -> ConfigDict:
    """Lowers wrong responses, and raises right ones a tenth as much."""
    return _signed(dict(advantages=bind(by_outcome, right=0.1)))


def _signed(derive: dict[str, Any]) -> ConfigDict:
    return online(derive=derive, losses=policy_terms(losses.ppo_clip, losses.token_mean))


def with_outcome(valid: Array, correct: Array, *, right: bool) -> Array:
    return valid & (correct == right)


def by_outcome(correct: Array, *, right: float = 1.0, wrong: float = -1.0) -> Array:
    return jnp.where(correct, right, wrong)


def copo() -> ConfigDict:
    """Where a group's answers agree, or are all wrong, it is judged against the batch's other groups instead.

    Answers are found as `rewards.math_answer` finds them, or else are the whole response, and are compared as text.
    There are four updates a batch, where the authors take 16.
    """
    return online(
        collect=with_answer_entropy,
        derive={"advantages": advantages.group_relative, "among_prompts,own_share": between_groups},
        losses=policy_terms(blended_clip, losses.sequence_mean),
        minibatches=4,
    )


@adds(answer_entropy=1)
def with_answer_entropy(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    batch = rollout(tasks)
    bits = []
    for texts, valid in zip(rollout.texts(batch), batch.valid, strict=True):
        answers = [final_answer(text) or answer_text(text).strip() for text in itertools.compress(texts, valid)]
        shares = np.unique(answers, return_counts=True)[1] / len(answers)
        bits.append(-shares @ np.log2(shares))
    return batch.adding(answer_entropy=np.array(bits, np.float32))


def between_groups(
    rewards: Array, correct: Array, valid: Array, answer_entropy: Array, *, sharpness: float = 5.0, bits: float = 1.0
) -> tuple[Array, Array]:
    means = mean_where(rewards, valid, -1)
    own_share = jax.nn.sigmoid(sharpness * (answer_entropy - bits)) * (correct & valid).any(-1)
    return advantages.group_relative(means, valid.any(-1)), own_share


def blended_clip(
    logprobs: Array,
    old_logprobs: Array,
    advantages: Array,
    among_prompts: Array,
    own_share: Array,
    *,
    clip: float = 0.2,
    dual: float = 3.0,
) -> Array:
    own, among = (
        losses.ppo_clip(logprobs, old_logprobs, x, low=clip, high=clip, dual=dual)
        for x in (advantages, among_prompts[..., None])
    )
    return own_share[..., None] * own + (1 - own_share[..., None]) * among


def greedy_failures() -> ConfigDict:
    """GRPO on only those prompts whose greedy response is wrong. As in the released run, there is no KL term."""
    return like_grpo(collect=where_greedy_fails)


@reads_correct
def where_greedy_fails(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    greedy = rollout(tasks, group_size=1, temperature=0.0)
    failed = list(itertools.compress(tasks, ~greedy.correct[:, 0]))
    return rollout(failed).padded(len(tasks)) if failed else greedy.replace(valid=greedy.valid & False)


def pf_ppo() -> ConfigDict:
    """PPO on each group's best response and one other drawn at random, where a reward model errs least (BR)."""
    return ppo(valid=best_and_random)


@compares_group
def best_and_random(rewards: Array, valid: Array, key: Array) -> Array:
    best = first_best(rewards, valid)
    return best | first_best(jax.random.uniform(key, valid.shape), valid & ~best)
