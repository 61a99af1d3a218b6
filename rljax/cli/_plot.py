"""Draw learning curves, and pass@k before and after training.

Runs that differ only by seed become one line, their interquartile mean, with a 95% bootstrap band.
"""

import argparse
import io
import sys

from rljax.signed_files import SignedFile

# A plot's metadata has this signature, so that the command can replace its own files without asking.
_SIGNATURE = "Drawn by rljax plot"
_SIGNATURE_FIELDS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}  # each is stored as plain text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", help="workdirs, or folders of them")
    parser.add_argument("--metric", action="append", help="repeatable; default: reward, score, entropy and length")
    parser.add_argument("--output", default="plot.png", help="a .png, .svg or .pdf file; default: plot.png")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this command did not draw")


def run(arguments: argparse.Namespace) -> None:
    output = SignedFile.checked(arguments.output, list(_SIGNATURE_FIELDS), _SIGNATURE, arguments.overwrite)
    suffix = output.path.suffix.lower()

    from rljax import runtime

    figure = runtime.plot(*arguments.workdirs, metrics=arguments.metric or ())
    drawn = io.BytesIO()  # so that a failure to draw leaves the old file
    figure.savefig(drawn, format=suffix[1:], dpi=110, metadata={_SIGNATURE_FIELDS[suffix]: _SIGNATURE})
    print(f"Wrote {output.write(drawn.getvalue())}", file=sys.stderr)
