"""LMRL Gym's maze, with a small model and vocabulary made from scratch. A shortest path has an eval/score of 100.

For the partly observed maze, set env.make.partial=True and env.history=20. docs/agents.md has the figures.
"""

from ml_collections import ConfigDict

import rljax


def get_config(variant: str = "") -> ConfigDict:
    value_based = {"steps": 500, "optimizer.learning_rate": 3e-3, "recipe.derive.targets.gamma": 0.9}
    return rljax.recipes.game_config(
        variant,
        rljax.envs.Maze,
        cloning={"steps": 60, "learning_rate": 5e-3, "prompts": 4, "episodes": 50},
        settings={
            "env.max_turns": 101,
            "env.history": 0,
            "rollout.prompts": 4,
            "rollout.max_new_tokens": 1,
            "rollout.stop": ("\n",),
            "eval.samples": 5,
        },
        method_settings={
            "online": {"steps": 80},
            "offline": {
                "steps": 100,
                "rollout.prompts": 5,
                "optimizer.learning_rate": 5e-3,
                "optimizer.schedule": "linear",
            },
            "gigpo": {"recipe.losses.kl.coef": 0.0},
            "ppo": {
                "recipe.derive.raw_advantages,returns.gamma": 0.9,
                "recipe.derive.raw_advantages,returns.lam": 0.8,
            },
            "mc_returns": value_based,
            "ilql": value_based | {"recipe.delay_mix": 0.5, "recipe.losses.v.tau": 0.9},
            "archer": {
                "recipe.critic_model.steps": 10,
                "recipe.critic_model.warmup": 4,
                "recipe.critic_model.polyak": 0.3,
                "recipe.critic_model.gamma": 0.9,
            },
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
