"""The builder of recipes that train on written responses, its parts, and SFT and DPO, which others extend."""

from collections.abc import Callable, Mapping
from typing import Unpack

from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind, override
from rljax.learners import term
from rljax.learners.sources import Written, as_written
from rljax.recipes._online import Bindable, OnlineOptions, bound, online, with_settings


def offline(
    *,
    losses: Mapping[str, Bindable],
    score: Bindable,
    kind: str = "rankings",
    arrange: Bindable | None = None,
    collect: Bindable = as_written,
    derive: Mapping[str, Bindable] | None = None,
    scorer: bool = False,
    template: str | None = None,
    **more: Unpack[OnlineOptions],
) -> ConfigDict:
    """Returns a recipe that trains on responses from a dataset, and samples none. docs/preferences.md has the details.

    Args:
      losses: the terms of the loss, by name; see `rljax.term`.
      score: for evaluation, a stage that gives each held-out response a number [P, G], higher for a better response.
      kind: the kind of rows to read: "chats", "rankings", "pairs", "labels" or "ratings". A pair is a ranking of two.
      arrange: a function that rewrites the `rows` of a `split` before they are tokenised. It may also take the `train`
        rows, an `rng`, and the `columns` that the template reads.
      collect: a function that makes a batch of a step's examples.
      derive: as for `online`.
      scorer: trains a reward model, whose output is `scores` in place of `logprobs`.
      template: the template of the text that a reward model reads; see docs/reward-models.md. With "", the model keeps
        the template that it was trained with, if any. With None, the model uses no template, and the recipe has no key
        `template`.
      **more: as for `online`. `score` may take the `head` too.
    """
    recipe = online(derive=derive or {}, losses=losses, collect=collect, **more)
    if template is not None:
        recipe = with_settings(recipe, template=template)
    return with_settings(
        recipe,
        source=bind(Written),
        kind=kind,
        scorer=scorer,
        score=bound(score),
        arrange=None if arrange is None else bound(arrange),
    )


def pairwise_term(loss: Callable[..., object], **settings: object) -> ConfigDict:
    """Returns the term of a loss on preference pairs, such as `losses.dpo`.

    The loss is averaged over each prompt's pairs, and then over prompts. `settings` are those of `loss`, and may
    include the term's `coef`.
    """
    return term(loss, weights=losses.pair_mean, pairwise=True, **settings)  # type: ignore[arg-type]


def run_of(
    config: ConfigDict, recipe: ConfigDict, steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """Returns the config of a second run, which trains an offline `recipe` on the same model and data as `config`.

    Use it in a function for `config.needs` or `recipe.models`. If `steps`, `learning_rate` or `prompts` is 0, the
    second run takes that value from `config`. In a function for `recipe.trainers`, no second run is started: only the
    recipe's loss and the optimizer settings are used, on the batches that the `schedule` passes in.
    """
    without_sampling = {
        "staleness": 0,
        "rollout.temperature": 1.0,
        "eval.reward": "",
        "eval.kl": False,
        "eval.every": 0,
        "search.methods": "",
    }
    sizes = {"steps": steps, "optimizer.learning_rate": learning_rate, "rollout.prompts": prompts}
    run = override(config, without_sampling | {key: size for key, size in sizes.items() if size})
    run.recipe = recipe
    run.needs = {}
    return run


def reading_file(config: ConfigDict, path: str) -> ConfigDict:
    """Returns a copy of a config that trains on the file at `path`, without the settings of its own files."""
    config = override(config, {"data.path": path, "data.eval_path": "", "data.columns": ""})
    config.data.shares = {}
    return config


def sft() -> ConfigDict:
    """Supervised fine-tuning: the mean negative log-likelihood of the assistant's tokens, its stop tokens too."""
    return offline(
        kind="chats",
        losses=dict(policy=term(losses.negative_log_likelihood, rowwise=True)),
        score=losses.summed_logprobs,
    )


def dpo() -> ConfigDict:
    """DPO: a logistic loss on the margin between a pair's log-ratios to the reference.

    Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290. The reference is the model that the run
    starts from. A ranking counts as the mean of its pairs.
    """
    return offline(losses=dict(policy=pairwise_term(losses.dpo)), score=losses.sequence_log_ratio)
