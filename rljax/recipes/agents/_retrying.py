"""Methods that make their own second turn of a single-turn task: another attempt, or a check of the first."""

import dataclasses
import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection import assembly
from rljax.collection.episode import SCORES, Episode, batch_of
from rljax.collection.rollout import mean
from rljax.config import bind, override
from rljax.envs import Step
from rljax.learners import Rollout, Task, term
from rljax.marks import adds, compares_group, reads_correct, single_turn
from rljax.recipes._online import online, ppo
from rljax.rewards import answer_text
from rljax.rewards.failures import Failure
from rljax.rewards.grading import Status
from rljax.types import Rollouts

_REQUEST = "There may be a mistake in that. Look for one, and give your solution again."
_GRADE = (
    "\n\nDo not solve this, but grade the solution below. It earns 1 if its boxed answer is right, -0.5 if that is "
    "wrong, and -1 if it has none. End with the grade in \\boxed{}.\n\nSolution: "
)
_BOX = re.compile(r"\\boxed\{\s*([^{}]*?)\s*[{}]")


def _begun(rollout: Rollout, task: Task) -> Episode:
    episode = Episode(task, rollout.contexts)
    episode.see(Step(None, ""))
    episode.context(1, rollout.model.architecture.max_positions, 0)
    return episode


def _went_on(rollout: Rollout, episode: Episode, batch: Rollouts, at: tuple[int, int], request: str) -> Task | None:
    """Adds a row of the batch as an attempt. Gives the next one's task, if there is a `request` and room."""
    own = batch.mask[at]
    arrays = batch.named()
    tokens = batch.tokens[at][own].tolist()
    scores = np.stack([arrays[name][at][own] for name in SCORES])
    assert episode.upcoming
    episode.say(episode.upcoming.read(tokens), scores)
    if batch.valid[at]:
        episode.see(Step(None, request, float(batch.rewards[at]), not request))
    else:
        episode.see(Failure("unscored", of_reply=False))
    room = rollout.sampler.max_new_tokens
    context = episode.context(len(episode.replies) + 1, rollout.model.architecture.max_positions, room)
    return dataclasses.replace(episode.task, tokens=context) if context else None


@single_turn
def two_attempts(rollout: Rollout, tasks: Sequence[Task], *, request: str = _REQUEST) -> Rollouts:
    """Each attempt is scored alone, as that turn's reward. All else about a row is its second attempt's."""
    first = rollout(tasks)
    shape = first.valid.shape
    count = first.valid.size
    episodes = [_begun(rollout, task) for task in tasks for _ in range(shape[1])]
    again = [_went_on(rollout, x, first, at, request) for x, at in zip(episodes, np.ndindex(shape), strict=True)]
    second = rollout([task or x.task for task, x in zip(again, episodes, strict=True)], group_size=1)
    for i in np.flatnonzero([task is not None for task in again]):
        _went_on(rollout, episodes[i], second, (int(i), 0), "")
    shown = zip(rollout.transcripts[-count:], episodes, strict=True)
    rollout.transcripts[-2 * count :] = [row | episode.recorded() for row, episode in shown]
    rollout.counts.update({"attempt_1/solved": mean(first.correct[first.valid])})
    groups = [episodes[i : i + shape[1]] for i in range(0, count, shape[1])]
    batch = batch_of(groups, 2, rollout.model.architecture.small)
    graded = ("reward_", "correct", "task_scores", "grade_status")
    last = {name: x.reshape(shape) for name, x in second.named().items() if name.startswith(graded)}
    last |= {"valid": batch.valid & batch.finished, "finished": second.finished.reshape(shape)}

    # A row without a second attempt was sampled anew, only to keep the batch's shape.
    missing = np.reshape([task is None for task in again], shape)
    no_room = missing & first.valid  # its first attempt was too long, which must not pay
    lowest = np.float32(np.nanmin([0, *last["task_scores"].flat]))
    last["valid"] |= no_room
    last["correct"] = last["correct"] & ~missing
    last["task_scores"] = np.select([no_room, missing], [lowest, first.extras["task_scores"]], last["task_scores"])
    last["grade_status"] = np.where(missing, first.extras["grade_status"], last["grade_status"])
    last["grade_status"][no_room] = Status.FAILED
    return Rollouts.of(batch.named() | last)


def second_attempt(rollout: Rollout, tasks: Sequence[Task], recipe: ConfigDict) -> Rollouts:
    """For evaluation, where nothing tells the policy whether its first attempt was right."""
    return two_attempts(rollout, tasks, request=recipe.collect.request)


def score() -> ConfigDict:
    """Two attempts, by REINFORCE with a bonus on the second for doing better than the first. This is stage two.

    Stage one is a run of its own, in which the first attempt earns nothing and is held near the start. Each attempt
    has a leave-one-out baseline and no share of the other's reward. Stage two's reference is stage one's result.
    """
    terms = dict(policy=term(losses.reinforce, weights=losses.sequence_sum, rowwise=True))
    stages = dict(advantages=self_correction)
    models = dict(start_stage_one=stage_one)
    return online(collect=two_attempts, evaluate=second_attempt, derive=stages, losses=terms, models=models)


def stage_one(config: ConfigDict, *, path: str = "", steps: int = 0, hold: float = 0.1) -> ConfigDict:
    """`hold` weighs the first attempt's KL. With `steps` of 0, it is as long as stage two."""
    changes = {f"recipe.derive.advantages.{key}": x for key, x in dict(first=0.0, bonus=0.0, hold=hold).items()}
    config = override(config, changes | {"steps": steps or config.steps})
    del config.recipe.models.start_stage_one
    return config


@compares_group
def self_correction(
    turn_rewards: Array,
    logprobs: Array,
    ref_logprobs: Array,
    valid: Array,
    mask: Array,
    turn_ids: Array,
    *,
    first: float = 1.0,
    bonus: float = 10.0,
    beta: float = 0.01,
    hold: float = 0.0,
) -> Array:
    kl = advantages.by_turn(logprobs - ref_logprobs, mask, turn_ids, turns=2)
    one = turn_rewards[..., 0]
    two = turn_rewards[..., -1 if turn_rewards.shape[-1] == 1 else 1]
    earned = first * one - (beta + hold) * kl[..., 0], two + bonus * (two - one) - beta * kl[..., 1]
    return advantages.to_tokens(jnp.stack([advantages.leave_one_out(x, valid) for x in earned], -1), turn_ids)


def rise_introspection() -> ConfigDict:
    """Reward-weighted likelihood of attempt after attempt: the policy's own, and the best of a group from that point.

    It distils from itself, with no teacher, and a step is an iteration. Evaluation scores a second attempt, where the
    paper takes a vote among five.
    """
    terms = dict(policy=term(losses.reinforce, weights=losses.sequence_mean, rowwise=True))
    stages = dict(valid=kept, advantages=reward_weights)
    return online(collect=improved_attempts, evaluate=second_attempt, derive=stages, losses=terms)


@single_turn
@adds(chosen=2)
@reads_correct
def improved_attempts(
    rollout: Rollout, tasks: Sequence[Task], *, attempts: int = 2, request: str = _REQUEST
) -> Rollouts:
    """A group's first row is the policy's own attempt. While it is wrong, the next attempt follows it."""
    live = [(_begun(rollout, task), task) for task in tasks]
    parts = list[Rollouts]()
    while live and len(parts) < attempts:
        batch = rollout([task for _, task in live])
        rows = np.arange(batch.valid.shape[1])
        best = np.where(batch.valid, batch.rewards, -np.inf).argmax(-1)
        parts.append(batch.adding(chosen=(rows == 0) | (rows == best[:, None])))
        wrong = [(p, episode) for p, (episode, _) in enumerate(live) if not batch.correct[p, 0]]
        live = [(x, task) for p, x in wrong if (task := _went_on(rollout, x, batch, (p, 0), request))]
    return Rollouts.join(parts).padded(attempts * len(tasks))


def kept(valid: Array, chosen: Array) -> Array:
    return valid & (chosen > 0)


def reward_weights(rewards: Array, valid: Array, *, temperature: float = 0.4) -> Array:
    """`exp(reward / temperature)`, scaled to a mean of 1."""
    weights = jnp.where(valid, jnp.exp((rewards - rewards.max(where=valid, initial=-jnp.inf)) / temperature), 0.0)
    return weights * valid.sum() / jnp.maximum(weights.sum(), 1)


def rise_verification() -> ConfigDict:
    """PPO on solutions and, in the same update, on the policy's grades of some of them.

    A solution earns 1 if it is right, -0.5 if it is wrong and has a \\boxed answer, and otherwise -1. A grade earns
    the same for being, or not being, that number.
    """
    recipe = ppo()
    recipe.collect = bind(with_grading)
    return recipe


@single_turn
@reads_correct
def with_grading(
    rollout: Rollout, tasks: Sequence[Task], rng: np.random.Generator, *, share: float = 0.125, request: str = _GRADE
) -> Rollouts:
    """There is a further group of grades for a `share` of the number of tasks."""
    batch = rollout(tasks)
    count = max(round(share * len(tasks)), 1)
    texts = [list(map(answer_text, row)) for row in rollout.texts(batch)]
    batch = batch.replace(rewards=_graded(batch.correct, [[_BOX.findall(text) for text in row] for row in texts]))
    chosen = rng.permutation(np.argwhere(batch.valid))[:count].tolist()
    asked = [(x, p, g) for p, g in chosen if (x := rollout.reworded(tasks[p], request + texts[p][g])) is not tasks[p]]
    if not asked:
        return batch.padded(len(tasks) + count)
    samples = rollout.sample([task.tokens for task, _, _ in asked])
    no = np.zeros(samples.lengths.shape, bool)
    unscored = np.full(samples.lengths.shape, np.nan, np.float32)
    scores = dict.fromkeys(rollout.scorer.stages, unscored)
    grades = assembly.assemble([x for x, _, _ in asked], samples, scores, unscored, no, ~no, [0] * len(asked))
    boxes = [[_BOX.findall(answer_text(text)) for text in row] for row in rollout.texts(grades)]
    names = [{1.0: ("1", "+1", "1.0"), -0.5: ("-0.5",), -1.0: ("-1", "-1.0")}[batch.rewards[p, g]] for _, p, g in asked]
    right = np.array([[bool(x) and x[-1] in name for x in row] for row, name in zip(boxes, names, strict=True)])
    rollout.counts.update({"grading/accuracy": mean(right)})
    return Rollouts.join([batch, grades.replace(rewards=_graded(right, boxes))]).padded(len(tasks) + count)


def _graded(right: np.ndarray, boxes: list[list[list[str]]]) -> np.ndarray:
    return np.where(right, 1.0, [[-0.5 if found else -1.0 for found in row] for row in boxes]).astype(np.float32)
