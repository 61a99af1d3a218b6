"""DanceGRPO: Unleashing GRPO on Visual Generation, arXiv:2505.07818. Its claim for diffusion models."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import drawing

CLAIM = Claim(
    paper="DanceGRPO",
    statement="On a diffusion model too, DanceGRPO learns from a reward faster than DDPO does.",
    task="`drawing`, with a diffusion model.",
    arms=[drawing.arm(method, drawing.config(method, {"steps": 60}), "diffusion") for method in ("dance_grpo", "ddpo")],
    figure=drawing.RIGHT_DIGIT,
    rule=Beats(0.05),
    shows=["start/score", "eval/spread"],
    note=(
        "With eta = 1, a sample depends little on its initial noise, so sharing that noise should gain little. "
        "DanceGRPO also trains on fewer denoising steps."
    ),
)
