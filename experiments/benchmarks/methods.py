"""Runs every method as `smoke`, to see it train and resume, and compares it with the figures that 0.1.0 stored."""

import json
import logging
import pathlib

import smoke_runs
from absl import app, flags

import rljax
from rljax.recipes.control_defaults import CONTROL
from rljax.recipes.denoiser_defaults import DENOISER_METHODS

FLAGS = flags.FLAGS
flags.DEFINE_list("methods", None, "By default all.")
flags.DEFINE_string("settings", "{}", "Changes to the config, as JSON.")
flags.DEFINE_string("workdir", None, "A folder for the runs.", required=True)


def main(_: list[str]) -> None:
    for name in ("rljax", "absl", ""):
        logging.getLogger(name).setLevel(logging.ERROR)
    print(f"| Method | {' | '.join(smoke_runs.COLUMNS)} |")
    print("|---|" + "---|" * len(smoke_runs.COLUMNS))
    failed = False
    for name in FLAGS.methods or [*rljax.recipes.METHODS, *DENOISER_METHODS, *(f"control:{name}" for name in CONTROL)]:
        cells = smoke_runs.row(name, pathlib.Path(FLAGS.workdir), json.loads(FLAGS.settings))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        if any("FAILED" in cell for cell in cells):
            failed = True
    if failed:
        raise SystemExit("Some methods failed.")


if __name__ == "__main__":
    app.run(main)
