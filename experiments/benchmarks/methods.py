"""Runs every method: as `smoke`, to see it train and resume; or on `toy`, for the table of docs/methods.md.

For the table, each method gets the best of `--rates` on seed 100, and is then run on seeds from 0. It resumes.
That is over 400 runs, so they are of a short form of `toy`; `--noshort` takes the experiment's own defaults.
"""

import json
import logging
import pathlib
from typing import Any

import smoke_runs
from absl import app, flags
from rljax.experiments import toy

import rljax
from rljax.recipes.control_defaults import CONTROL
from rljax.runtime.logs.history import interquartile

FLAGS = flags.FLAGS
flags.DEFINE_enum("measure", "toy", ["smoke", "toy"], "What to run.")
flags.DEFINE_list("methods", None, "By default all; for the table, those that need no preferences.")
flags.DEFINE_bool("short", True, "Name one symbol in place of two, with a tenth of the samples.")
flags.DEFINE_list("rates", ["3e-4", "1e-3", "3e-3"], "Learning rates to choose among. A single one is just used.")
flags.DEFINE_integer("seeds", 5, "Runs of each method.", lower_bound=1)
flags.DEFINE_string("settings", "{}", "Changes to the config, as JSON.")
flags.DEFINE_string("workdir", None, "A folder for the runs.", required=True)

_SHORT = {"data.source.ending": (0,), "steps": 60, "rollout.prompts": 8, "rollout.group_size": 8}


def train(experiment: Any, variant: str, folder: str = "", **changes: Any) -> list[dict[str, Any]]:
    workdir = pathlib.Path(FLAGS.workdir, variant, folder)
    rljax.train(rljax.config.override(experiment.get_config(variant), changes | json.loads(FLAGS.settings)), workdir)
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def on_toy(method: str) -> str:
    settings: dict[str, Any] = dict(_SHORT) if FLAGS.short else {}
    if method == "kimi_length" and FLAGS.short:
        settings["recipe.derive.rewards.start"] = 40  # two thirds of the way, as in the long form
    if method == "sdft":  # its teacher is the model itself, which must first learn to copy a hint
        train(toy, "sft", "copying", **settings | {"data.source.copying": True, "rollout.prompts": 32})
        settings["init_from"] = str(pathlib.Path(FLAGS.workdir, "sft", "copying"))

    def at(rate: str, seed: int) -> list[dict[str, Any]]:
        return train(toy, method, f"{rate}/{seed}", **settings, **{"optimizer.learning_rate": rate, "seed": seed})

    best = max(FLAGS.rates, key=lambda rate: at(rate, 100)[-1]["eval/score"]) if FLAGS.rates[1:] else FLAGS.rates[0]
    runs = [at(best, seed) for seed in range(FLAGS.seeds)]
    score = "{:.2f} ({:.2f} to {:.2f})".format(*interquartile([lines[-1]["eval/score"] for lines in runs]))
    length = sum(lines[-1].get("eval/length/mean", 0) for lines in runs) / len(runs)
    tokens = sum(line.get("sampled_tokens", 0) for lines in runs for line in lines[1:]) / len(runs)
    return f"{best} | {score} | {length:.1f} | {tokens / 1000:.0f}"


def main(_: list[str]) -> None:
    for name in ("rljax", "absl", ""):
        logging.getLogger(name).setLevel(logging.ERROR)
    columns = smoke_runs.COLUMNS if FLAGS.measure == "smoke" else ["Rate", "Score", "Length", "Thousand tokens sampled"]
    print(f"| Method | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    known = rljax.recipes.METHODS
    every = [*known, *(f"control:{name}" for name in CONTROL)]
    usual = every if FLAGS.measure == "smoke" else [x for x in known if known[x].experiment == "arithmetic"]
    failed = False
    for method in FLAGS.methods or usual:
        if FLAGS.measure == "smoke":
            cells = " | ".join(smoke_runs.row(method, pathlib.Path(FLAGS.workdir), json.loads(FLAGS.settings)))
        else:
            cells = on_toy(method)
        print(f"| `{method}` | {cells} |", flush=True)
        failed |= "FAILED" in cells
    if failed:
        raise SystemExit("Some methods failed.")


if __name__ == "__main__":
    app.run(main)
