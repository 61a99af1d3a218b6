"""List the methods, each with a shipped experiment that runs it and its paper."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON array")


def run(arguments: argparse.Namespace) -> None:
    from rljax.recipes import METHODS
    from rljax.recipes.control_defaults import CONTROL

    rows = [{"name": name, "experiment": method.experiment, "paper": method.paper} for name, method in METHODS.items()]
    rows += [{"name": name, "experiment": "control", "paper": method.paper} for name, method in CONTROL.items()]
    if arguments.json:
        print(json.dumps(rows))
        return
    width = max(len(row["name"]) for row in rows) + 4
    header = {column: column for column in rows[0]}
    for row in [header, *rows]:
        print(f"{row['name']:{width}}{row['experiment']:14}{row['paper']}")
