"""Check a paper's claim: run its method and its baseline over seeds, and print the verdict.

Run it again to resume. --list names the claims, with their last results.
"""

import argparse
import json
import pathlib
import re
import sys

from rljax import claim_files
from rljax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="a claim from --list, a method from `rljax list`, or FILE.py")
    parser.add_argument("--list", action="store_true", help="list the claims, and run nothing")
    parser.add_argument("--seeds", default="0,1,2", help="comma-separated; default: 0,1,2")
    parser.add_argument("--workdir", default="runs/claims", help="for the runs and the plot; default: runs/claims")
    parser.add_argument("--data", default="", help="the path of the public data, for a claim that needs some")
    parser.add_argument("--search", action="store_true", help="search for the learning rates, in place of the stored")
    parser.add_argument("--smoke", action="store_true", help="take two steps of each run, to see that it works")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list:
        require(not arguments.name, "--list takes no claim's name.")
        _list(arguments.json)
        return
    require(arguments.name, "Name a claim. `rljax reproduce --list` has them all.")
    name = claim_files.resolve(arguments.name)
    seeds = _seeds(arguments.seeds)

    from rljax import claims
    from rljax.claims import showing

    claim = claim_files.load(name)
    require(isinstance(claim, claims.Claim), f"The CLAIM of {name} must be a rljax.claims.Claim.")
    stored = claim_files.results().get(name)
    rates = None
    if stored and not arguments.search:
        rates = {arm["name"]: arm["rate"] for arm in [*stored["arms"], *stored.get("beside", [])]}
    result = claims.reproduce(claim, arguments.workdir, seeds, rates=rates, data=arguments.data, smoke=arguments.smoke)

    print(showing.as_text(result))
    if arguments.smoke:
        print("This was a smoke run, so its figures and its verdict mean nothing.")
    stem = pathlib.Path(name).stem + ("-smoke" if arguments.smoke else "")
    picture = pathlib.Path(arguments.workdir, f"{stem}.png").expanduser()
    showing.as_picture(result).savefig(picture, dpi=110)
    print(f"Wrote {picture}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(showing.as_json(result)))


def _seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    are_numbers = all(re.fullmatch("[0-9]+", word) for word in words)
    require(words and are_numbers, f"--seeds takes whole numbers from 0, such as 0,1,2, and not {text!r}.")
    return list(map(int, words))


def _list(as_json: bool) -> None:
    results = claim_files.results()
    rows = []
    for name in claim_files.shipped():
        record = results.get(name) or {"paper": claim_files.load(name).paper, "holds": None, "minutes": None}
        rows.append({"name": name, "paper": record["paper"], "holds": record["holds"], "minutes": record["minutes"]})
    if as_json:
        print(json.dumps(rows))
        return
    width = max(len(row["name"]) for row in rows) + 2
    lines = [f"{'name':{width}}{'holds':9}{'minutes':9}paper"]
    for row in rows:
        holds = {True: "yes", False: "no", None: "not run"}[row["holds"]]
        minutes = "" if row["minutes"] is None else f"{row['minutes']:.1f}"
        lines.append(f"{row['name']:{width}}{holds:9}{minutes:9}{row['paper']}")
    print("\n".join(lines))
