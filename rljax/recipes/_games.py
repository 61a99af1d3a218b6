"""The config that the shipped games share."""

from typing import ClassVar, Protocol

from ml_collections import ConfigDict

from rljax.config import bind
from rljax.recipes.agents._recorded import cloned
from rljax.recipes.text_defaults import text_config


class Game(Protocol):
    """An environment with a small vocabulary of its own."""

    words: ClassVar[tuple[str, ...]]


def game_config(
    variant: str,
    env: type[Game],
    *,
    cloning: dict[str, object],
    settings: dict[str, object],
    method_settings: dict[str, dict[str, object]] | None = None,
) -> ConfigDict:
    """Returns the config of an experiment in which a small model learns a quick game in plain text.

    The model starts from random weights. It first imitates the episodes that the environment's `demonstrate` plays.

    Args:
      variant: as for `text_config`. The default method is `gigpo`.
      env: an environment class with the attribute `words`. The tokenizer has a token for each byte and for each word.
      cloning: the settings of `cloned`, the behaviour cloning run that comes first.
      settings: as for `text_config`.
      method_settings: as for `text_config`.
    """
    shared = {
        "model.name": "scratch",
        "model.words": env.words,
        "env.workers": 0,
        "optimizer.learning_rate": 1e-3,
        "compute.micro_batch_tokens": 2048,
        "checkpoint.every": 0,
        "log.show_every": 0,
    }
    needs = {"start": bind(cloned, **cloning)}
    return text_config(
        variant, method="gigpo", env=env, needs=needs, settings=shared | settings, method_settings=method_settings
    )
