"""The part of `rljax sample` that is for denoisers."""

import argparse
import pathlib
import sys
from typing import TYPE_CHECKING, Any

from rljax.errors import require

if TYPE_CHECKING:
    import numpy as np

_FLAGS = ("output", "overwrite", "denoising_steps", "guidance", "rlg")
_SHARED = ("workdir", "model", "step", "prompt", "samples", "temperature", "seed", "trust")
_MOST_ROWS = 16  # of a model's labels, when none is asked for
_ROWS_WITHOUT_LABELS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("denoisers")
    group.add_argument("--output", help="a .png or .jpg file, or .npy for the arrays; default: samples.png")
    group.add_argument("--overwrite", action="store_true", default=None, help="replace that file")
    group.add_argument("--denoising_steps", type=int, help="default: as the run evaluates")
    group.add_argument("--guidance", type=float, help="classifier-free, with 1 for none; default: the run's")
    group.add_argument("--rlg", type=float, help="0 is the model before RL, 1 the trained one, and more goes further")


def check_unused(arguments: argparse.Namespace) -> None:
    """Refuses these flags for a language model."""
    for name in _FLAGS:
        require(getattr(arguments, name) is None, f"--{name} is for a denoiser, and this is a language model.")


def run(arguments: argparse.Namespace, source: str, make: Any, defaults: argparse.Namespace) -> None:
    """Writes a row of samples for the prompt, or for each label. `defaults` are those of all the command's flags."""
    import numpy as np

    from rljax import images, runtime

    for name, default in vars(defaults).items():
        is_ours = name in (*_FLAGS, *_SHARED)
        require(
            is_ours or getattr(arguments, name) == default,
            f"--{name} is for a language model, and {source} is a denoiser.",
        )
    output = pathlib.Path(arguments.output or "samples.png").expanduser()
    suffix = output.suffix.lower()
    require(suffix in (".png", ".jpg", ".jpeg", ".npy"), f"--output must end in .png, .jpg or .npy, not {output.name}.")
    require(output.parent.is_dir() and not output.is_dir(), f"{output} must name a file in a folder that exists.")
    require(arguments.overwrite or not output.exists(), f"{output} exists. Name another --output, or add --overwrite.")
    denoiser = runtime.load_denoiser(source, model=make)
    require(
        suffix == ".npy" or denoiser.makes_pictures or denoiser.shape == (2,),
        f"Samples of the shape {denoiser.shape} cannot be drawn. Name a .npy file with --output.",
    )
    require(denoiser.labels or not arguments.prompt, f"{source} has no labels, so it takes no --prompt.")
    prompts = list(denoiser.labels[:_MOST_ROWS]) or [""] * _ROWS_WITHOUT_LABELS
    if arguments.prompt is not None:
        prompts = [arguments.prompt]
    default_count = 8 if denoiser.makes_pictures else 128
    samples = runtime.sample_denoiser(
        source,
        prompts,
        samples=default_count if arguments.samples is None else arguments.samples,
        steps=arguments.denoising_steps,
        guidance=arguments.guidance,
        temperature=arguments.temperature,
        rlg=arguments.rlg,
        seed=arguments.seed,
        model=make,
    )
    if suffix == ".npy":
        with output.open("wb") as file:
            np.save(file, samples)
    elif denoiser.makes_pictures:
        images.grid(samples).save(output)
    else:
        _scatter(samples, prompts, output)
    labels = f" for each of: {', '.join(map(repr, prompts))}" if any(prompts) else f" in each of {len(prompts)} rows"
    print(f"Wrote {output}, with {samples.shape[1]} samples{labels}", file=sys.stderr)


def _scatter(samples: "np.ndarray", prompts: list[str], output: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    axes.set_aspect("equal")
    colour = None if any(prompts) else "C0"
    drawn = [axes.scatter(points[:, 0], points[:, 1], s=6, color=colour) for points in samples]
    if any(prompts):
        legend = figure.legend(drawn, prompts, loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(output)
