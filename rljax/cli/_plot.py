"""Draw learning curves, and pass@k before and after training.

Runs that differ only by seed become one line, their interquartile mean, with a 95% bootstrap band.
"""

import argparse
import io
import pathlib
import sys

from rljax.errors import require

# A plot's metadata has this signature, so that the command can replace its own files without asking.
_SIGNATURE = "Drawn by rljax plot"
_SIGNATURE_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}  # each is stored as plain text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", help="workdirs, or folders of them")
    parser.add_argument("--metric", action="append", help="repeatable; default: reward, score, entropy and length")
    parser.add_argument("--output", default="plot.png", help="a .png, .svg or .pdf file; default: plot.png")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this command did not draw")


def run(arguments: argparse.Namespace) -> None:
    require("://" not in arguments.output, f"--output must be a local file, not {arguments.output}.")
    output = pathlib.Path(arguments.output).expanduser()
    kind = output.suffix.lower().removeprefix(".")
    require(kind in _SIGNATURE_FIELDS, f"--output must end in .png, .svg or .pdf: {output}.")
    require(not output.is_dir(), f"{output} is a folder. Name a file with --output.")
    require(
        arguments.overwrite or not output.exists() or _SIGNATURE.encode() in output.read_bytes(),
        f"{output} exists, and this command did not draw it. Name another file with --output, or add --overwrite.",
    )

    from rljax import runtime

    figure = runtime.plot(*arguments.workdirs, metrics=arguments.metric or ())
    drawn = io.BytesIO()  # so that a failure to draw leaves the old file
    figure.savefig(drawn, format=kind, dpi=110, metadata={_SIGNATURE_FIELDS[kind]: _SIGNATURE})
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(drawn.getvalue())
    print(f"Wrote {output}", file=sys.stderr)
