"""NLPO, which keeps the policy to the tokens that an earlier copy of it finds likely."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import Stage, bind, use
from rljax.learners import Rollout, Task, term
from rljax.models import LanguageModel
from rljax.recipes._online import ppo
from rljax.sampling import Guided, filter_logits
from rljax.types import Rollouts


def nlpo() -> ConfigDict:
    """NLPO: PPO on the policy renormalised over a delayed copy's likeliest tokens. The KL penalty is not renormalised.

    The authors store each mask, and always allow every special token. Here the update finds the masks again, and the
    stop tokens and the sampled one are always allowed. Evaluation and export use the policy without a mask.
    """
    recipe = ppo()
    recipe.collect = bind(among_allowed)
    recipe.readouts.masked_logprobs = bind(masked_logprob)
    recipe.delay = 5
    recipe.losses.policy = term(
        losses.ppo_clip,
        weights=losses.token_mean,
        rowwise=True,
        logprobs=use("masked_logprobs"),
        old_logprobs=use("old_masked_logprobs"),
    )
    return recipe


@dataclasses.dataclass(frozen=True)
class _ActionMask:
    """Allows the delayed copy's `top_p` nucleus, its `least` likeliest tokens, and the stop tokens."""

    stop_ids: tuple[int, ...]
    top_p: float
    least: int

    def allowed(self, delayed: Array) -> Array:
        in_nucleus = jnp.isfinite(filter_logits(delayed, top_p=self.top_p))
        in_top_k = jnp.isfinite(filter_logits(delayed, top_k=max(self.least, 1)))
        is_stop = jnp.isin(jnp.arange(delayed.shape[-1]), jnp.asarray(self.stop_ids, int))
        return in_nucleus | in_top_k | is_stop

    def __call__(self, logits: Array, delayed: Array) -> Array:
        return jnp.where(self.allowed(delayed), logits, -jnp.inf)


def among_allowed(rollout: Rollout, tasks: Sequence[Task], delayed: LanguageModel, recipe: ConfigDict) -> Rollouts:
    """Samples only the tokens that the mask allows. Its settings are those of the readout, so that the two agree."""
    stop_ids = rollout.sampler.choice(rollout.model).stop_ids
    mask = _ActionMask(stop_ids, **Stage.of(recipe.readouts.masked_logprobs).settings)
    return rollout(tasks, model=Guided(rollout.model, delayed, mask))


def masked_logprob(
    logprobs: Array, delayed: Array, tokens: Array, stop_ids: tuple[int, ...], *, top_p: float = 0.9, least: int = 100
) -> Array:
    """A readout: each sampled token's log-probability, renormalised over the tokens that the mask allows.

    Args:
      logprobs: [..., V], under the policy.
      delayed: [..., V], under its delayed copy.
      tokens: [...], those that were sampled.
      stop_ids: tokens that are always allowed.
      top_p: the mask allows the delayed copy's likeliest tokens up to this total probability.
      least: it always allows at least so many of them.
    """
    sampled = jnp.arange(logprobs.shape[-1]) == tokens[..., None]
    allowed = _ActionMask(stop_ids, top_p, least).allowed(delayed) | sampled  # rounding can move the edge of a mask
    return logprobs.sum(-1, where=sampled) - jax.nn.logsumexp(logprobs, -1, where=allowed)
