"""Runs `digits` or some of its variants, and prints what RL has changed: the judged digits, and their spread."""

import logging
import pathlib
import time

import numpy as np
from absl import app, flags

import rljax
from rljax.evaluation.denoisers import spread
from rljax.experiments import digits
from rljax.runtime import phases

FLAGS = flags.FLAGS
flags.DEFINE_list("methods", ["flow_grpo"], "All start from the first one's phase of denoising.")
flags.DEFINE_integer("seed", 0, "Of the runs.")
flags.DEFINE_string("workdir", None, "A folder for the runs.", required=True)

_SAMPLES = 500  # of each digit


def described(workdir: pathlib.Path, rlg: float) -> tuple[float, np.ndarray]:
    """The share of samples that show their digit; and for each digit, the spread of those that do."""
    samples = rljax.runtime.sample_denoiser(workdir, samples=_SAMPLES, rlg=rlg).clip(-1, 1)
    is_right = [digits.judged(own) == digit for digit, own in enumerate(samples)]
    spreads = [spread(own[right][None], [""]) for own, right in zip(samples, is_right, strict=True)]
    return float(np.mean(is_right)), np.array(spreads)


def main(_: list[str]) -> None:
    for name in ("rljax", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    first = pathlib.Path(FLAGS.workdir, FLAGS.methods[0])
    print("| Method | Seconds | Right before | Right after | Spread kept: mean, and least of a digit | Largest gap |")
    print("|---" * 6 + "|")
    for method in FLAGS.methods:
        workdir = pathlib.Path(FLAGS.workdir, method)
        config = phases.override(digits.get_config(method), {"seed": FLAGS.seed})
        if workdir != first:
            config = rljax.config.override(config.phases.rl, {"init_from": str(first / "denoising")})
        started = time.perf_counter()
        rljax.train(config, workdir)
        seconds = time.perf_counter() - started
        before, spreads_before = described(workdir, 0.0)
        after, spreads_after = described(workdir, 1.0)
        kept = spreads_after / spreads_before
        gaps = rljax.runtime.metrics(workdir).get("logprob_gap", np.zeros((2, 1)))[1]
        cells = [f"{seconds:.0f}", f"{before:.3f}", f"{after:.3f}", f"{kept.mean():.2f}, {kept.min():.2f}"]
        print(f"| `{method}` | {' | '.join(cells)} | {gaps.max():.1e} |", flush=True)
    steps, losses = rljax.runtime.metrics(first / "denoising")["eval/loss"]
    print("Held-out loss:", ", ".join(f"{loss:.4f} at {step}" for step, loss in zip(steps, losses, strict=True)))


if __name__ == "__main__":
    app.run(main)
