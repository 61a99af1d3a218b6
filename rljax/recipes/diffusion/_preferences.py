"""Methods that compare the denoising errors of a better and a worse sample. They need no path."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax import mesh as meshes
from rljax.collection import PathRollout
from rljax.data.samples import DenoisingTask
from rljax.errors import require
from rljax.marks import adds
from rljax.models import Denoiser
from rljax.recipes._offline import pairwise_term
from rljax.recipes._online import online
from rljax.recipes.diffusion._builder import for_denoiser
from rljax.types import HostData, Rollouts


def diffusion_dpo() -> ConfigDict:
    """Diffusion-DPO: DPO on given pairs, with denoising errors at one random time in place of log-likelihoods."""
    recipe = online(collect=noised_pairs, derive={}, losses=dict(policy=pairwise_term(losses.diffusion_dpo)))
    return for_denoiser(recipe, kind="pairs")


@adds(beats=3)
def noised_pairs(rollout: PathRollout, tasks: Sequence[DenoisingTask], *, noisings: int = 1) -> Rollouts:
    """Collects each task's own pair, with noise added."""
    batch = rollout.noised(rollout.of_samples(tasks, np.stack([task.clean for task in tasks])), noisings)
    return _preferring(batch, np.zeros(len(tasks), int))


def seppo() -> ConfigDict:
    """SePPO: Diffusion-DPO from preferred samples alone. A random earlier checkpoint makes the others.

    That checkpoint is also the reference. Its authors have released no training code, so the formula follows
    descriptions of the paper. The collector's memory holds the trained weights as each round began.
    """
    recipe = online(collect=against_a_checkpoint, derive={}, losses=dict(policy=pairwise_term(losses.seppo)))
    return for_denoiser(recipe, kind="samples")


@adds(beats=3, ref_logprobs=3)
def against_a_checkpoint(
    rollout: PathRollout,
    tasks: Sequence[DenoisingTask],
    reference: Denoiser,
    memory: HostData,
    step: int,
    rng: np.random.Generator,
    *,
    round_steps: int = 100,
    noisings: int = 1,
) -> Rollouts:
    """Pairs each task's own sample with one from a checkpoint, which is drawn anew every `round_steps`."""
    require(round_steps >= 1, f"round_steps must be at least 1, not {round_steps}.")
    model = rollout.model
    checkpoints = memory.setdefault("checkpoints", [{}])  # the first is the start, which `reference` holds
    if (step - 1) % round_steps == 0:
        if step > 1:
            trained = {name: weight for name, weight in model.weights.items() if model.trains(name)}
            checkpoints.append({name: np.array(weight) for name, weight in meshes.fetch(trained).items()})
        memory["chosen"] = int(rng.integers(len(checkpoints)))
    earlier = reference.holding(reference.weights | checkpoints[memory["chosen"]])
    pairs = np.concatenate([np.stack([task.clean[:1] for task in tasks]), rollout.sample(tasks, 1, earlier)], 1)
    batch = rollout.noised(rollout.of_samples(tasks, pairs), noisings)
    return _preferring(batch, np.zeros(len(tasks), int)).adding(ref_logprobs=rollout.logprobs(batch, earlier))


def dragon() -> ConfigDict:
    """DRAGON: Diffusion-DPO between two sets of the policy's own samples, for rewards of whole sets or of samples.

    No code of its authors is public, so the steps follow descriptions of the paper. Its KTO form is not offered. A
    step samples two for each prompt, whatever `rollout.group_size` is.
    """
    recipe = online(collect=better_and_worse_set, derive={}, losses=dict(policy=pairwise_term(losses.diffusion_dpo)))
    return for_denoiser(recipe)


@adds(beats=3)
def better_and_worse_set(rollout: PathRollout, tasks: Sequence[DenoisingTask], *, noisings: int = 1) -> Rollouts:
    """Samples two sets. Then it swaps each prompt's two samples in turn, wherever that improves the better set."""
    batch = rollout.scored(tasks, rollout.sample(tasks, 2))
    prompts = np.arange(len(tasks))
    own_rewards = rollout.rewards_of_samples(batch)

    def score(chosen: np.ndarray) -> float:
        of_set = rollout.reward_of_set(tasks, batch.extras["samples"][prompts, chosen])
        return of_set + float(own_rewards[prompts, chosen].mean(dtype=np.float64))

    first, second = (score(np.full(len(tasks), side)) for side in (0, 1))
    chosen = np.full(len(tasks), int(second > first))
    best = max(first, second)
    differs = np.zeros(len(tasks), bool)
    for prompt in prompts:
        swapped = np.where(prompts == prompt, 1 - chosen, chosen)
        other = score(swapped)
        differs[prompt] = other > best or other < best  # neither holds for a tie, or for a reward that has failed
        if other > best:
            chosen = swapped
            best = other
    batch = _preferring(rollout.noised(batch, noisings), chosen)
    return batch.adding(beats=batch.extras["beats"] & differs[:, None, None])


def _preferring(batch: Rollouts, better: np.ndarray) -> Rollouts:
    """Marks which sample, 0 or 1, of each pair is the `better` [P]."""
    beats = np.zeros((len(better), 2, 2), bool)
    beats[np.arange(len(better)), better, 1 - better] = True
    return batch.adding(beats=beats)
