"""Train every combination of methods, settings and seeds, and print a table of their last scores.

Run it again to resume. Settings for all runs are given as --config.KEY=VALUE.
"""

import argparse
import dataclasses
import itertools
import logging
import os
import sys
import urllib.parse

from rljax import experiment_files, redaction
from rljax.cli import _train
from rljax.errors import UsageError, require


@dataclasses.dataclass
class _Cell:
    """One combination of a method and settings: a row of the table."""

    names: list[str]  # its label, in parts that are also the folders above its workdirs
    variant: str
    overrides: dict[str, str]
    scores: list[float] = dataclasses.field(default_factory=list)  # one for each seed that has finished
    failures: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="NAME[:smoke] of a shipped experiment, or FILE.py[:smoke]")
    parser.add_argument("--workdir", required=True, help="the folder that gets a workdir for each run")
    parser.add_argument("--methods", default="", help="comma-separated, from `rljax list`")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help="a setting's values; repeatable")
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting up from config.seed; default: 5")
    parser.add_argument("--metric", default="eval/score")


def run(arguments: argparse.Namespace) -> None:
    from rljax.runtime import phases

    require(arguments.seeds >= 1, f"--seeds must be at least 1, not {arguments.seeds}.")
    require(all("=" in text for text in arguments.vary), "--vary takes KEY=VALUE,VALUE.")
    experiment, common_variant = experiment_files.split(arguments.config)
    get_config = experiment_files.load(experiment)
    cells = _cells(arguments, common_variant)
    for cell in cells:  # so that a misspelt name stops the sweep before it starts
        phases.override(get_config(cell.variant), cell.overrides)

    logging.getLogger("rljax").setLevel(logging.WARNING)
    try:
        for cell in cells:
            _train_seeds(cell, arguments, experiment, get_config)
    except SystemExit:  # after SIGTERM, the table has the runs that are finished
        print(_table(cells, arguments))
        print("The sweep was stopped. The same command goes on with it.", file=sys.stderr)
        raise
    print(_table(cells, arguments))
    failures = sum(cell.failures for cell in cells)
    require(not failures, f"{failures} runs failed, and are left out of the table.")


def _cells(arguments: argparse.Namespace, common_variant: str) -> list[_Cell]:
    choices = {}
    for text in arguments.vary:
        key, _, listed = text.partition("=")
        choices[key] = listed.split(",")
    require("seed" not in choices, "Use --seeds to vary the seed.")

    cells = []
    for method, *values in itertools.product(arguments.methods.split(","), *choices.values()):
        variant = ",".join(filter(None, [method.strip(), common_variant]))
        changes = dict(zip(choices, values, strict=True))
        names = [variant or "default", *(f"{key}={value}" for key, value in redaction.in_record(changes).items())]
        cells.append(_Cell(names, variant, arguments.overrides | changes))
    return cells


def _train_seeds(
    cell: _Cell, arguments: argparse.Namespace, experiment: str, get_config: experiment_files.GetConfig
) -> None:
    """Trains or resumes each of a cell's runs, and notes its last score or its failure in the cell."""
    import jax

    from rljax import runtime
    from rljax.runtime import phases
    from rljax.runtime.logs import history
    from rljax.runtime.workdir.folder import Workdir

    config = phases.override(get_config(cell.variant), cell.overrides)
    first_seed = next(iter(phases.runs_of(config).values())).seed
    for seed in range(first_seed, first_seed + arguments.seeds):
        folders = [urllib.parse.quote(name, safe="=,") for name in (*cell.names, f"seed={seed}")]
        workdir = os.path.join(arguments.workdir, *folders)
        with_seed = {"seed": str(seed)}
        origin = _train.origin_of(experiment, cell.variant, cell.overrides | with_seed)
        try:
            runtime.train(phases.override(config, with_seed), workdir, origin=origin)
        except UsageError as error:  # one run that diverges must not cost the others
            if jax.process_count() > 1:  # the other processes may still be in that run
                raise
            print(f"{workdir} failed: {error}", file=sys.stderr)
            cell.failures += 1
            continue
        curve = history.LoggedRun.read(Workdir(workdir)).curve(arguments.metric)
        require(curve, f"{workdir} has no metric {arguments.metric!r}.")
        score = curve[max(curve)]
        cell.scores.append(score)
        print(f"{workdir}: {score:.3f}", file=sys.stderr)


def _table(cells: list[_Cell], arguments: argparse.Namespace) -> str:
    """Returns the results as a Markdown table."""
    from rljax.runtime.logs import history

    lines = [f"| Run | {arguments.metric}, interquartile mean | 95% interval | Seeds |", "|---|---|---|---|"]
    for cell in cells:
        label = " ".join(cell.names).replace("|", "/")
        figures = "none |"
        if cell.scores:
            mean, low, high = history.interquartile(cell.scores)
            figures = f"{mean:.3f} | {low:.3f} to {high:.3f}"
        lines.append(f"| {label} | {figures} | {len(cell.scores)} of {arguments.seeds} |")
    return "\n".join(lines)
