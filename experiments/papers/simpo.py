"""SimPO: Simple Preference Optimization with a Reference-Free Reward, arXiv:2405.14734."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

_LENGTH_BIAS = 0.05

CLAIM = Claim(
    paper="SimPO",
    statement=(
        "Using the mean log-probability as the implicit reward, with a target margin, aligns better than DPO's "
        "log-ratio."
    ),
    task="`traits`: the judge that labels the pairs favours long responses, and the true reward does not.",
    arms=[
        traits.arm("SimPO", traits.config("simpo", length_bias=_LENGTH_BIAS)),
        traits.arm("DPO", traits.config("dpo", length_bias=_LENGTH_BIAS)),
    ],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["simpo"],
    versions=2,
    shows=["eval/length/mean"],
    note=(
        "A script ranks the responses, in place of people. Both arms learn the judge's length bias. SimPO reaches 0.81 "
        "on the search seed, but at an unstable learning rate."
    ),
)
