"""A denoiser's batches: paths that are sampled and scored, and clean samples with noise added."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
import PIL.Image

from rljax import images
from rljax.collection import transcripts
from rljax.collection.assembly import prompt_arrays
from rljax.collection.scoring import Columns, Scoring
from rljax.data.json_rows import Row
from rljax.data.samples import DenoisingTask
from rljax.diffusion import Paths, Sampler
from rljax.errors import require
from rljax.models.denoisers.denoiser import NO_LABEL, Blend, Denoiser
from rljax.policies.denoiser import DenoiserPolicy
from rljax.policies.protocol import Constants, read_outputs
from rljax.sampling.denoising import Drawer
from rljax.types import Field, Rollouts

_SHOWN_NUMBERS = 16  # a sample that is no image is logged if it has at most so many


@dataclasses.dataclass(kw_only=True)
class PathRollout(Scoring):
    """Samples and scores for a denoiser's collector: `rollout(tasks)` returns a scored batch.

    A *path* is the sequence of denoising steps from noise to one sample. In the batch, those steps take the place of
    tokens. Each training step gets a new `PathRollout`. docs/denoisers.md lists the arrays of its batches.
    """

    model: Denoiser
    policy: DenoiserPolicy  # internal
    drawer: Drawer  # internal
    budget: int  # internal: the steps in a lane's micro-batch, for `logprobs`
    device_lock: Callable[[], contextlib.AbstractContextManager[None]]  # internal: held while the devices sample
    prompt_ids: Callable[[str], int]  # internal: a number for each distinct training prompt
    evaluated: Denoiser | Blend | None = None  # internal: in an evaluation, what samples. It then keeps no paths.

    def __call__(
        self,
        tasks: Sequence[DenoisingTask],
        group_size: int | None = None,
        temperature: float | None = None,
        model: Denoiser | None = None,
        same_noise: bool = False,
    ) -> Rollouts:
        """Samples and scores a group of paths for each task.

        Args:
          tasks: at least one.
          group_size: by default the run's.
          temperature: the share of the sampler's noise. Rows of another than 1 should not be trained on.
          model: by default the policy.
          same_noise: starts all the paths of a group from one noise, so that they differ only by their steps.
        """
        if self.evaluated:
            return self.scored(tasks, self.sample(tasks, group_size, model))
        size = group_size or self.group_size
        drawer = self.drawer
        if temperature is not None:
            drawer = dataclasses.replace(drawer, sampler=drawer.sampler.at_temperature(temperature))
        starts = np.arange(len(tasks) * size) // (size if same_noise else 1)
        with self.timed("time/sample"), self.device_lock():
            paths = drawer.paths(model or self.model, _labels(tasks, size), starts, self.next_key())
        self.counts["sampled_tokens"] += paths.logprobs.size
        paths = jax.tree.map(lambda array: array.reshape(len(tasks), size, *array.shape[1:]), paths)
        batch = _with_paths(self.scored(tasks, paths.states[:, :, -1]), paths, drawer.sampler)
        if model is not None and model is not self.model:
            self.note_origin(batch, "another model")
        elif drawer != self.drawer:
            self.note_origin(batch, f"temperature {temperature:g}")
        return batch

    def sample(
        self, tasks: Sequence[DenoisingTask], group_size: int | None = None, model: Denoiser | None = None
    ) -> np.ndarray:
        """Returns a group of samples [P, G, ...] for each task, without their paths, and unscored."""
        size = group_size or self.group_size
        with self.timed("time/sample"), self.device_lock():
            samples = self.drawer.samples(model or self.evaluated or self.model, _labels(tasks, size), self.next_key())
        self.counts["sampled_tokens"] += len(samples) * self.drawer.sampler.steps
        return samples.reshape(len(tasks), size, *samples.shape[1:])

    def of_samples(self, tasks: Sequence[DenoisingTask], samples: np.ndarray) -> Rollouts:
        """Makes a batch of samples [P, G, ...], with rewards of zero. It has no steps until it is `noised`."""
        shape = samples.shape[:2]
        require(
            samples.shape == (len(tasks), shape[1], *self.model.shape),
            f"Samples must be [{len(tasks)} tasks, G, {str(self.model.shape).strip('(,)')}], not {samples.shape}.",
        )
        ids = {
            "task_ids": np.array([task.id for task in tasks]),
            "prompt_ids": np.array([self.prompt_ids(task.row["prompt"]) for task in tasks]),
        }
        batch = Rollouts.of(
            prompt_arrays(tasks)
            | _steps(np.ones((*shape, 1), bool), given=True)
            | ids
            | {"rewards": np.zeros(shape, np.float32), "correct": np.zeros(shape, bool)}
            | {"finished": np.ones(shape, bool), "valid": np.ones(shape, bool), "samples": samples}
        )
        return batch.declaring(samples=Field("PG", self.model.shape))

    def scored(self, tasks: Sequence[DenoisingTask], samples: np.ndarray) -> Rollouts:
        """As `of_samples`, with the rewards that those samples earn."""
        batch = self.of_samples(tasks, samples)
        columns = self._columns(tasks, samples)
        grades = self.grade(tasks, columns, list(map(_shown, columns["completions"])))
        shape = batch.valid.shape
        batch = batch.replace(
            rewards=grades.total.reshape(shape),
            correct=grades.correct.reshape(shape),
            valid=grades.valid.reshape(shape),
        )
        return self.with_grades(batch, grades)

    def noised(self, batch: Rollouts, noisings: int = 1, unlabelled: float = 0.0) -> Rollouts:
        """Adds noised copies of each sample to a batch from `of_samples` or `scored`. They act as its tokens.

        A copy's `logprobs` is minus its denoising error. The samples of a group share their times and their noise.

        Args:
          batch: has the clean samples.
          noisings: the number of copies of each sample.
          unlabelled: the share of prompts whose label is dropped, which classifier-free guidance needs.
        """
        require(noisings >= 1, f"noisings must be at least 1, not {noisings}.")
        require(0 <= unlabelled <= 1, f"unlabelled must be from 0 to 1, not {unlabelled}.")
        rng = np.random.default_rng(np.asarray(jax.random.key_data(self.next_key())))
        prompts, size = batch.valid.shape
        shape = (prompts, size, noisings)
        # One time in each equal part of the range, which is as unbiased as independent ones, and steadier.
        parts = rng.permutation(prompts * noisings).reshape(prompts, 1, noisings)
        times = ((parts + 1 - rng.random(parts.shape)) / parts.size).astype(np.float32)
        noise = rng.standard_normal((prompts, 1, noisings, *self.model.shape), np.float32)
        arrays = batch.named() | _steps(np.ones(shape, bool), given=True)
        arrays["prompt_tokens"] = np.where(rng.random((prompts, 1)) < unlabelled, NO_LABEL, batch.prompt_tokens)
        arrays["times"] = np.broadcast_to(times, shape)
        arrays["noise"] = np.broadcast_to(noise, (*shape, *self.model.shape))
        return Rollouts.of(arrays).declaring(**dict(batch.declared))

    def logprobs(self, batch: Rollouts, model: Denoiser | None = None) -> np.ndarray:
        """Returns the log-probability of each step of a batch, [P, G, T], by default under the policy."""
        constants = Constants((model or self.model).weights, {})
        with self.device_lock():
            return read_outputs(self.policy, {}, constants, batch, (), self.drawer.mesh, self.budget)["logprobs"]

    def rewards_of_samples(self, batch: Rollouts) -> np.ndarray:
        """Returns a scored batch's rewards [P, G], leaving out the reward functions made by `rewards.of_set`."""
        rewards = np.zeros(batch.valid.shape, np.float32)
        for name, stage in self.scorer.stages.items():
            if not hasattr(stage.fn, "of_whole_set"):
                rewards += self.scorer.weights[name] * np.nan_to_num(batch.extras[f"reward_{name}"])
        return rewards

    def reward_of_set(self, tasks: Sequence[DenoisingTask], samples: np.ndarray) -> float:
        """Returns the weighted sum of the rewards that are marked `of_set`, for one sample [P, ...] of each task."""
        return self.whole_set_reward(self._columns(tasks, samples[:, None]))

    def _columns(self, tasks: Sequence[DenoisingTask], samples: np.ndarray) -> Columns:
        columns = self.task_columns([task for task in tasks for _ in range(samples.shape[1])])
        rows = np.array(samples).reshape(-1, *self.model.shape)
        rows.flags.writeable = False  # or one reward could change what the next one sees
        columns["samples"] = list(rows)
        columns["completions"] = _completions(rows)
        columns["finished"] = [True] * len(rows)
        return columns


def unscored_transcripts(tasks: Sequence[DenoisingTask], samples: np.ndarray) -> list[Row]:
    """What the log says of samples [P, G, ...] that no reward has seen."""
    rows = []
    for group, task in enumerate(tasks):
        for completion in _completions(samples[group]):
            row = transcripts.of_task(task, group) | _shown(completion) | {"reward": None, "finished": True}
            rows.append(transcripts.without_tokens(row))
    return rows


def _completions(samples: np.ndarray) -> list[PIL.Image.Image] | list[np.ndarray]:
    return images.of_samples(samples) if images.is_picture(samples.shape[1:]) else list(samples)


def _shown(sample: PIL.Image.Image | np.ndarray) -> Row:
    """The start of a sample's transcript."""
    row: Row = {transcripts.TOKENS: {}}
    if isinstance(sample, PIL.Image.Image):
        row["completion"] = images.passing_tag(sample)
    elif sample.size <= _SHOWN_NUMBERS:
        row["sample"] = [float(f"{number:.4g}") for number in sample.ravel().tolist()]
        row["completion"] = str(row["sample"])
    else:
        row["completion"] = f"[an array of {sample.shape}]"
    return row


def _labels(tasks: Sequence[DenoisingTask], group_size: int) -> np.ndarray:
    return np.repeat([task.tokens[0] for task in tasks], group_size)


def _steps(mask: np.ndarray, given: bool, logprobs: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The arrays [P, G, T] that every batch has for its tokens."""
    if logprobs is None:
        logprobs = np.zeros(mask.shape, np.float32)
    zeros = np.zeros(mask.shape, np.int32)
    return {
        "tokens": zeros,
        "turn_ids": zeros,
        "mask": mask,
        "given": mask & given,
        "sampler_logprobs": logprobs,
        "unfiltered_logprobs": logprobs,
    }


def _with_paths(batch: Rollouts, paths: Paths, sampler: Sampler) -> Rollouts:
    """A step without noise has no probability, so it is outside the mask."""
    states = np.asarray(paths.states)
    deviations = np.asarray(paths.deviations)
    number_weight = 1.0 if sampler.summed else 1 / math.prod(states.shape[3:])
    arrays = batch.named() | _steps(deviations > 0, given=False, logprobs=np.asarray(paths.logprobs))
    arrays |= {
        "states": states[:, :, :-1],
        "next_states": states[:, :, 1:],
        "times": np.broadcast_to(sampler.times[:-1], deviations.shape),
        "next_times": np.broadcast_to(sampler.times[1:], deviations.shape),
        "deviations": deviations,
        "number_weights": np.full(deviations.shape, number_weight, np.float32),
    }
    return Rollouts.of(arrays).declaring(**dict(batch.declared))
