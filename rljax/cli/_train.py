"""Train, or resume training.

Change any setting with --config.KEY=VALUE, such as --config.rollout.group_size=16.
A run's config.json has all its keys. In a run in phases that changes every phase, and
--config.phases.NAME.KEY=VALUE changes one.
"""

import argparse
import logging
import shlex

from rljax import experiment_files
from rljax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A variant is a method from `rljax list`, or `smoke` for a short try on a tiny model, or both with a comma: "
        f"--config=arithmetic:dapo,smoke. The shipped experiments are {', '.join(experiment_files.shipped())}."
    )
    parser.add_argument("--config", required=True, help="NAME[:VARIANT] of a shipped experiment, or FILE.py[:VARIANT]")
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs")
    parser.add_argument("--step", help="the step, or `best`, of the run that --config.init_from or branch_from names")


def run(arguments: argparse.Namespace) -> None:
    experiment, variant = experiment_files.split(arguments.config)
    overrides = dict(arguments.overrides)
    if arguments.step is not None:
        key = "branch_from" if overrides.get("branch_from") else "init_from"
        require(
            overrides.get(key),
            "--step chooses a checkpoint of the run in --config.init_from or --config.branch_from, and neither is "
            "given. A run's length is --config.steps.",
        )
        overrides[key] += f"@{arguments.step}"
    start(experiment_files.load(experiment), experiment, variant, overrides, arguments.workdir)


def start(
    get_config: experiment_files.GetConfig, experiment: str, variant: str, overrides: dict[str, str], workdir: str
) -> None:
    """Trains an experiment to its end, and says what can be done next."""
    from rljax import runtime
    from rljax.runtime import phases
    from rljax.runtime.trained import is_control, is_denoiser

    origin = origin_of(experiment, variant, overrides)
    settings = phases.override(get_config(variant), overrides)
    runtime.train(settings, workdir, origin=origin)
    last = phases.run_named(settings)
    if is_control(last):
        hint = f"To watch it: rljax eval --workdir={shlex.quote(workdir)} --gif=episode.gif"
    elif is_denoiser(last):
        hint = f"To see its samples: rljax sample --workdir={shlex.quote(workdir)}"
    elif last.model.make:
        hint = f"To try the model: rljax sample --workdir={shlex.quote(workdir)} --prompt=TEXT"
    else:
        hint = f"To load the model in transformers: rljax export --workdir={shlex.quote(workdir)} --output=FOLDER"
    logging.getLogger("rljax").info(f"Done. {hint}")


def origin_of(experiment: str, variant: str, overrides: dict[str, str]) -> dict[str, object]:
    """Returns what a workdir records of the command that started it, so that `rljax eval` can rebuild the config."""
    return {"experiment": experiment, "variant": variant, "overrides": overrides}
