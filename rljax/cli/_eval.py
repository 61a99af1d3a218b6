"""Score a run's latest checkpoint on held-out tasks, and print one JSON object.

It runs the experiment file that you started the run with. Change settings with --config.KEY=VALUE, such as
--config.eval.samples=8. --search takes several methods, with commas; the last gives the score.
"""

import argparse

from rljax.cli import _search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the folder of a run")
    parser.add_argument("--config", help="evaluate with this experiment, NAME[:VARIANT] or FILE.py[:VARIANT], instead")
    parser.add_argument("--trust", action="store_true", help="run the code that another person's workdir names")
    parser.add_argument("--gif", default="", metavar="FILE", help="save an episode of a control agent as a GIF")
    parser.add_argument("--record", default="", metavar="FILE", help="save the episodes or responses as JSON Lines")
    parser.add_argument("--overwrite", action="store_true", help="let --gif and --record replace a file")
    _search.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from rljax import config as configs
    from rljax import hosts, runtime
    from rljax.runtime import saved_config
    from rljax.runtime.logs import display
    from rljax.runtime.logs.records import json_line

    if arguments.config:
        config = saved_config.under(arguments.config, arguments.workdir)
    else:
        config = saved_config.revived(arguments.workdir, arguments.trust)
    config = saved_config.for_this_machine(config)
    config = configs.override(config, arguments.overrides)
    config = _search.with_flags(config, arguments)
    saved_config.check_no_secret_is_missing(config)

    # A model that the user has named on purpose need not be the one that the run used.
    swapped = [*arguments.overrides, *(f"needs.{name}.path" for name in _search.model_flags(arguments))]
    result = runtime.evaluate(
        config,
        arguments.workdir,
        gif=arguments.gif,
        record=arguments.record,
        overwrite=arguments.overwrite,
        swapped=swapped,
    )
    if hosts.is_leader():
        display.show_evaluation(int(result["step"]), result)
        print(json_line(result))
