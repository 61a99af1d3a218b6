"""Methods that give a single-turn task a second turn, in which the policy makes another attempt."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection import transcripts
from rljax.collection.assembly import SAMPLER_SCORES
from rljax.collection.episode import Episode
from rljax.collection.episode_batch import batch_of
from rljax.collection.scoring import mean
from rljax.config import override
from rljax.envs import Step
from rljax.learners import Rollout, Task, term
from rljax.marks import adds, reads_correct, single_turn
from rljax.recipes._online import online
from rljax.rewards.failures import Failure
from rljax.rewards.grading import Status
from rljax.types import Metrics, Rollouts

_REQUEST = "There may be a mistake in that. Look for one, and give your solution again."


def score() -> ConfigDict:
    """SCoRe: REINFORCE on two attempts, with a bonus on the second for doing better than the first.

    This recipe is the paper's stage two. Stage one is a run of its own that comes first, in which the first attempt
    earns nothing and is held near the starting model. Its result is stage two's reference. Each attempt has a
    leave-one-out baseline, and no share of the other's reward.
    """
    return online(
        collect=two_attempts,
        evaluate=second_attempt,
        derive=dict(advantages=advantages.self_correction),
        losses=dict(policy=term(losses.reinforce, weights=losses.sequence_sum, rowwise=True)),
        models=dict(start_stage_one=stage_one),
    )


def stage_one(config: ConfigDict, *, path: str = "", steps: int = 0, hold: float = 0.1) -> ConfigDict:
    """The run of SCoRe's stage one, unless `path` names its result.

    `hold` weighs the first attempt's KL penalty. With `steps` of 0, it is as long as stage two.
    """
    changes = {
        "recipe.derive.advantages.first": 0.0,
        "recipe.derive.advantages.bonus": 0.0,
        "recipe.derive.advantages.hold": hold,
    }
    if steps:
        changes["steps"] = steps
    config = override(config, changes)
    del config.recipe.models.start_stage_one
    return config


@single_turn
def two_attempts(rollout: Rollout, tasks: Sequence[Task], *, request: str = _REQUEST) -> Rollouts:
    """Samples episodes of two attempts, with the `request` between them.

    Each attempt is scored alone, as its turn's reward. Whether an episode is correct is up to its second attempt.
    """
    first = rollout(tasks)
    shape = first.valid.shape
    count = first.valid.size
    episodes = [_new_episode(rollout, task) for task in tasks for _ in range(shape[1])]
    retries = [
        _add_attempt(rollout, episode, first, at, request)
        for episode, at in zip(episodes, np.ndindex(shape), strict=True)
    ]
    # A row that gets no second attempt is sampled anew, only to keep the batch's shape.
    second = rollout([retry or episode.task for retry, episode in zip(retries, episodes, strict=True)], group_size=1)
    for i, retry in enumerate(retries):
        if retry is not None:
            _add_attempt(rollout, episodes[i], second, (i, 0), "")

    _join_transcripts(rollout, episodes)

    groups = [episodes[i : i + shape[1]] for i in range(0, count, shape[1])]
    batch = batch_of(groups, 2, rollout.model.architecture.small)
    not_retried = np.reshape([retry is None for retry in retries], shape)
    batch = _with_final_grades(batch, first, second, not_retried)
    rollout.counts.update(_attempt_metrics(first.correct[first.valid], batch.correct[first.valid]))
    return batch.adding(sample_ids=first.extras["sample_ids"])


def _attempt_metrics(first: np.ndarray, second: np.ndarray) -> Metrics:
    """Shares of the episodes, from whether each one's first and second attempts were right."""
    return {
        "attempt_1/solved": mean(first),
        "attempts/either_solved": mean(first | second),
        "attempts/wrong_to_right": mean(~first & second),
        "attempts/right_to_wrong": mean(first & ~second),
    }


def _join_transcripts(rollout: Rollout, episodes: Sequence[Episode]) -> None:
    """Gives the log one transcript for each episode, in place of one for each attempt."""
    count = len(episodes)
    firsts = rollout.transcripts[-2 * count : -count]
    seconds = rollout.transcripts[-count:]
    joined = []
    for first, second, episode in zip(firsts, seconds, episodes, strict=True):
        whole = transcripts.of_episode(episode)
        whole[transcripts.TOKENS]["sample_id"] = first[transcripts.TOKENS]["sample_id"]
        last = second if len(episode.replies) > 1 else first
        joined.append(last | whole | {"group": first["group"]})
    rollout.transcripts[-2 * count :] = joined


def _with_final_grades(batch: Rollouts, first: Rollouts, second: Rollouts, not_retried: np.ndarray) -> Rollouts:
    """Gives each episode of `batch` its second attempt's grades, unless it was `not_retried` [P, G]."""
    shape = first.valid.shape
    graded = ("reward_", "correct", "task_scores", "grade_status")
    grades = {name: array.reshape(shape) for name, array in second.named().items() if name.startswith(graded)}

    # A first attempt that left no room for a second was too long, which must not pay.
    no_room = not_retried & first.valid
    lowest = np.float32(np.nanmin([0, *grades["task_scores"].flat]))
    grades["valid"] = (batch.valid & batch.finished) | no_room
    grades["finished"] = second.finished.reshape(shape)
    grades["correct"] = grades["correct"] & ~not_retried
    grades["task_scores"] = np.where(not_retried, first.extras["task_scores"], grades["task_scores"])
    grades["task_scores"][no_room] = lowest
    grades["grade_status"] = np.where(not_retried, first.extras["grade_status"], grades["grade_status"])
    grades["grade_status"][no_room] = Status.FAILED
    return Rollouts.of(batch.named() | grades)


def second_attempt(rollout: Rollout, tasks: Sequence[Task], recipe: ConfigDict) -> Rollouts:
    """Evaluates the second of two attempts. Nothing tells the policy whether its first was right."""
    return two_attempts(rollout, tasks, request=recipe.collect.request)


def rise_introspection() -> ConfigDict:
    """RISE (recursive introspection): reward-weighted likelihood of attempt after attempt at the same task.

    At each attempt it trains on the policy's own response, and on the best of a group. It distils from itself, with no
    teacher, and a step is an iteration. Evaluation scores a second attempt, where the paper takes a vote among five.
    Only wrong attempts are retried in training, so the policy may learn to change right ones too. The metric
    `attempts/either_solved` is the score where a checker stops it at a right attempt.
    """
    return online(
        collect=improved_attempts,
        evaluate=second_attempt,
        derive=dict(valid=only_chosen, advantages=advantages.exponential_weights),
        losses=dict(policy=term(losses.reinforce, weights=losses.sequence_mean, rowwise=True)),
    )


@single_turn
@adds(chosen=2)
@reads_correct
def improved_attempts(
    rollout: Rollout, tasks: Sequence[Task], *, attempts: int = 2, request: str = _REQUEST
) -> Rollouts:
    """Samples a group for each of up to `attempts` at a task, and marks its first and its best response as `chosen`.

    The first response counts as the policy's own attempt. If it is wrong, the next group follows it and the `request`.
    """
    episodes = [_new_episode(rollout, task) for task in tasks]
    prompts = list(tasks)
    parts: list[Rollouts] = []
    while prompts and len(parts) < attempts:
        batch = rollout(prompts)
        rows = np.arange(batch.valid.shape[1])
        best = np.where(batch.valid, batch.rewards, -np.inf).argmax(-1)
        parts.append(batch.adding(chosen=(rows == 0) | (rows == best[:, None])))

        going_on = []
        prompts = []
        for p, episode in enumerate(episodes):
            if batch.correct[p, 0]:
                continue
            retry = _add_attempt(rollout, episode, batch, (p, 0), request)
            if retry is not None:
                going_on.append(episode)
                prompts.append(retry)
        episodes = going_on
    return Rollouts.join(parts).padded(attempts * len(tasks))


def only_chosen(valid: Array, chosen: Array) -> Array:
    """Keeps the responses that the collector has chosen."""
    return valid & (chosen > 0)


def _new_episode(rollout: Rollout, task: Task) -> Episode:
    """An episode that is ready for the first attempt at `task`."""
    episode = Episode(task, rollout.contexts)
    episode.see(Step(None, ""))
    episode.context(1, rollout.model.architecture.max_positions, 0)
    return episode


def _add_attempt(rollout: Rollout, episode: Episode, batch: Rollouts, at: tuple[int, ...], request: str) -> Task | None:
    """Adds the response `at` a place in `batch` to the episode, followed by the `request` for another.

    Returns the task of that next attempt; or None if the request is empty, there is no room, or this one is unscored.
    """
    sampled = batch.mask[at]
    arrays = batch.named()
    tokens = batch.tokens[at][sampled].tolist()
    scores = np.stack([arrays[name][at][sampled] for name in SAMPLER_SCORES])
    versions = arrays["versions"][at][sampled] if "versions" in arrays else -1
    assert episode.upcoming
    episode.say(episode.upcoming.read(tokens), scores, version=versions)
    if batch.valid[at]:
        episode.see(Step(None, request, float(batch.rewards[at]), not request))
    else:
        episode.see(Failure("unscored", of_reply=False))
    room = rollout.sampler.max_new_tokens
    context = episode.context(len(episode.replies) + 1, rollout.model.architecture.max_positions, room)
    return dataclasses.replace(episode.task, tokens=context) if context else None
