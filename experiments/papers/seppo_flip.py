"""SePPO: Semi-Policy Preference Optimization for Diffusion Alignment, arXiv:2410.05255. Its claim for the anchor."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers import seppo

_NO_FLIP = {"recipe.losses.policy.flips": False, "recipe.losses.policy.beta": 50.0}

CLAIM = Claim(
    paper="SePPO",
    statement=(
        "Pushing down a checkpoint's samples only once the policy is better than that checkpoint beats always pushing "
        "them down."
    ),
    task=seppo.CLAIM.task,
    arms=[seppo.arm("seppo", "seppo", {}), seppo.arm("no flip", "seppo", _NO_FLIP)],
    figure=seppo.CLAIM.figure,
    rule=Beats(0.05),
    shows=["start/score", "eval/spread"],
    versions=3,
    note=(
        "Each arm uses the best of the betas that were tried for it. With the same beta of 50, the two do equally well."
    ),
)
