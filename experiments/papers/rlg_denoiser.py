"""Inference-Time Alignment Control for Diffusion Models with Reinforcement Learning Guidance, arXiv:2508.21016."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import drawing

# The penalty is strong enough to hold the model back, which is the case that the paper describes.
_SETTINGS = {"steps": 60, "recipe.losses.kl.coef": 4.0, "eval.steps": 20, "eval.temperature": 0.0}

CLAIM = Claim(
    paper="RLG",
    statement=(
        "At sampling time, extrapolating from the starting model past the RL-tuned model raises the reward further."
    ),
    task="`drawing`, with a flow model that Flow-GRPO has tuned under a KL penalty.",
    arms=[
        drawing.arm("weight 1.6", drawing.config("flow_grpo", _SETTINGS | {"eval.rlg": 1.6}), "flow"),
        drawing.arm("the tuned model", drawing.config("flow_grpo", _SETTINGS), "flow"),
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Beats(0.05),
    shows=["start/score", "eval/spread"],
    note="The guidance weight is the one in the authors' example.",
)
