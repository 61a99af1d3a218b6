"""Methods that choose which prompts and responses count, and for how much."""

import itertools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, use
from rljax.learners import Rollout, Task
from rljax.marks import adds, reads_correct
from rljax.recipes._online import grpo_with, online, policy_terms, ppo
from rljax.rewards import answer_text
from rljax.rewards.math_extract import final_answer
from rljax.types import Rollouts


def pass_at_k() -> ConfigDict:
    """Pass@k training: rewards any k responses that hold a right one, which keeps the policy varied. Our k is 2."""
    return online(
        derive=dict(advantages=bind(advantages.pass_at_k, rewards=use("correct"), k=2)),
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def mgpo() -> ConfigDict:
    """MGPO: GRPO with the most weight on prompts that are solved half of the time.

    It follows the report's description only; `lam` is our own choice.
    """
    return grpo_with(derive=dict(advantages=advantages.mgpo))


def psr() -> ConfigDict:
    """Positive sample reinforcement: only raises right responses, with no baseline."""
    return online(
        derive=dict(valid=bind(advantages.filter_outcome, right=True), advantages=advantages.signed_outcome),
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def nsr() -> ConfigDict:
    """Negative sample reinforcement: only lowers wrong responses, with no baseline."""
    return online(
        derive=dict(valid=bind(advantages.filter_outcome, right=False), advantages=advantages.signed_outcome),
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def w_reinforce() -> ConfigDict:
    """W-REINFORCE: lowers wrong responses, and raises right ones a tenth as much."""
    return online(
        derive=dict(advantages=bind(advantages.signed_outcome, right=0.1)),
        losses=policy_terms(losses.ppo_clip, losses.token_mean),
    )


def copo() -> ConfigDict:
    """COPO: GRPO in which a group whose answers agree, or are all wrong, is judged against the batch's other groups.

    Answers are found as `rewards.math_answer` finds them, or else are the whole response, and are compared as text.
    There are four updates a batch, where the authors take 16.
    """
    return online(
        collect=with_answer_entropy,
        derive={"advantages": advantages.group_relative, "among_prompts,own_share": advantages.copo_global},
        losses=policy_terms(losses.copo, losses.sequence_mean),
        minibatches=4,
    )


@adds(answer_entropy=1)
def with_answer_entropy(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples groups, and adds `answer_entropy` [P], the entropy in bits of each group's final answers."""
    batch = rollout(tasks)
    entropies = []
    for texts, valid in zip(rollout.texts(batch), batch.valid, strict=True):
        answers = [final_answer(text) or answer_text(text).strip() for text in itertools.compress(texts, valid)]
        _, counts = np.unique(answers, return_counts=True)
        shares = counts / len(answers)
        entropies.append(-shares @ np.log2(shares))
    return batch.adding(answer_entropy=np.array(entropies, np.float32))


def self() -> ConfigDict:
    """SELF: GRPO on only those prompts whose greedy response is wrong. As in the released run, there is no KL term."""
    return grpo_with(collect=where_greedy_fails)


@reads_correct
def where_greedy_fails(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """Samples groups for the tasks whose greedy response is wrong. The rest of the batch is padding."""
    greedy = rollout(tasks, group_size=1, temperature=0.0)
    failed = list(itertools.compress(tasks, ~greedy.correct[:, 0]))
    if not failed:
        return greedy.replace(valid=np.zeros_like(greedy.valid))
    return rollout(failed).padded(len(tasks))


def pf_ppo() -> ConfigDict:
    """PF-PPO: PPO on each group's best response and a random other, since a reward model errs least on those (BR)."""
    return ppo(valid=advantages.filter_best_and_random)
