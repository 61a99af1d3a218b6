"""NLPO, which keeps the policy to the tokens that an earlier copy of it finds likely."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import Stage, bind, use
from rljax.learners import Rollout, Task
from rljax.recipes._online import policy_terms, ppo
from rljax.sampling import Guided, filter_logits
from rljax.types import Rollouts


def nlpo() -> ConfigDict:
    """PPO on the policy renormalised over a delayed copy's likeliest tokens. The KL penalty is not renormalised.

    The authors store each mask, and always allow every special token. Here the update finds the masks again, and the
    stop tokens and the sampled one are always allowed. Evaluation and export use the policy without a mask.
    """
    recipe = ppo()
    recipe.collect = bind(among_allowed)
    recipe.readouts.masked_logprobs = bind(masked_logprob)
    recipe.delay = 5
    masked: dict[str, Any] = dict(logprobs=use("masked_logprobs"), old_logprobs=use("old_masked_logprobs"))
    recipe.losses.policy = policy_terms(losses.ppo_clip, losses.token_mean, **masked)["policy"]
    return recipe


@dataclasses.dataclass(frozen=True)
class _Mask:
    stop_ids: tuple[int, ...]
    top_p: float
    least: int

    def allowed(self, delayed: Array) -> Array:
        likely = jnp.maximum(filter_logits(delayed, top_p=self.top_p), filter_logits(delayed, top_k=max(self.least, 1)))
        return jnp.isfinite(likely) | jnp.isin(jnp.arange(delayed.shape[-1]), jnp.asarray(self.stop_ids, int))

    def __call__(self, logits: Array, delayed: Array) -> Array:
        return jnp.where(self.allowed(delayed), logits, -jnp.inf)


def among_allowed(rollout: Rollout, tasks: Sequence[Task], delayed: Any, recipe: ConfigDict) -> Rollouts:
    mask = _Mask(rollout.sampler.choice(rollout.model).stop_ids, **Stage.of(recipe.readouts.masked_logprobs).settings)
    return rollout(tasks, model=Guided(rollout.model, delayed, mask))


def masked_logprob(
    logprobs: Array, delayed: Array, tokens: Array, stop_ids: tuple[int, ...], *, top_p: float = 0.9, least: int = 100
) -> Array:
    chosen = jnp.arange(logprobs.shape[-1]) == tokens[..., None]
    allowed = _Mask(stop_ids, top_p, least).allowed(delayed) | chosen  # rounding can move the edge of a mask
    return logprobs.sum(-1, where=chosen) - jax.nn.logsumexp(logprobs, -1, where=allowed)
