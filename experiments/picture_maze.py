"""A small model, made from scratch, finds its way around a wall in `point_maze` from its images.

It first imitates a clumsy demonstrator. The methods `srpo` and `grape` are for such policies.
"""

from ml_collections import ConfigDict

import rljax
from rljax.experiments.papers.tasks import point_maze, slow_features


def get_config(variant: str = "") -> ConfigDict:
    config = rljax.recipes.game_config(
        variant,
        point_maze.Maze,
        cloning={"steps": 200, "learning_rate": 3e-3, "prompts": 8, "episodes": 480},
        settings=point_maze.PLAYING | {"model.encoder": "trained", "env.make.layout": point_maze.WALL},
        method_settings={
            "online": {"steps": 20, "optimizer.learning_rate": 3e-3},
            "srpo": {"recipe.collect.embed": slow_features.embed},
        },
    )
    if "smoke" in variant:
        # A smoke run's reward passes 1 in every episode, and `srpo` learns only where some succeed and some fail.
        config.correct.at = 2.0
    return config


if __name__ == "__main__":
    rljax.run_experiment(get_config)
