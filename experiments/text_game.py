"""Another library's text game: env.name is the id of a Gymnasium environment, or a glob of TextWorld's .z8 files."""

from typing import Any

from ml_collections import ConfigDict

import rljax


def game(name: str) -> rljax.envs.TextWorld | rljax.envs.GymnasiumText:
    if name.endswith((".z8", ".ulx")):
        return rljax.envs.TextWorld(name)
    return rljax.envs.GymnasiumText(name)


def twenty_questions(name: str) -> Any:
    """The game of that name, or else twenty questions, so that `smoke` runs without a name."""
    return game(name) if name else rljax.envs.TwentyQuestions()


def get_config(variant: str = "") -> ConfigDict:
    settings = {"env.max_turns": 20, "rollout.max_new_tokens": 32, "eval.tasks": 32}
    return rljax.text_config(variant, env=twenty_questions if "smoke" in variant else game, settings=settings)


if __name__ == "__main__":
    rljax.run_experiment(get_config)
