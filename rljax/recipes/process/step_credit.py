"""Online methods that give each step of a solution its own credit. `step_scores` lie on the tokens in `step_ends`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection.solution_steps import on_step_ends
from rljax.config import bind, use
from rljax.errors import require
from rljax.evaluation.first_error import error_of_steps
from rljax.learners import Reader, Rollout, Steps, Task
from rljax.marks import adds, compares_group, single_turn
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import like_grpo, online, policy_terms, ppo
from rljax.recipes.process._process_models import math_shepherd, trained_verifier, verifier_run
from rljax.rewards.grading import Status
from rljax.sampling import Boundaries
from rljax.types import Rollouts


@single_turn
@adds(step_ends=3, step_scores=3)
def with_step_scores(rollout: Rollout, tasks: Sequence[Task], verifier: Reader) -> Rollouts:
    """A reply that is too long for the verifier has failed: it gets the lowest reward, and 0 for each step."""
    batch = rollout(tasks)
    steps = Steps(rollout, tasks)
    solutions = steps.of(batch)
    ends = on_step_ends(batch, solutions, [1] * len(solutions)) > 0
    scores = on_step_ends(batch, solutions, steps.scores(verifier, solutions))
    too_long = np.isnan(scores).any(-1)
    status = np.where(too_long, np.int8(Status.FAILED), batch.extras["grade_status"])
    rollout.counts["reward/errors"] += int((status != batch.extras["grade_status"]).sum())
    batch = batch.replace(correct=batch.correct & ~too_long)
    return batch.adding(step_ends=ends, step_scores=np.nan_to_num(scores), grade_status=status)


def pure() -> ConfigDict:
    """A solution earns about its worst step's reward, however many steps it has, and the outcome at its end."""
    return online(
        collect=with_step_scores,
        derive=dict(step_rewards=min_form, advantages=against_mean_return),
        losses=policy_terms(losses.ppo_clip, losses.token_mean, kl=0.001),
        models=dict(verifier=trained_verifier),
    )


def min_form(step_scores: Array, step_ends: Array, *, temperature: float = 0.1) -> Array:
    rewards = 2 * step_scores - 1
    return jnp.where(step_ends, rewards * jax.nn.softmax(jnp.where(step_ends, -rewards / temperature, -1e30)), 0.0)


@compares_group
def against_mean_return(
    step_rewards: Array, rewards: Array, mask: Array, max_length: Array, *, outcome: float = 1.0
) -> Array:
    """The baseline is the other responses' mean return over all `max_length` places, padding too, as the authors'."""
    paid = jnp.where(mask, step_rewards, 0.0) + outcome * advantages.token_rewards(rewards, mask)
    returns = jnp.where(mask, jax.lax.cumsum(paid, paid.ndim - 1, reverse=True), 0.0)
    totals = returns.sum(-1)
    others = jnp.maximum(mask.any(-1).sum(-1, keepdims=True) - 1, 1)
    baseline = (totals.sum(-1, keepdims=True) - totals) / (others * max_length)
    return advantages.whiten(returns - baseline[..., None], mask)


def clip_delta() -> ConfigDict:
    """PPO with rewards for steps that are never above 0, and that add up to one step's, however many follow.

    It follows summaries of the paper only. Which `eta` and `alpha` the authors used is not confirmed.
    """
    recipe = ppo()
    first, *rest = recipe.derive.items()
    stages = dict(step_rewards=clipped_differences, token_rewards=with_step_rewards)
    return online(
        collect=with_step_scores,
        derive=dict([first, *stages.items(), *rest]),
        losses=recipe.losses,
        critic=recipe.critic,
        minibatches=recipe.minibatches,
        models=dict(verifier=trained_verifier),
    )


def clipped_differences(step_scores: Array, step_ends: Array, mask: Array, *, eta: float = 0.0) -> Array:
    """Scores are clipped at `eta`, or if that is 0 at the mean of the group's steps. The last step earns nothing."""
    ends = step_ends & mask
    mean = mean_where(step_scores, ends, (-2, -1), keepdims=True)
    places = ends.cumsum(-1) - ends
    before_last = ends & (places < ends.sum(-1, keepdims=True) - 1)
    clipped = advantages.by_turn(jnp.minimum(step_scores - (eta or mean), 0), before_last, places)
    return jnp.where(ends, advantages.to_tokens(-jnp.diff(clipped, append=0.0), places), 0.0)


def with_step_rewards(token_rewards: Array, step_rewards: Array, *, alpha: float = 1.0) -> Array:
    return token_rewards + alpha * step_rewards


def pav() -> ConfigDict:
    """A step's weight is the outcome, and `alpha` times the change that it makes in a fixed prover's chance.

    The prover is the model that the run starts from, as in the paper's RL. Its chances are learned from soft
    `math_shepherd` labels. The group's means stand in for the paper's value baseline, and for the chance before the
    first step; both are the same for a whole group.
    """
    return online(
        collect=with_step_scores,
        derive=dict(advantages=with_progress),
        losses=policy_terms(losses.ppo_clip, losses.token_mean, kl=0.001),
        models=dict(verifier=prover_values),
    )


def prover_values(
    config: ConfigDict,
    *,
    path: str = "",
    best_of: int = 1,
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
) -> ConfigDict:
    """The chance that the `best_of` so many of the solver's completions is correct."""
    recipe = math_shepherd()
    recipe.collect.best_of = best_of
    recipe.report = bind(error_of_steps)
    recipe.summary = "last"
    return verifier_run(config, recipe, steps, learning_rate, prompts)


@compares_group
def with_progress(
    rewards: Array, step_scores: Array, step_ends: Array, mask: Array, valid: Array, *, alpha: float = 3.0
) -> Array:
    places = step_ends.cumsum(-1) - step_ends
    chances = advantages.by_turn(step_scores, step_ends & mask, places)
    outcome, first = (advantages.group_relative(x, valid, scale=False) for x in (rewards, chances[..., 0]))
    progress = jnp.concatenate([first[..., None], jnp.diff(chances)], -1)
    return outcome[..., None] + alpha * advantages.to_tokens(progress, places)


def prof() -> ConfigDict:
    """GRPO on half of each group, balanced between right and wrong, whose steps' scores agree best with the outcome.

    As in the authors' code, and unlike their formula, a wrong response with too few or too many steps goes first too.
    """
    stages = dict(valid=most_consistent, advantages=advantages.group_relative)
    return like_grpo(collect=with_step_scores, derive=stages, models=dict(verifier=trained_verifier))


@compares_group
def most_consistent(
    step_scores: Array,
    step_ends: Array,
    correct: Array,
    valid: Array,
    *,
    share: float = 0.5,
    penalty: float = 10.0,
    most_steps: int = 30,
) -> Array:
    require(0 < share <= 1, f"The share of responses to keep must be above 0 and at most 1, not {share}.")
    steps = step_ends.sum(-1)
    right = valid & correct
    wrong = valid & ~correct
    mean = mean_where(step_scores, step_ends, -1)
    merit = 2 * jnp.where(correct, mean, -mean) - penalty * ((steps < 2) | (steps > most_steps))
    kept = jnp.minimum(max(round(share * valid.shape[-1]), 2), valid.sum(-1, keepdims=True))
    kept_right = jnp.clip(kept // 2, kept - wrong.sum(-1, keepdims=True), right.sum(-1, keepdims=True))

    def best(side: Array, count: Array) -> Array:
        return side & (jnp.where(side, -merit, jnp.inf).argsort().argsort() < count)

    return best(right, kept_right) | best(wrong, kept - kept_right)


def spo() -> ConfigDict:
    """A segment's advantage is the change in the mean reward of fresh completions. Only unlikely tokens are trained.

    This is the paper's chain. The authors' code cuts just before an unlikely token. Here the cut comes just after the
    one before it, so the same tokens are trained together, and the cut does not depend on what was sampled next.
    """
    return online(
        collect=with_segment_values,
        derive=dict(advantages=bind(advantages.whiten, x=use("segment_gains"))),
        losses=policy_terms(losses.ppo_clip, losses.token_mean, kl=1e-4)
        | dict(policy=policy_terms(losses.ppo_clip, unlikely_mean)["policy"]),
    )


def unlikely_mean(mask: Array, unlikely: Array) -> Array:
    return losses.token_mean(mask & unlikely)


@single_turn
@adds(segment_gains=3, unlikely=3)
def with_segment_values(
    rollout: Rollout, tasks: Sequence[Task], *, interval: int = 5, below: float = 0.9, completions: int = 9
) -> Rollouts:
    """A segment has `interval` tokens whose probability was less than `below`."""
    require(interval >= 1, f"A segment needs at least one unlikely token, not {interval}.")
    batch = rollout(tasks)
    steps = Steps(rollout, tasks, Boundaries(unlikely=interval, below=below))
    solutions = steps.of(batch)
    gains = np.zeros(batch.tokens.shape, np.float32)
    found: Any = steps.outcomes_by_step(solutions, completions, first=0)
    for at, solution, outcomes in zip(np.ndindex(batch.valid.shape), solutions, found, strict=True):
        values = np.ma.masked_invalid(outcomes[:, 0]).mean(-1).filled(np.nan)
        values[-1] = batch.rewards[at]
        gains[at][: len(solution.tokens)] = np.nan_to_num(np.diff(values)).repeat(np.diff((0, *solution.ends)))
    return batch.adding(segment_gains=gains, unlikely=batch.extras["unfiltered_logprobs"] < np.log(below))
