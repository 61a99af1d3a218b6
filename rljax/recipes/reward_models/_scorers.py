"""Reward models that learn from pairs: a head on the language model, which scores a whole text at its last token."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind, use
from rljax.data.examples import Example
from rljax.learners import term
from rljax.recipes._offline import offline, pairwise_term, run_of
from rljax.recipes._online import critic
from rljax.types import Rollouts


def bradley_terry() -> ConfigDict:
    """A Bradley-Terry reward model: a logistic loss on the difference of a pair's scores, less the column `margin`.

    With `recipe.template`, it also reads other columns, such as a principle or a reference answer.
    """
    terms = dict(ranking=pairwise_term(losses.bradley_terry))
    return offline(scorer=True, template="", losses=terms, score=losses.final_score)


def trained_reward_model(
    config: ConfigDict, *, path: str = "", steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """For `config.needs`: the reward model at `path`, or else one that `bradley_terry` first trains on the same data.

    If `steps`, `learning_rate` or `prompts` is 0, the reward model's run takes that value from the main run.
    """
    recipe = bradley_terry()
    recipe.losses.ranking.centring = 0.01
    return run_of(config, recipe, steps, learning_rate, prompts)


def crm() -> ConfigDict:
    """CRM: two reward models, each trained on the pairs of a batch that the other finds easiest.

    The first model is the result. It follows the paper's description only. Our own choices: the second's head starts at
    zero, and each epoch after the first goes from the largest sum of the two models' margins to the smallest.
    """
    for_first = bind(losses.chosen_prompt_mean, chosen=use("for_first"))
    for_second = bind(losses.chosen_prompt_mean, chosen=use("for_second"))
    return offline(
        kind="pairs",
        scorer=True,
        collect=easiest_first,
        derive={"for_first,for_second": losses.crm_peer_review},
        losses=dict(
            first=term(losses.bradley_terry, pairwise=True, weights=for_first),
            second=term(losses.bradley_terry, pairwise=True, weights=for_second, scores=use("values")),
        ),
        score=losses.final_score,
        critic=critic(separate=True),  # the second model
    )


def easiest_first(
    batch_of: Callable[..., Rollouts],
    examples: Sequence[Example],
    all_examples: Sequence[Example],
    outputs: Any,
    cursor: int,
    memory: dict[str, np.ndarray],
) -> Rollouts:
    """CRM's curriculum: the first epoch has the usual order, and each later one goes from easy pairs to hard ones."""

    def order_by_margin() -> np.ndarray:
        margins = []
        for start in range(0, len(all_examples), len(examples)):
            batch = batch_of(all_examples[start : start + len(examples)])
            found = outputs(batch, {"values"})
            both_models = losses.final_score(found["scores"] + found["values"], batch.mask)  # type: ignore[arg-type]
            margins += losses.preference_margin(both_models).tolist()
        return np.argsort(np.negative(margins), kind="stable")

    chosen = []
    for position, example in enumerate(examples, cursor):
        epoch, place = divmod(position, len(all_examples))
        if epoch > 0 and place == 0:
            memory["order"] = order_by_margin()
        chosen.append(all_examples[memory["order"][place]] if "order" in memory else example)
    return batch_of(chosen)
