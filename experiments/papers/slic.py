"""SLiC-HF: Sequence Likelihood Calibration with Human Feedback, arXiv:2305.10425."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="SLiC-HF",
    statement="Calibrating likelihoods to ranked pairs improves on fine-tuning on the preferred responses alone.",
    task=(
        "`traits`: both arms train on the same 1,024 pairs. A preferred response is often poor, so the rejected one is "
        "informative."
    ),
    arms=[traits.arm("SLiC", traits.config("slic")), traits.SFT],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["slic"],
    versions=2,
    note="A script ranks the responses, in place of people.",
)
