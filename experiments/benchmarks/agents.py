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
    """Trains until the steps or the budget run out. Returns the learner, its state, and the environment steps used."""
    learner = config.recipe.learner(config)
    state = learner.init(start)
    used = 0
    for step in range(1, config.steps + 1):
        state, _, metrics = pipeline.run_step(learner, state, step)
        used += int(metrics.get("env/steps", 0))
        if used >= budget:
            break
    if not used:  # an offline method, whose steps are those of its data
        used = sum(len(task.row["actions"]) for task in learner.source.tasks)
    return learner, state, used


def within_budget(config: ConfigDict) -> int:
    """Returns the number of recorded episodes whose steps fit in the budget."""
    env = Stage.of(config.env.make)({})
    total = 0
    count = 4 * FLAGS.budget // config.env.max_turns
    for i, row in enumerate(rljax.envs.rows("train", "episodes", env, config.env.max_turns, episodes=count)):
        total += len(row["actions"])
        if total > FLAGS.budget:
            return i
    return count


def measure(config: ConfigDict, clones: dict[str, tuple[Any, int]]) -> tuple[float, int]:
    """Trains one method, and returns its score and the environment steps that count against it.

    `clones` keeps each cloned starting model with the steps of its data, so that methods of one seed share it.
    """
    kind = config.recipe.kind
    start = None
    spent = 0
    start_node = config.needs.get("start") or config.recipe.models.get("start")
    if start_node:
        if kind not in clones:
            learner, state, used = trained(Stage.of(start_node)({"config": config}))
            clones[kind] = (learner.model(state), used)
        start, spent = clones[kind]

    online = kind == "prompts"
    if online:
        if spent > FLAGS.budget / 2:
            raise app.UsageError(f"The clone's data has {spent} steps, which leaves little of the budget to play.")
        config.steps = FLAGS.budget  # more than enough: the budget ends the run
    learner, state, used = trained(config, start, FLAGS.budget - spent)
    return learner.evaluate(state, 0).metrics["score"], used + spent if online else used


def print_table(runs: list[dict[str, Any]]) -> None:
    print("| Method | Mean score | Each seed | Seconds a run |\n|---|---|---|---|")
    for method in FLAGS.methods:
        scores = [run["score"] for run in runs if run["method"] == method]
        seconds = [run["seconds"] for run in runs if run["method"] == method]
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(f"| `{method}` | {statistics.mean(scores):.1f} | {each} | {statistics.median(seconds):.0f} |")


def main(_: list[str]) -> None:
    get_config = importlib.import_module(f"rljax.experiments.{FLAGS.experiment}").get_config
    results = pathlib.Path(FLAGS.results)
    episodes = within_budget(get_config("sft"))
    runs = list(map(json.loads, results.read_text().splitlines())) if results.exists() else []
    process.prepare_process(get_config(""))
    for seed in range(FLAGS.seeds):
        clones: dict[str, tuple[Any, int]] = {}
        for method in FLAGS.methods:
            if any(run["method"] == method and run["seed"] == seed for run in runs):
                continue
            config = override(get_config(method), {"seed": seed, "data.source.episodes": episodes})
            started = time.monotonic()
            score, steps = measure(config, clones)
            seconds = round(time.monotonic() - started)
            runs.append({"method": method, "seed": seed, "score": score, "steps": steps, "seconds": seconds})
            with results.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    print_table(runs)


if __name__ == "__main__":
    app.run(main)
