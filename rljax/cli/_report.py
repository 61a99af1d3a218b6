"""Write one HTML file with runs' curves, configs and completions, and warnings such as reward hacking.

It needs no server and no network, and is under 20 MB. The runs may still be training.
"""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", help="workdirs, or folders of them")
    parser.add_argument("--output", default="report.html", help="an .html file; default: report.html")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this command did not write")
    parser.add_argument(
        "--trust", action="store_true", help="for videos of episodes, run the code that another's workdir names"
    )


def run(arguments: argparse.Namespace) -> None:
    from rljax import reporting

    reporting.output_file(arguments.output, arguments.overwrite)  # a refusal comes before the long work
    report = reporting.report(*arguments.workdirs, trust=arguments.trust)
    path = report.save(arguments.output, overwrite=arguments.overwrite)
    for finding in report.findings:
        # A finding may quote an error, whose control characters a terminal would obey.
        print("".join(character if character.isprintable() else " " for character in finding))
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)", file=sys.stderr)
