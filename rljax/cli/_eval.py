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
    from rljax.cli import _saved_config
    from rljax.runtime.logs import display
    from rljax.runtime.logs.records import json_line

    a = arguments
    config = _saved_config.under(a.config, a.workdir) if a.config else _saved_config.revived(a.workdir, a.trust)
    config = _search.with_flags(configs.override(_saved_config.for_this_machine(config), a.overrides), a)
    _saved_config.check_no_secret_is_missing(config)
    swapped = [*a.overrides, *(f"needs.{name}.path" for name in ("verifier", "base") if getattr(a, name))]
    result = runtime.evaluate(config, a.workdir, gif=a.gif, record=a.record, overwrite=a.overwrite, swapped=swapped)
    if hosts.is_leader():
        display.show_evaluation(int(result["step"]), result)
        print(json_line(result))
