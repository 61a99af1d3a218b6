"""Workdirs of denoisers that are written by hand."""

import functools
import json

import numpy as np
from etils import epath
from made_up_runs import write_run

from rljax import images
from rljax.config import record
from rljax.experiments import digits
from rljax.runtime.logs import sample_images


@functools.cache
def _config(phase):
    return json.dumps(record(digits.get_config().phases[phase]))


def write_denoiser(folder, curves, rows=(), phase="rl", steps=150):
    """The config is that of one phase of `digits`, whose reward "judge" has a weight of 0."""
    saved = list(map(sample_images.with_files_named, rows))
    write_run(folder, curves, saved, json.loads(_config(phase)) | {"steps": steps})
    sample_images.save_small_copies(rows, epath.Path(folder))
    return folder


def write_phases(folder, denoising, rl):
    """Each phase is its curves and its rows. The first has 100 steps."""
    write_denoiser(folder / "denoising", *denoising, phase="denoising", steps=100)
    write_denoiser(folder / "rl", *rl)
    (folder / "phases.json").write_text(json.dumps({"phases": ["denoising", "rl"]}))
    return folder


def sample(step, task, prompt, drawn, **columns):
    """A held-out row. `drawn` is a point, a picture, or the grey of a plain 8x8 picture."""
    row = {"step": step, "split": "eval", "task": task, "group": task, "prompt": prompt, "reward": None}
    if isinstance(drawn, list):
        return row | {"sample": drawn, "completion": str(drawn)} | columns
    pixels = np.full((8, 8, 3), drawn, np.uint8) if isinstance(drawn, int) else drawn
    return row | {"completion": images.as_text(pixels)} | columns
