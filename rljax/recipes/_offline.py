"""How a recipe for the offline learner is put together, and the two that most others start from."""

from collections.abc import Callable, Mapping
from typing import Any

from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind, override
from rljax.learners import term
from rljax.learners.sources import Written, as_written
from rljax.losses.preference import log_ratios, total
from rljax.recipes._online import bound, online, with_settings


def offline(
    *,
    losses: Mapping[str, Any],
    score: Any,
    kind: str = "rankings",
    arrange: Any = None,
    collect: Any = as_written,
    derive: Mapping[str, Any] | None = None,
    scorer: bool = False,
    **more: Any,
) -> ConfigDict:
    """A recipe that trains on written responses. docs/preferences.md has the details.

    Args:
      losses: the named terms of the loss; see `rljax.term`.
      score: a stage that gives each held-out response a number [P, G], higher for a better one.
      kind: of the rows to read. A pair is a ranking of two.
      arrange: host code that rewrites the `rows` of a `split` before they are encoded.
      collect: host code that makes a batch of a step's examples.
      derive: as for `online`.
      scorer: trains a reward model, which has `scores` in place of `logprobs`.
      **more: `head`, which `score` also gets, `critic` and `models`, as for `online`.
    """
    recipe = online(derive=derive or {}, losses=losses, collect=collect, **more)
    own = dict(score=bound(score), arrange=arrange and bound(arrange))
    return with_settings(recipe, source=bind(Written), kind=kind, scorer=scorer, **own)


def on_pairs(loss: Callable[..., Any], **settings: Any) -> ConfigDict:
    """A term in which every prompt counts the same, shared among its pairs."""
    return term(loss, weights=losses.pair_mean, pairwise=True, **settings)


def run_of(config: ConfigDict, recipe: ConfigDict, steps: int, learning_rate: float, prompts: int) -> ConfigDict:
    """The config of a run that trains an offline `recipe` on the same model and data. A zero changes nothing."""
    sizes = {"steps": steps, "optimizer.learning_rate": learning_rate, "rollout.prompts": prompts}
    plain: dict[str, Any] = {
        "staleness": 0,
        "rollout.temperature": 1.0,
        "eval.reward": "",
        "eval.kl": False,
        "eval.every": 0,
    }
    plain["search.methods"] = ""
    config = override(config, plain | {key: value for key, value in sizes.items() if value})
    config.recipe = recipe
    config.needs = {}
    return config


def sft() -> ConfigDict:
    """The mean negative log-likelihood of the assistant's tokens, its stop tokens too. arXiv:2203.02155."""
    return offline(kind="chats", losses=dict(policy=term(negative_logprob, rowwise=True)), score=summed_logprobs)


def dpo() -> ConfigDict:
    """`losses.dpo` on written pairs. Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.

    The reference is the model that the run starts from. A ranking counts as the mean of its pairs.
    """
    return offline(losses=dict(policy=on_pairs(losses.dpo)), score=implicit_reward)


def negative_logprob(logprobs: Array) -> Array:
    return -logprobs


def summed_logprobs(logprobs: Array, mask: Array) -> Array:
    return total(logprobs, mask)


def mean_logprobs(logprobs: Array, mask: Array) -> Array:
    return total(logprobs, mask, per_token=True)


def implicit_reward(logprobs: Array, ref_logprobs: Array, mask: Array, *, per_token: bool = False) -> Array:
    """DPO's, without the factor `beta`, which changes no order."""
    return log_ratios(logprobs, ref_logprobs, mask, per_token)
