"""Write a run's latest checkpoint as a Hugging Face model, with its tokenizer and with adapters merged."""

import argparse
import pathlib
import sys

from rljax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the folder of a run")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, in PEFT's format")
    add_output(parser)


def add_output(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `output_of` reads."""
    parser.add_argument("--output", required=True, help="a new or empty folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the model or adapter in that folder")


def output_of(arguments: argparse.Namespace) -> pathlib.Path:
    """Returns the folder that --output names, having checked that writing there would destroy nothing unasked."""
    require("://" not in arguments.output, f"--output must be a local folder, not {arguments.output}.")
    output = pathlib.Path(arguments.output).expanduser()
    require(not output.is_file(), f"{output} is a file. Name a folder with --output.")
    require(
        not (output / "checkpoints").exists(), f"{output} is the workdir of a run. Name another folder with --output."
    )
    is_a_runs_model = output.resolve().name == "model" and (output.resolve().parent / "checkpoints").exists()
    require(not (is_a_runs_model and output.exists()), f"{output} belongs to a run. Name another folder with --output.")
    has_files = output.exists() and any(output.iterdir())
    require(arguments.overwrite or not has_files, f"{output} is not empty. Name a new folder, or add --overwrite.")
    return output


def run(arguments: argparse.Namespace) -> None:
    output = output_of(arguments)

    # Imported late, so that --help and a bad --output need not wait for JAX.
    from rljax import models
    from rljax.models.hf import output_folder
    from rljax.runtime import trained
    from rljax.runtime.workdir.checkpoints import Checkpoints
    from rljax.runtime.workdir.folder import Workdir

    workdir = Workdir(arguments.workdir)
    steps = workdir.header()["config"]["steps"]
    step = Checkpoints(workdir.path).latest()  # once, since the run may still be training
    source = f"from step {step} of {steps}"
    if step < steps:
        source += " (the run has not finished)"

    if arguments.adapter:
        with output_folder.replacing(output) as new:  # the adapter and its base arrive together
            base = trained.export_adapter(arguments.workdir, new, step)
            if (new / output_folder.BASE).exists():
                base = str(output.resolve() / output_folder.BASE)
        print(f"Wrote {output} {source}: an adapter for {base}", file=sys.stderr)
    else:
        model, tokenizer = trained.load_decoder(arguments.workdir, step)
        with output_folder.replacing(output) as new:
            models.export(model, tokenizer, new)
        print(f"Wrote {output} {source}", file=sys.stderr)
