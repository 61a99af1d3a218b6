"""Feeds mutated inputs to rljax's parsers. Each must give a result or a clear refusal, in limited time and memory.

It goes on after a failure, saves the shortest input of each distinct one under `--out`, and then exits with status 1.
`--replay` runs saved inputs again.
"""

import ast
import faulthandler
import importlib
import logging
import pathlib
import resource
import sys

from absl import app, flags
from fuzzing import TARGETS, harness

_TARGETS = flags.DEFINE_list("targets", TARGETS, "The parsers to fuzz, one after another.")
_SECONDS = flags.DEFINE_float("seconds", 600.0, "CPU seconds for each target, without those for importing it.")
_SEED = flags.DEFINE_integer("seed", 0, "Fixes the sequence of inputs.")
_OUT = flags.DEFINE_string("out", "runs/fuzz", "The folder in which failing inputs are saved.")
_REPLAY = flags.DEFINE_bool("replay", False, "Runs the inputs that are saved under --out, and makes no new ones.")


def main(_: list[str]) -> None:
    """Runs each target, and prints its report."""
    faulthandler.enable()
    logging.disable(logging.WARNING)  # many inputs bring a warning of rows that are left out
    resource.setrlimit(resource.RLIMIT_DATA, (harness.MEMORY_BYTES, harness.MEMORY_BYTES))
    failed = False
    for name in _TARGETS.value:
        target = importlib.import_module(f"fuzzing.{name}")
        folder = pathlib.Path(_OUT.value, name)
        run = harness.Run(target.check, folder)
        if _REPLAY.value:
            for case in [ast.literal_eval(file.read_text()) for file in sorted(folder.glob("*.txt"))]:
                run.feed(case)
        else:
            run.fuzz(target.cases(), _SEED.value, seconds=_SECONDS.value)
        print(f"{name}: {run.report()}", flush=True)
        failed = failed or bool(run.failures)
    sys.exit(int(failed))


if __name__ == "__main__":
    app.run(main)
