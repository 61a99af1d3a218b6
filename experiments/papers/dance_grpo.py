"""DanceGRPO: Unleashing GRPO on Visual Generation, arXiv:2505.07818."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import drawing

_SETTINGS = {"steps": 60, "eval.steps": 20, "eval.temperature": 0.0}
_ITS_SAMPLER = {"sampler.noise": 0.3, "sampler.growing": False}

CLAIM = Claim(
    paper="DanceGRPO",
    statement="Groups that share their initial noise let a flow model learn from a reward faster than DDPO does.",
    task=(
        "`drawing`, with a flow model. Both arms train with DanceGRPO's sampling noise, and are evaluated without "
        "noise."
    ),
    arms=[
        drawing.arm(method, drawing.config(method, _SETTINGS | _ITS_SAMPLER), "flow")
        for method in ("dance_grpo", "ddpo")
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Beats(0.05),
    methods=["dance_grpo"],
    shows=["start/score", "eval/spread"],
)
