"""Methods that differ in the baseline against which a reward is measured.

Each takes one update a batch, so no clip fires until `recipe.minibatches` is set.
"""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind
from rljax.learners import Rollout, Task
from rljax.marks import adds
from rljax.recipes._online import grpo_with, online, policy_terms
from rljax.types import Rollouts


def rloo() -> ConfigDict:
    """RLOO: REINFORCE on whole responses, against the mean of the group's others, with the KL penalty in the reward."""
    return online(
        derive=dict(rewards=advantages.sequence_kl_penalty, advantages=advantages.leave_one_out),
        losses=policy_terms(losses.reinforce, losses.sequence_sum),
    )


def reinforce_pp() -> ConfigDict:
    """REINFORCE++: PPO without a critic or groups, on returns that include the KL penalty, whitened over the batch."""
    return online(
        derive={"token_rewards,kl_coef": advantages.token_kl_penalty, "advantages": advantages.reinforce_pp},
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def remax() -> ConfigDict:
    """ReMax: REINFORCE against the reward of a greedy response, which is not trained on. There is no KL penalty."""
    return online(
        collect=with_greedy_rewards,
        derive=dict(advantages=advantages.remax),
        losses=policy_terms(losses.reinforce, losses.sequence_sum),
    )


@adds(greedy_rewards=1)
def with_greedy_rewards(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples a group for each task, and adds `greedy_rewards` [P], the reward of its greedy response."""
    batch = rollout(tasks)
    greedy = rollout(tasks, group_size=1, temperature=0.0)
    return batch.replace(valid=batch.valid & greedy.valid).adding(greedy_rewards=greedy.rewards[:, 0])


def dr_grpo() -> ConfigDict:
    """Dr. GRPO: GRPO without its two divisions, by the group's standard deviation and by the response's own length."""
    return online(
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=policy_terms(losses.ppo_clip, losses.constant_length),
    )


def lite_ppo() -> ConfigDict:
    """Lite PPO: GRPO with the whole batch's standard deviation in place of the group's, and a mean over tokens."""
    return online(derive=dict(advantages=advantages.lite_ppo), losses=policy_terms(losses.ppo_clip, losses.token_mean))


def opo() -> ConfigDict:
    """OPO: exactly on-policy REINFORCE, against the group's mean reward weighted by length."""
    return online(derive=dict(advantages=advantages.opo), losses=policy_terms(losses.reinforce, losses.token_mean))


def gdpo() -> ConfigDict:
    """GDPO: GRPO in which each reward function is standardised in its group before they are added up."""
    return grpo_with(derive=dict(advantages=advantages.gdpo))


def max_rl() -> ConfigDict:
    """MaxRL: divides advantages by the group's mean reward, to approach maximum likelihood. For rewards from 0 up."""
    return online(derive=dict(advantages=advantages.max_rl), losses=policy_terms(losses.ppo_clip, losses.token_mean))
