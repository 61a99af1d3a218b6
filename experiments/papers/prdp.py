"""PRDP: Proximal Reward Difference Prediction for Large-Scale Reward Finetuning of Diffusion Models."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import drawing

_SETTINGS = {"steps": 60}
_PRDP = {"recipe.losses.policy.beta": 0.3, "recipe.epochs": 4}

CLAIM = Claim(
    paper="PRDP",
    statement=(
        "Regressing on reward differences raises the reward as well as DDPO does, with the same number of samples."
    ),
    task="`drawing`, with a diffusion model.",
    arms=[
        drawing.arm("prdp", drawing.config("prdp", _SETTINGS | _PRDP), "diffusion"),
        drawing.arm("ddpo", drawing.config("ddpo", _SETTINGS), "diffusion"),
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Matches(0.05, learns=0.6),
    methods=["prdp"],
    shows=["start/score", "eval/spread"],
    note=(
        "The paper's other claim, of stability on 100,000 prompts, is not tested, because it needs a text-conditioned "
        "model."
    ),
)
