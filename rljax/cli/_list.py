"""List the methods, each with a shipped experiment that runs it, its paper, and whether that paper's claim holds."""

import argparse
import json
from typing import Any

from rljax import claim_files

_VERDICTS = {True: "holds", False: "does not hold", None: "not run"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the methods as one JSON array")


def run(arguments: argparse.Namespace) -> None:
    rows = _rows()
    if arguments.json:
        print(json.dumps(rows))
        return
    width = max(len(row["name"]) for row in rows) + 4
    print(f"{'name':{width}}{'experiment':16}{'claim':15}paper")
    for row in rows:
        mark = " *" if row["from_description"] else ""
        print(f"{row['name']:{width}}{row['experiment']:16}{_VERDICTS[row['holds']]:15}{row['paper']}{mark}")
    _print_wrappers(width)
    print("\n* Built from an abstract or a description of the paper, and not checked against its authors' code.")
    print("A claim is checked at a small size. To check one: rljax reproduce NAME, or for control, control:NAME.")
    print("A wrapper's claim is named control_NAME.")


def _print_wrappers(width: int) -> None:
    from rljax.recipes.control_defaults import WRAPPER_PAPERS

    results = claim_files.results()
    print("\nThese wrappers go after a control method, as in --config=control:sac,her:")
    for name, paper in WRAPPER_PAPERS.items():
        record = results.get(f"control_{name}")
        verdict = _VERDICTS[record["holds"]] if record else "none"
        print(f"{name:{width}}{'control':16}{verdict:15}{paper}")


def _rows() -> list[dict[str, Any]]:
    from rljax.recipes import FROM_DESCRIPTION, METHODS
    from rljax.recipes.control_defaults import CONTROL
    from rljax.recipes.denoiser_defaults import DENOISER_METHODS

    methods = {name: (method.experiment, method.paper) for name, method in METHODS.items()}
    methods |= {name: ("digits", method.paper) for name, method in DENOISER_METHODS.items()}
    methods |= {f"control:{name}": ("control", method.paper) for name, method in CONTROL.items()}
    results = claim_files.results()
    rows = []
    for name, (experiment, paper) in methods.items():
        record = claim_files.of_method(name, results) or {}
        row: dict[str, Any] = {"name": name.removeprefix("control:"), "experiment": experiment, "paper": paper}
        evidence = {"claim": record.get("name"), "holds": record.get("holds")}
        rows.append(row | evidence | {"from_description": name in FROM_DESCRIPTION})
    return rows
