"""What a run says of its data sets: at its start, and in the metrics of each step."""

import logging
import math

import numpy as np
from ml_collections import ConfigDict

from rljax.collection.scoring import mean
from rljax.data import sets
from rljax.data.order import Order
from rljax.data.tokenized import Tokenized
from rljax.learners.task_pool import drawing
from rljax.rewards.scorer import Scorer
from rljax.types import Metrics, Rollouts

log = logging.getLogger("rljax")

_MOST_LISTED = 20


def describe(config: ConfigDict, order: Order, held_out: Tokenized, scorer: Scorer | None) -> None:
    """Logs a line for each named set, and the run's length in both steps and epochs."""
    _describe_length(config, order)
    if drawing.is_on(config):
        _describe_pool(config, order)
    if sets.UNNAMED in order.shares:
        return
    names = [name for name in dict.fromkeys([*order.shares, *held_out.ids_by_set]) if name != sets.UNNAMED]
    for name in names[:_MOST_LISTED]:
        facts = ["only evaluated"]
        if name in order.shares:
            size = order.sizes[name]
            facts = [f"{100 * order.shares[name]:.3g}% of each batch"]
            if math.isfinite(size):
                passes = order.steps * config.rollout.prompts * order.shares[name] / size
                facts.append(f"{size} training rows ({passes:.3g} passes)")
            else:
                facts.append("endless")
        facts.append(f"{len(held_out.ids_by_set.get(name, ()))} held out")
        if scorer:
            facts.append(_scored_by(scorer, name, config.eval.reward))
        log.info(f"Set {name}: {', '.join(facts)}")
    if len(names) > _MOST_LISTED:
        log.info(
            f"There are {len(names) - _MOST_LISTED} more sets. To treat them all as one set, use data.path=NAME=PATH."
        )


def _describe_length(config: ConfigDict, order: Order) -> None:
    """One row stands in for the data of an unconditional denoiser or a one-task game, where epochs mean nothing."""
    if order.is_endless or (order.epoch_size == 1 and not config.epochs):
        return
    epochs = config.epochs or order.steps * config.rollout.prompts / order.epoch_size
    log.info(
        f"Training rows: {order.epoch_size}. Rows per step: {config.rollout.prompts}. Steps: {order.steps}. "
        f"Epochs: {epochs:.3g}."
    )


def _describe_pool(config: ConfigDict, order: Order) -> None:
    """Warns of a pool that will do nothing."""
    if not getattr(config.recipe.source.fn, "has_pool", False):
        log.info("This method does not sample its batches, so the settings of `pool` have no effect on it.")
        return
    places = order.steps * config.rollout.prompts
    if not config.pool.write and all(places * share <= order.sizes[name] for name, share in order.shares.items()):
        log.warning(
            "The pool judges a task by its earlier responses, but this run is too short to meet any task twice, so "
            "the pool will have no effect."
        )


def _scored_by(scorer: Scorer, set_name: str, preferred: str) -> str:
    """A reward without `sets` may give None for a whole set, which is not known before it is called."""
    main = scorer.task_reward(set_name, preferred)
    if main == preferred or scorer.sets[main] or len(scorer.applying_to(set_name)) == 1:
        return f"scored by {main}"
    return f"scored by {main} unless that gives None"


def groups_by_set(order: Order, batch: Rollouts) -> dict[str, np.ndarray]:
    """Marks the groups [P] of each named set."""
    if not order.named_sets:
        return {}
    names = np.array([order.name_of(task_id) for task_id in batch.extras["task_ids"].tolist()], object)
    return {name: names == name for name in order.named_sets}


def shares(order: Order, batch: Rollouts) -> Metrics:
    """The share that each set has of the groups that are trained on."""
    trained = batch.valid.any(1)
    return {f"data/share/{name}": mean(own[trained]) for name, own in groups_by_set(order, batch).items()}
