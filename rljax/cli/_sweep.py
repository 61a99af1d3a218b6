"""Train every combination of methods, settings and seeds, and print a table of their last scores.

Run it again to go on where it stopped. Settings for all runs are given as --config.KEY=VALUE.
"""

import argparse
import itertools
import logging
import os
import sys
import urllib.parse

from rljax import redaction
from rljax.cli import _experiment
from rljax.errors import UsageError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="NAME[:smoke] of a shipped experiment, or FILE.py[:smoke]")
    parser.add_argument("--workdir", required=True, help="the folder that gets a workdir for each run")
    parser.add_argument("--methods", default="", help="comma-separated, from `rljax list`")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help="a setting's values; repeatable")
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting up from config.seed; default: 5")
    parser.add_argument("--metric", default="eval/score")


def run(arguments: argparse.Namespace) -> None:
    import jax

    from rljax import config as configs
    from rljax import runtime
    from rljax.runtime.logs import history
    from rljax.runtime.workdir.folder import Workdir

    require(arguments.seeds >= 1, f"--seeds must be at least 1, not {arguments.seeds}.")
    require(all("=" in text for text in arguments.vary), "--vary takes KEY=VALUE,VALUE.")
    experiment, words = _experiment.split(arguments.config)
    get_config = _experiment.load(experiment)
    choices = {key: values.split(",") for key, values in (text.split("=", 1) for text in arguments.vary)}
    require("seed" not in choices, "Use --seeds to vary the seed.")
    cells = []  # all are made first, so that a misspelt name stops the sweep before it starts
    for method, *values in itertools.product(arguments.methods.split(","), *choices.values()):
        variant = ",".join(filter(None, [method.strip(), words]))
        changes = dict(zip(choices, values, strict=True))
        names = [variant or "default", *(f"{key}={value}" for key, value in redaction.in_record(changes).items())]
        cells.append((names, variant, arguments.overrides | changes))
        configs.override(get_config(variant), cells[-1][2])

    logging.getLogger("rljax").setLevel(logging.WARNING)
    table = [f"| Run | {arguments.metric}, interquartile mean | 95% interval | Seeds |", "|---|---|---|---|"]
    failures = 0
    stopped = None
    for names, variant, overrides in cells:
        config = configs.override(get_config(variant), overrides)
        scores = []
        for seed in range(config.seed, config.seed + arguments.seeds):
            parts = [urllib.parse.quote(name, safe="=,") for name in (*names, f"seed={seed}")]
            workdir = os.path.join(arguments.workdir, *parts)
            own = {"seed": str(seed)}
            origin = dict(experiment=experiment, variant=variant, overrides=overrides | own, directory=os.getcwd())
            if stopped:
                break
            try:
                runtime.train(configs.override(config, own), workdir, origin=origin)
            except SystemExit as error:  # after SIGTERM, the table has the runs that are finished
                stopped = error
                break
            except UsageError as error:  # one run that diverges must not cost the others
                if jax.process_count() > 1:  # the other processes may still be in that run
                    raise
                print(f"{workdir} failed: {error}", file=sys.stderr)
                failures += 1
                continue
            curve = history.Run.read(Workdir(workdir)).curve(arguments.metric)
            require(curve, f"{workdir} has no metric {arguments.metric!r}.")
            scores.append(curve[max(curve)])
            print(f"{workdir}: {scores[-1]:.3f}", file=sys.stderr)
        figures = "{:.3f} | {:.3f} to {:.3f}".format(*history.interquartile(scores)) if scores else "none |"
        table.append(f"| {' '.join(names).replace('|', '/')} | {figures} | {len(scores)} of {arguments.seeds} |")
    print("\n".join(table))
    if stopped:
        print("The sweep was stopped. The same command goes on with it.", file=sys.stderr)
        raise stopped
    require(not failures, f"{failures} runs failed, and are left out of the table.")
