"""SePPO: Semi-Policy Preference Optimization for Diffusion Alignment, arXiv:2410.05255. Its claim for the anchor."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers import seppo

_NO_FLIP = {"recipe.losses.policy.flips": False, "recipe.losses.policy.beta": 50.0}

CLAIM = Claim(
    paper="SePPO",
    statement="Pushing a checkpoint's samples down only once the policy leads it beats always pushing them down.",
    task=seppo.CLAIM.task,
    arms=[seppo.arm("seppo", "seppo", {}), seppo.arm("no flip", "seppo", _NO_FLIP)],
    figure=seppo.CLAIM.figure,
    rule=Beats(0.05),
    shows=["start/score", "eval/spread"],
    versions=3,
    note="Each arm has the best of the betas that were tried for it. At one beta of 50, the two did alike.",
)
