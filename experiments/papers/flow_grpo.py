"""Flow-GRPO: Training Flow Matching Models via Online RL, arXiv:2505.05470."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import drawing

_SETTINGS = {"steps": 60, "eval.steps": 40, "eval.temperature": 0.0}

CLAIM = Claim(
    paper="Flow-GRPO",
    statement="GRPO on a noisy sampler improves the flow itself, and training on 10 steps does as well as on all 40.",
    task="`drawing`, by a flow. Both arms are evaluated on 40 steps without noise.",
    arms=[
        drawing.arm(f"{steps} steps", drawing.config("flow_grpo", _SETTINGS | {"sampler.steps": steps}), "flow")
        for steps in (10, 40)
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Matches(0.05, learns=0.7),
    methods=["flow_grpo"],
    shows=["start/score", "eval/spread", "train/time/step"],
)
