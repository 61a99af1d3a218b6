"""Score a run's checkpoint, or any Hugging Face model, on held-out tasks, and print one JSON object.

It runs the experiment file that you started the run with. Change settings with --config.KEY=VALUE, such as
--config.eval.samples=8. --search takes several methods, with commas; the last gives the score.
"""

import argparse

from rljax import experiment_files
from rljax.cli import _search, _step
from rljax.errors import UsageError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", help="the folder of a run")
    _step.add_argument(parser)
    parser.add_argument("--model", default="", help="score a Hugging Face name or folder, in place of a checkpoint")
    parser.add_argument("--config", help="evaluate with this experiment, NAME[:VARIANT] or FILE.py[:VARIANT], instead")
    parser.add_argument("--trust", action="store_true", help="run the code that another person's workdir names")
    parser.add_argument("--gif", default="", metavar="FILE", help="save a control episode as a .gif or .mp4 video")
    parser.add_argument(
        "--record",
        default="",
        metavar="FILE",
        help="save every completion or episode, or a video",
    )
    parser.add_argument("--overwrite", action="store_true", help="let --gif and --record replace a file")
    _search.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    require(
        arguments.workdir or (arguments.model and arguments.config),
        "Give --workdir to score a run. To score another model, give --model, and the experiment as --config.",
    )

    from rljax import config as configs
    from rljax import hosts, runtime
    from rljax.runtime import phases, saved_config
    from rljax.runtime.logs import display
    from rljax.runtime.logs.records import json_line
    from rljax.runtime.workdir import kept

    folder = str(kept.run_of(arguments.workdir, arguments.step).path) if arguments.workdir else ""
    if arguments.config and arguments.model:
        experiment, variant = experiment_files.split(arguments.config)
        config = phases.run_named(experiment_files.load(experiment)(variant))
    elif arguments.config:
        config = saved_config.under(arguments.config, folder)
    else:
        try:
            config = saved_config.revived(folder, arguments.trust)
        except saved_config.Untrusted as error:
            raise UsageError(f"{error} Or name an experiment with --config.") from error
    config = saved_config.for_this_machine(config)
    config = configs.override(config, arguments.overrides)
    config = _search.with_flags(config, arguments)
    saved_config.check_no_secret_is_missing(config)

    # A model that the user has named on purpose need not be the one that the run used.
    swapped = [*arguments.overrides, *(f"needs.{name}.path" for name in _search.model_flags(arguments))]
    result = runtime.evaluate(
        config,
        arguments.workdir,
        step=arguments.step,
        model=arguments.model,
        gif=arguments.gif,
        record=arguments.record,
        overwrite=arguments.overwrite,
        swapped=swapped,
    )
    if hosts.is_leader():
        display.show_evaluation(int(result["step"]), result)
        print(json_line(result))
