"""Methods that learn from the rewards of sampled paths.

Their clips and betas are the papers', which suit a mean over the thousands of numbers of a large image.
"""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.collection import PathRollout
from rljax.data.samples import DenoisingTask
from rljax.errors import require
from rljax.learners import term
from rljax.recipes._online import online
from rljax.recipes.diffusion._builder import for_denoiser
from rljax.types import Rollouts

_CLIP = 1e-4


def _clipped() -> ConfigDict:
    return term(losses.ppo_clip, rowwise=True, low=_CLIP, high=_CLIP)


def _exact_kl() -> ConfigDict:
    return term(losses.step_kl, coef=0.0, rowwise=True)


def ddpo() -> ConfigDict:
    """DDPO: PPO's clip on each step, with rewards standardised by their prompt's recent ones. It has no critic or KL.

    An update takes all the steps of half the batch's paths; the authors shuffle the steps, but add them up likewise.
    """
    terms = dict(policy=_clipped(), kl=_exact_kl())
    return for_denoiser(online(derive=dict(advantages=advantages.per_prompt), losses=terms, minibatches=2))


def flow_grpo() -> ConfigDict:
    """Flow-GRPO: GRPO on a flow that is sampled with noise, with the exact KL of each step, and without the last step.

    Train on few `sampler.steps`, and evaluate on more `eval.steps`. The authors also evaluate a moving average of the
    weights, put equal prompts of a batch into one group, and drop the paths whose advantage is zero, KL and all.
    """
    terms = dict(policy=_clipped(), kl=term(losses.flow_grpo_kl, coef=0.04, rowwise=True))
    recipe = online(
        collect=without_last_step, derive=dict(advantages=advantages.flow_grpo), losses=terms, minibatches=2
    )
    return for_denoiser(recipe, process="flow")


def without_last_step(rollout: PathRollout, tasks: Sequence[DenoisingTask]) -> Rollouts:
    """Samples a group for each task, and trains on all the steps but the last."""
    return _without_last_step(rollout(tasks))


def _without_last_step(batch: Rollouts) -> Rollouts:
    steps = batch.mask.shape[-1]
    return batch.replace(mask=batch.mask & (np.arange(steps) < steps - 1))


def dance_grpo() -> ConfigDict:
    """DanceGRPO: GRPO for diffusions and flows, in which a group shares its first noise. It has no KL.

    It trains on a random 60% of each path's steps, and standardises each reward apart. `recipe.derive.valid.keep` turns
    on its best-of-N. A batch makes four updates, where the authors make one for every four paths of a device.
    """
    derive = {"advantages_by_reward,advantages": advantages.dance_grpo, "valid": advantages.extremes}
    terms = dict(policy=term(losses.clip_by_reward, rowwise=True), kl=_exact_kl())
    return for_denoiser(online(collect=some_steps_from_one_noise, derive=derive, losses=terms, minibatches=4))


def some_steps_from_one_noise(
    rollout: PathRollout,
    tasks: Sequence[DenoisingTask],
    rng: np.random.Generator,
    *,
    share: float = 0.6,
    same_noise: bool = True,
) -> Rollouts:
    """Samples groups that start from the `same_noise`, and trains on a random `share` of each path's earlier steps."""
    require(0 < share <= 1, f"The share of steps must be above 0 and at most 1, not {share}.")
    batch = _without_last_step(rollout(tasks, same_noise=same_noise))
    count = max(int(share * (batch.mask.shape[-1] - 1)), 1)
    ranks = np.where(batch.mask, rng.random(batch.mask.shape), np.inf).argsort(-1).argsort(-1)
    return batch.replace(mask=batch.mask & (ranks < count))


def prdp() -> ConfigDict:
    """PRDP: regresses two paths' difference in log-ratio on their difference in reward, in ten updates on each batch.

    Its optimum is that of the reward less `beta` times the KL to the reference. No code of its authors is public, so
    the formula and the settings follow descriptions of the paper.
    """
    terms = dict(policy=term(losses.prdp, weights=losses.prompt_mean))
    return for_denoiser(online(derive={}, losses=terms, epochs=10))
