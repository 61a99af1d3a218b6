"""Flow-GRPO: Training Flow Matching Models via Online RL, arXiv:2505.05470."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import drawing

_SETTINGS = {"steps": 60, "eval.steps": 40, "eval.temperature": 0.0}

CLAIM = Claim(
    paper="Flow-GRPO",
    statement=(
        "GRPO with a stochastic sampler improves the flow model itself, and training on 10 denoising steps does as "
        "well as on all 40."
    ),
    task="`drawing`, with a flow model. Both arms are evaluated with 40 steps and no noise.",
    arms=[
        drawing.arm(f"{steps} steps", drawing.config("flow_grpo", _SETTINGS | {"sampler.steps": steps}), "flow")
        for steps in (10, 40)
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Matches(0.05, learns=0.7),
    methods=["flow_grpo"],
    shows=["start/score", "eval/spread", "train/time/step"],
)
