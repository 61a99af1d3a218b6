"""Methods that differ in how a token's loss limits the step.

Most differ from GRPO only once the policy has moved within a batch, so they take four updates a batch, our own choice.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, use
from rljax.learners import Rollout, Task, term
from rljax.marks import compares_group
from rljax.models.packed import RULED_OUT
from rljax.recipes._online import critic, grpo_with, online, policy_terms
from rljax.types import Rollouts


def dapo() -> ConfigDict:
    """DAPO: GRPO with a higher upper clip, a token mean, a penalty near the length limit, and dynamic sampling.

    Dynamic sampling keeps only groups whose rewards differ. For rewards of 0 and 1, those are the groups that are
    partly right, as in the paper. If `rounds` of sampling do not fill the batch, discarded groups fill the rest, where
    the authors stop with an error.
    """
    return online(
        collect=until_mixed_groups,
        derive=dict(rewards=advantages.overlong_penalty, advantages=advantages.group_relative),
        losses=policy_terms(losses.ppo_clip, losses.token_mean, high=0.28),
        minibatches=4,
    )


@compares_group
def until_mixed_groups(
    rollout: Rollout,
    tasks: Sequence[Task],
    next_tasks: Callable[[], list[Task]],
    set_of: Callable[[Task], str],
    *,
    rounds: int = 10,
) -> Rollouts:
    """Dynamic sampling: samples further tasks, for at most `rounds`, until enough groups have rewards that differ.

    Each data set keeps the places that it has among `tasks`. Otherwise one whose tasks are mostly too easy or too hard
    would lose them to the others.
    """
    names = list(map(set_of, tasks))  # of each group that has been sampled
    places = collections.Counter(names)
    batch = rollout(tasks)
    for _ in range(rounds - 1):
        unfilled = places - collections.Counter(itertools.compress(names, _rewards_differ(batch)))
        if not unfilled:
            break
        further = [task for task in next_tasks() if set_of(task) in unfilled]
        if further:
            names += map(set_of, further)
            batch = Rollouts.join([batch, rollout(further)])
    rollout.counts["groups/discarded"] += len(batch.tokens) - len(tasks)

    kept = []
    for group in np.argsort(~_rewards_differ(batch), kind="stable").tolist():  # the mixed ones first
        if places[names[group]]:
            places[names[group]] -= 1
            kept.append(group)
    return batch.take(kept)


def _rewards_differ(batch: Rollouts) -> np.ndarray:
    highest = batch.rewards.max(1, where=batch.valid, initial=-np.inf)
    lowest = batch.rewards.min(1, where=batch.valid, initial=np.inf)
    return lowest < highest


def gspo() -> ConfigDict:
    """GSPO: GRPO with one ratio for a whole response, the geometric mean of its tokens', under a very tight clip."""
    return grpo_with(losses=policy_terms(losses.gspo, losses.sequence_mean), minibatches=4)


def cispo() -> ConfigDict:
    """CISPO: DAPO with the ratio as a capped, constant weight, so that no token loses its gradient."""
    recipe = dapo()
    recipe.losses = policy_terms(losses.cispo, losses.token_mean)
    return recipe


def sapo() -> ConfigDict:
    """SAPO: GRPO with a sigmoid gate in place of the clip, which closes sooner for negative advantages."""
    return grpo_with(losses=policy_terms(losses.sapo, losses.sequence_mean), minibatches=4)


def dppo() -> ConfigDict:
    """DPPO: bounds the change in a token's probability since it was sampled, and not the ratio.

    This is the paper's binary total-variation form, with prime-rl's bound of 0.2 and its token mean.
    """
    return online(
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=policy_terms(losses.dppo, losses.token_mean),
        minibatches=4,
    )


def rec() -> ConfigDict:
    """REC-OneSide-NoIS: REINFORCE on the tokens that PPO would not clip, without the ratio."""
    return online(
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=policy_terms(losses.rec, losses.token_mean),
        minibatches=4,
    )


def opmd() -> ConfigDict:
    """Online policy mirror descent: REINFORCE on whole responses, with a squared penalty on how far each has moved.

    It follows the report's description only; `tau` is our own choice. The optimiser is not reset between batches.
    """
    return online(
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=policy_terms(losses.opmd, losses.sequence_mean),
        minibatches=4,
    )


def asymre() -> ConfigDict:
    """AsymRE: REINFORCE against a baseline a little below the group's mean, so that even a tied group is imitated."""
    return online(derive=dict(advantages=advantages.asymre), losses=policy_terms(losses.reinforce, losses.token_mean))


def mdpo() -> ConfigDict:
    """MDPO: five unclipped updates on each batch, held by a KL to the old policy that tightens as the run goes on.

    The paper is about control, and takes the KL exactly. Here it is estimated from the sampled tokens, and the
    critic is PPO's.
    """
    terms = policy_terms(losses.mdpo, losses.token_mean)
    terms["value"] = term(losses.value_clip, coef=0.1, rowwise=True)
    return online(
        derive={
            "token_rewards": advantages.token_rewards,
            "raw_advantages,returns": bind(advantages.gae, gamma=0.99, lam=0.95),
            "advantages": bind(advantages.whiten, x=use("raw_advantages")),
        },
        losses=terms,
        critic=critic(),
        epochs=5,
    )


def rover() -> ConfigDict:
    """ROVER: regresses each token's change in log-probability on its advantage plus the next step's mean change."""
    return online(
        derive=dict(advantages=bind(advantages.group_relative, scale=False)),
        losses=policy_terms(losses.rover, losses.token_mean),
        readouts=dict(mean_logprob=vocabulary_mean),
        minibatches=4,
    )


def vocabulary_mean(logprobs: Array) -> Array:
    """A readout: the mean of `logprobs` [..., V] over the vocabulary, less the tokens that an environment rules out."""
    return logprobs.mean(-1, where=logprobs > RULED_OUT / 10)
