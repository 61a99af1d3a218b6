"""The builder of recipes that train on recorded episodes, and behaviour cloning."""

import math
from collections.abc import Mapping
from typing import Unpack

from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind, override
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.learners import term
from rljax.learners.sources import Replayed, sample_groups
from rljax.recipes._offline import run_of
from rljax.recipes._online import Bindable, OnlineOptions, bound, online, with_settings


def recorded(
    *,
    losses: Mapping[str, Bindable],
    arrange: Bindable | None = None,
    collect: Bindable = sample_groups,
    derive: Mapping[str, Bindable] | None = None,
    **more: Unpack[OnlineOptions],
) -> ConfigDict:
    """A recipe that trains on recorded episodes, and is evaluated by playing new ones.

    `arrange` is host code that chooses among the recorded `rows`. The other arguments are as for `online`.
    """
    recipe = online(derive=derive or {}, losses=losses, collect=collect, **more)
    arrange = None if arrange is None else bound(arrange)
    return with_settings(recipe, source=bind(Replayed), kind="episodes", arrange=arrange)


def cloning(arrange: Bindable | None = None) -> ConfigDict:
    """The recipe of behaviour cloning, which is what `sft` means in an experiment with an environment.

    `arrange` is as for `recorded`.
    """
    return recorded(losses=dict(policy=term(losses.negative_log_likelihood, rowwise=True)), arrange=arrange)


def cloned(
    config: ConfigDict,
    *,
    path: str = "",
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
    episodes: int = 0,
) -> ConfigDict:
    """For `config.needs`: the model at `path`, or else a model that is first trained by behaviour cloning.

    If `steps`, `learning_rate` or `prompts` is 0, the cloning run takes that value from the main run. An online run's
    `data.path` has tasks and no episodes. In that case, the clone learns from `episodes` episodes of the experiment's
    own source.
    """
    if config.recipe.kind == "prompts":
        changes: dict[str, object] = {"data.path": "", "data.eval_path": "", "data.columns": ""}
        if episodes:
            changes["data.source.episodes"] = episodes
        has_files = bool(config.data.path)
        config = override(config, changes)
        if has_files:
            config.data.shares = {}  # they are of the sets in those files
    return run_of(config, cloning(), steps, learning_rate, prompts)


def filtered_bc() -> ConfigDict:
    """Filtered behaviour cloning: imitates only the `share` of the episodes with the highest returns."""
    return cloning(best_episodes)


def best_episodes(rows: list[Row], *, share: float = 0.1) -> list[Row]:
    """The `share` of the recorded episodes with the highest returns, and at least one."""
    require(0 < share <= 1, f"The share of episodes to keep must be above 0 and at most 1, not {share}.")
    count = max(math.floor(share * len(rows) + 1e-9), 1)
    return sorted(rows, key=lambda row: -sum(row["turn_rewards"]))[:count]
