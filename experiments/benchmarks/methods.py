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

_COLUMNS = ["Rate", "Score", "Length", "Thousand tokens sampled"]
_TUNING_SEED = 100
_SHORT = {"data.source.ending": (0,), "steps": 60, "rollout.prompts": 8, "rollout.group_size": 8}


def train(variant: str, folder: str, changes: dict[str, Any]) -> smoke_runs.Lines:
    """Trains on `toy`, or resumes, and returns the lines of metrics.jsonl."""
    workdir = pathlib.Path(FLAGS.workdir, variant, folder)
    rljax.train(rljax.config.override(toy.get_config(variant), changes | json.loads(FLAGS.settings)), workdir)
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def on_toy(method: str) -> list[str]:
    """Runs a method on `toy`, and returns its cells under `_COLUMNS`."""
    settings: dict[str, Any] = dict(_SHORT) if FLAGS.short else {}
    if method == "kimi_length" and FLAGS.short:
        settings["recipe.derive.rewards.start"] = 40  # two thirds of the way, as in the long form
    if method == "sdft":  # its teacher is the model itself, which must first learn to copy a hint
        train("sft", "copying", settings | {"data.source.copying": True, "rollout.prompts": 32})
        settings["init_from"] = str(pathlib.Path(FLAGS.workdir, "sft", "copying"))

    def run(rate: str, seed: int) -> smoke_runs.Lines:
        return train(method, f"{rate}/{seed}", settings | {"optimizer.learning_rate": rate, "seed": seed})

    best = FLAGS.rates[0]
    if len(FLAGS.rates) > 1:
        best = max(FLAGS.rates, key=lambda rate: run(rate, _TUNING_SEED)[-1]["eval/score"])
    runs = [run(best, seed) for seed in range(FLAGS.seeds)]
    score = "{:.2f} ({:.2f} to {:.2f})".format(*interquartile([lines[-1]["eval/score"] for lines in runs]))
    length = sum(lines[-1].get("eval/length/mean", 0) for lines in runs) / len(runs)
    tokens = sum(line.get("sampled_tokens", 0) for lines in runs for line in lines[1:]) / len(runs)
    return [best, score, f"{length:.1f}", f"{tokens / 1000:.0f}"]


def main(_: list[str]) -> None:
    for name in ("rljax", "absl", ""):
        logging.getLogger(name).setLevel(logging.ERROR)
    known = rljax.recipes.METHODS
    if FLAGS.measure == "smoke":
        columns = smoke_runs.COLUMNS
        by_default = [*known, *(f"control:{name}" for name in CONTROL)]
    else:
        columns = _COLUMNS
        by_default = [name for name, method in known.items() if method.experiment == "arithmetic"]

    print(f"| Method | {' | '.join(columns)} |")
    print("|---|" + "---|" * len(columns))
    failed = False
    for name in FLAGS.methods or by_default:
        if FLAGS.measure == "smoke":
            cells = smoke_runs.row(name, pathlib.Path(FLAGS.workdir), json.loads(FLAGS.settings))
        else:
            cells = on_toy(name)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        if any("FAILED" in cell for cell in cells):
            failed = True
    if failed:
        raise SystemExit("Some methods failed.")


if __name__ == "__main__":
    app.run(main)
