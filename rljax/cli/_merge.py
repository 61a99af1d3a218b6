"""Merge models that were trained from the same base, and write the result as a Hugging Face model."""

import argparse
import sys
from typing import Any

from rljax.cli import _export, _step
from rljax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trained", nargs="+", help="workdirs (or WORKDIR@STEP), or Hugging Face names or folders")
    _step.add_argument(parser)
    parser.add_argument("--base", required=True, help="the model that they were trained from, given in the same way")
    parser.add_argument("--method", default="average", choices=("average", "ram"), help="how to mix their changes")
    parser.add_argument("--rescale", type=float, default=1.2, help="for ram: the most that a lone change is scaled by")
    _export.add_output(parser)


def run(arguments: argparse.Namespace) -> None:
    output = _export.output_of(arguments)

    from rljax import models, runtime
    from rljax.models.hf import output_folder

    output_folder.check_replaceable(output)
    base = runtime.load_reader(arguments.base)
    trained = [runtime.load_reader(path, step=arguments.step) for path in arguments.trained]
    for path, reader in zip(arguments.trained, trained, strict=True):
        same = reader.tokenizer.get_vocab() == base.tokenizer.get_vocab()
        require(same, f"{path} does not have the tokenizer of {arguments.base}, so it was not trained from that.")
    decoders: list[Any] = [reader.model for reader in (base, *trained)]  # no other kind loads from a path alone
    merged = models.merge(decoders[0], decoders[1:], method=arguments.method, rescale=arguments.rescale)
    with output_folder.replacing(output) as new:
        models.export(merged, trained[0].tokenizer, new)
    print(f"Wrote {output}", file=sys.stderr)
