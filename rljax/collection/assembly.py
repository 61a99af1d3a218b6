"""Making a batch, of single-turn samples or of written responses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rljax.data.examples import Example
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.models import packed
from rljax.rewards.grading import Grades, Status
from rljax.sampling import Samples
from rljax.types import Rollouts


def of_samples(prompts: Sequence[Sequence[int]], samples: Samples, rewards: ArrayLike) -> Rollouts:
    """The batch of what a `Sampler` gave for some prompts, with each response's reward.

    `rewards` is [P, G], or flat in the order of `samples.rows()`. A row whose reward is NaN or None is left out, and
    one with 1 or more counts as `correct`. A prompt's `task_ids` is its place among these.
    """
    rewards = np.array(rewards, np.float32)
    shape = samples.lengths.shape
    require(len(prompts) == shape[0], f"There are {len(prompts)} prompts, but the samples are of {shape[0]}.")
    require(
        rewards.shape in (shape, (samples.lengths.size,)),
        f"There must be a reward for each of the {shape} responses, but they have the shape {rewards.shape}.",
    )
    require(not np.isinf(rewards).any(), "A reward is infinite.")
    tasks = [Task(place, {}, list(tokens)) for place, tokens in enumerate(prompts)]
    return assemble(tasks, samples, {}, np.nan_to_num(rewards), rewards >= 1, ~np.isnan(rewards), [0] * len(tasks))


def assemble(
    tasks: Sequence[Task],
    samples: Samples,
    scores: Mapping[str, np.ndarray],
    rewards: np.ndarray,
    correct: np.ndarray,
    valid: np.ndarray,
    given: Sequence[int],
) -> Rollouts:
    """The batch of single-turn `samples`. The first `given` tokens of each group's responses were not sampled."""
    shape = samples.lengths.shape
    written = samples.mask & (np.arange(samples.tokens.shape[-1]) < np.array(given)[:, None, None])
    return Rollouts(
        **prompt_arrays(tasks),
        tokens=samples.tokens,
        mask=samples.mask & ~written,
        turn_ids=samples.mask.astype(np.int32) - 1,
        sampler_logprobs=samples.logprobs,
        rewards=rewards.reshape(shape),
        correct=correct.reshape(shape),
        finished=samples.finished,
        valid=valid.reshape(shape),
        extras={
            "task_ids": np.array([task.id for task in tasks]),
            "given": written,
            "unfiltered_logprobs": samples.unfiltered_logprobs,
            "sampler_entropy": samples.entropy,
            **{f"reward_{name}": values.reshape(shape) for name, values in scores.items()},
        },
    )


def graded_extras(grades: Grades, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    extras = {f"reward_{name}": values for name, values in grades.parts.items()}
    extras |= {"task_scores": grades.task_scores, "grade_status": grades.status}
    return {name: values.reshape(shape) for name, values in extras.items()}


def with_rewards(batch: Rollouts, rewards: np.ndarray) -> Rollouts:
    """In an episode, the last turn gets what the turns' own rewards lack."""
    batch = batch.replace(rewards=rewards)
    if "turn_rewards" not in batch.extras:
        return batch
    by_turn = batch.extras["turn_rewards"]
    last_turns = np.where(batch.mask | batch.extras["given"], batch.turn_ids, -1).max(-1, keepdims=True)
    is_last = np.arange(by_turn.shape[-1]) == last_turns
    return batch.adding(turn_rewards=by_turn + is_last * (rewards - by_turn.sum(-1))[..., None])


def with_failures_lowest(batch: Rollouts) -> Rollouts:
    """A collector may have joined rows that were scored apart, or have rewritten the rewards."""
    if "grade_status" not in batch.extras:
        return batch
    failed = batch.valid & (batch.extras["grade_status"] == Status.FAILED)
    lowest = batch.rewards.min(where=batch.valid, initial=0)
    if not (batch.rewards[failed] > lowest).any():
        return batch
    return with_rewards(batch, np.where(failed, lowest, batch.rewards))


def written(examples: Sequence[Example], group_size: int = 0, width: int = 0) -> Rollouts:
    """The batch of `examples`, with their scores as rewards. Its sizes are the least that hold them, unless given."""
    width = width or packed.bucket(max(len(x) for example in examples for x in example.responses), 1, 8)
    shape = (len(examples), group_size or max(len(example.responses) for example in examples))
    tokens = np.zeros((*shape, width), np.int32)
    mask = np.zeros((*shape, width), bool)
    lengths = np.zeros(shape, int)
    rewards = np.zeros(shape, np.float32)
    for p, example in enumerate(examples):
        rewards[p, : len(example.responses)] = example.row.get("scores", 0)
        for g, (ids, trained) in enumerate(zip(example.responses, example.masks, strict=True)):
            tokens[p, g, : len(ids)] = ids
            mask[p, g, : len(ids)] = trained
            lengths[p, g] = len(ids)
    steps = _step_arrays(examples, mask.shape) if len(examples[0].ends) else {}
    return Rollouts(
        **prompt_arrays(examples),
        tokens=tokens,
        mask=mask,
        turn_ids=(np.arange(width) < lengths[..., None]).astype(np.int32) - 1,
        sampler_logprobs=np.zeros(mask.shape, np.float32),
        rewards=rewards,
        correct=rewards >= 1,
        finished=lengths > 0,
        valid=lengths > 0,
        extras={"task_ids": np.array([example.id for example in examples]), "given": mask, **steps},
    )


def _step_arrays(examples: Sequence[Example], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    ends = np.zeros(shape, bool)
    labels = np.full(shape, np.nan, np.float32)
    for p, example in enumerate(examples):
        for g, places in enumerate(example.ends):
            ends[p, g, places] = True
            labels[p, g, places] = np.array(example.row["labels"][g], float) if "labels" in example.row else np.nan
    return {"step_ends": ends, "step_labels": np.nan_to_num(labels), "has_label": ~np.isnan(labels)}


def prompt_arrays(tasks: Sequence[Task] | Sequence[Example]) -> dict[str, Any]:
    lengths = np.array([len(task.tokens) for task in tasks])
    mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    tokens = np.zeros(mask.shape, int)
    tokens[mask] = np.concatenate([task.tokens for task in tasks])
    return {"prompt_tokens": tokens, "prompt_mask": mask}


def after(starts: Sequence[Sequence[int]], samples: Samples) -> Samples:
    """The samples, each moved along to follow its group's first tokens."""
    more = packed.bucket(max(map(len, starts)), 1, 8)

    def moved(x: np.ndarray) -> np.ndarray:
        return np.stack([np.pad(group, [(0, 0), (len(s), more - len(s))]) for group, s in zip(x, starts, strict=True)])

    tokens = moved(samples.tokens)
    for group, start in zip(tokens, starts, strict=True):
        group[:, : len(start)] = start
    scores = map(moved, (samples.logprobs, samples.unfiltered_logprobs, samples.entropy))
    return Samples(tokens, samples.lengths + [[len(start)] for start in starts], samples.finished, *scores)
