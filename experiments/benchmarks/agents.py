"""Compares methods on a game with an equal budget of environment steps. It keeps its results, and resumes.

An offline method gets recorded episodes of that many steps. An online one plays them, less those of its clone's data.
"""

import importlib
import json
import math
import pathlib
import statistics
import time
from typing import Any

from absl import app, flags
from ml_collections import ConfigDict

import rljax
from rljax.config import Stage, override
from rljax.runtime import pipeline, process

FLAGS = flags.FLAGS
flags.DEFINE_string("experiment", "maze", "A shipped game.")
flags.DEFINE_list("methods", "sft,filtered_bc,mc_returns,ilql,ppo,grpo,gigpo,archer", "`sft` is behaviour cloning.")
flags.DEFINE_integer("seeds", 3, "Runs of each.", lower_bound=1)
flags.DEFINE_integer("budget", 40_000, "Environment steps.", lower_bound=1)
flags.DEFINE_string("results", None, "A JSON Lines file, with a line for each run.", required=True)


def trained(config: ConfigDict, start: Any = None, budget: float = math.inf) -> tuple[Any, Any, int]:
    """The learner, its last state, and the environment steps that it used."""
    learner = config.recipe.learner(config)
    state = learner.init(start)
    used = 0
    for step in range(1, config.steps + 1):
        state, _, metrics = pipeline.run_step(learner, state, step)
        if (used := used + int(metrics.get("env/steps", 0))) >= budget:
            break
    return learner, state, used or sum(len(task.row["actions"]) for task in learner.source.tasks)


def within_budget(config: ConfigDict) -> int:
    """The number of recorded episodes whose steps fit."""
    env = Stage.of(config.env.make)({})
    total = 0
    count = 4 * FLAGS.budget // config.env.max_turns
    for i, row in enumerate(rljax.envs.rows("train", "episodes", env, config.env.max_turns, episodes=count)):
        if (total := total + len(row["actions"])) > FLAGS.budget:
            return i
    return count


def main(_: list[str]) -> None:
    get_config = importlib.import_module(f"rljax.experiments.{FLAGS.experiment}").get_config
    path = FLAGS.results
    results = pathlib.Path(path)
    episodes = within_budget(get_config("sft"))
    runs = list(map(json.loads, results.read_text().splitlines())) if results.exists() else []
    process.prepare_process(get_config(""))
    for seed in range(FLAGS.seeds):
        clones: dict[str, tuple[Any, int]] = {}
        for method in (x for x in FLAGS.methods if not any((r["method"], r["seed"]) == (x, seed) for r in runs)):
            config = override(get_config(method), {"seed": seed, "data.source.episodes": episodes})
            started = time.monotonic()
            online = config.recipe.kind == "prompts"
            start = None
            spent = 0
            if node := config.needs.get("start") or config.recipe.models.get("start"):
                if config.recipe.kind not in clones:
                    learner, state, spent = trained(Stage.of(node)({"config": config}))
                    clones[config.recipe.kind] = learner.model(state), spent
                start, spent = clones[config.recipe.kind]
            if online and spent > FLAGS.budget / 2:
                raise app.UsageError(f"The clone's data has {spent} steps, which leaves little of the budget to play.")
            config.steps = FLAGS.budget if online else config.steps
            learner, state, used = trained(config, start, FLAGS.budget - spent)
            run = {"method": method, "seed": seed, "score": learner.evaluate(state, 0).metrics["score"]}
            runs.append(run | {"steps": used + spent * online, "seconds": round(time.monotonic() - started)})
            with results.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    print("| Method | Mean score | Each seed | Seconds a run |\n|---|---|---|---|")
    for method in FLAGS.methods:
        scores, seconds = ([run[key] for run in runs if run["method"] == method] for key in ("score", "seconds"))
        each = ", ".join(f"{x:.1f}" for x in scores)
        print(f"| `{method}` | {statistics.mean(scores):.1f} | {each} | {statistics.median(seconds):.0f} |")


if __name__ == "__main__":
    app.run(main)
