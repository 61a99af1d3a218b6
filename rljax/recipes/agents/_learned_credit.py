"""Methods in which a second model learns what each turn is worth."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.advantages import by_turn, to_tokens, turn_ends
from rljax.collection.episode import one_turn
from rljax.config import bind, override, use
from rljax.learners import Rollout, Task, Trainee, term
from rljax.learners.schedule import labelled, warn_of_warmup
from rljax.marks import adds, compares_group, reads_correct, zero_without
from rljax.recipes._offline import offline, on_pairs, run_of, summed_logprobs
from rljax.recipes._online import online, ppo, with_settings
from rljax.recipes.agents._turn_credit import among_turns, played
from rljax.recipes.reward_models._scorers import final_score
from rljax.types import Metrics, Rollouts


def spa() -> ConfigDict:
    """PPO on each turn's progress, as estimated by a model whose estimates add up to an episode's reward.

    For the first `steps`, only the estimator learns, from the policy's episodes. It is then frozen. A legal action
    earns `grounding` more. This is the paper's formula, from which the authors' scripts depart.
    """
    return with_settings(
        ppo(),
        trainers=dict(second=bind(spa_estimator)),
        schedule=bind(spa_schedule),
        estimator=dict(steps=20, rate_scale=10.0, grounding=0.5),
    )


def progress_error(scores: Array, rewards: Array, mask: Array, turn_ids: Array) -> Array:
    return jnp.square(scores.sum(-1, where=turn_ends(mask, turn_ids)) - rewards)


def progress_rewards(scores: Array, legal: Array, mask: Array, turn_ids: Array, grounding: float) -> Array:
    """[P, G, K]. The last turn counts as legal."""
    ends = turn_ends(mask, turn_ids)
    last = advantages.token_rewards(1.0, mask) > 0
    return by_turn(scores + grounding * (to_tokens(legal, turn_ids) | last), ends, turn_ids, turns=legal.shape[-1])


def spa_estimator(config: ConfigDict) -> ConfigDict:
    """The config of the progress estimator's updates."""
    warn_of_warmup(config, "recipe.estimator.steps")
    terms = dict(progress=term(progress_error, weights=losses.sequence_mean, rowwise=True))
    rate = config.recipe.estimator.rate_scale * config.optimizer.learning_rate
    return run_of(config, offline(scorer=True, losses=terms, score=final_score), 0, rate, 0)


def spa_schedule(policy: Trainee, second: Trainee, batch: Rollouts, step: int, recipe: ConfigDict) -> Metrics:
    """At first only the estimator is updated. Then only the policy is, on the estimated progress of each turn."""
    if step <= recipe.estimator.steps:
        metrics = second.update(batch)
        return metrics | labelled("estimator", metrics)
    scores = second.read(batch)["scores"]
    legal = (one_turn(batch.named()) | batch.named())["legal"]
    by_turn = np.asarray(progress_rewards(scores, legal, batch.mask, batch.turn_ids, recipe.estimator.grounding))  # type: ignore[arg-type]
    return policy.update(batch.replace(rewards=by_turn.sum(-1)).adding(turn_rewards=by_turn))


def oprl() -> ConfigDict:
    """Adds to GRPO's advantage each turn's implicit reward, under a second model that learns by DPO as it goes.

    That model prefers each group's solved episodes to the others, with the sampling policy as its reference. The
    policy's ratio is one for each turn.
    """
    terms = dict(policy=term(turn_clip, weights=turn_mean, rowwise=True))
    recipe = online(
        collect=with_outcomes,
        derive=dict(advantages=with_implicit_rewards),
        losses=terms,
        trainers=dict(second=oprl_reward_model),
        schedule=oprl_schedule,
    )
    return with_settings(recipe, reward_model=dict(rate_scale=2.0))


@adds(second_logprobs=3)
@reads_correct
def with_outcomes(rollout: Rollout, tasks: Sequence[Task]) -> Rollouts:
    """The schedule adds `second_logprobs`, as that model is when the batch is trained on."""
    return rollout(tasks)


@compares_group
def with_implicit_rewards(
    rewards: Array,
    valid: Array,
    second_logprobs: Array,
    unfiltered_logprobs: Array,
    turn_rewards: Array,
    mask: Array,
    turn_ids: Array,
    *,
    beta: float = 0.05,
    weight: float = 1.0,
) -> Array:
    implicit = by_turn(beta * (second_logprobs - unfiltered_logprobs), mask, turn_ids, turns=turn_rewards.shape[-1])
    own = among_turns(implicit, played(mask, turn_ids, turn_rewards))
    return to_tokens(advantages.group_relative(rewards, valid)[..., None] + weight * own, turn_ids)


@zero_without("advantages")
def turn_clip(
    logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, turn_ids: Array, *, clip: float = 0.2
) -> Array:
    ratios = to_tokens(by_turn(logprobs - old_logprobs, mask, turn_ids), turn_ids)
    return losses.ppo_clip(ratios, jnp.zeros_like(ratios), advantages, low=clip, high=clip)


def turn_mean(mask: Array, turn_ids: Array) -> Array:
    """Every episode counts the same, shared among its turns. It suits a loss that is the same throughout a turn."""
    return losses.sequence_mean(turn_ends(mask, turn_ids))


def oprl_reward_model(config: ConfigDict) -> ConfigDict:
    """The config of the second model's updates, by DPO against the policy that sampled."""
    dpo = on_pairs(losses.dpo, beta=config.recipe.derive.advantages.beta, ref_logprobs=use("sampler_logprobs"))
    rate = config.recipe.reward_model.rate_scale * config.optimizer.learning_rate
    run = run_of(config, offline(losses=dict(pairs=dpo), score=summed_logprobs), 0, rate, 0)
    return override(run, {"rollout.temperature": config.rollout.temperature})


def oprl_schedule(policy: Trainee, second: Trainee, batch: Rollouts) -> Metrics:
    """The policy's rewards come from the second model as it was before its own update on this batch."""
    second_logprobs = second.read(batch)["logprobs"]
    beats = (batch.correct & batch.valid)[..., None] & (~batch.correct & batch.valid)[:, None]
    pairs = batch.replace(sampler_logprobs=batch.extras["unfiltered_logprobs"]).adding(beats=beats)
    of_second = labelled("reward_model", second.update(pairs))
    return policy.update(batch.adding(second_logprobs=second_logprobs)) | of_second
