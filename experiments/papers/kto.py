"""KTO: Model Alignment as Prospect Theoretic Optimization, arXiv:2402.01306."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="KTO",
    statement="Single responses labelled good or bad align a model as well as pairs do under DPO.",
    task=(
        "`traits`: DPO's 1,024 pairs, split into single responses and shuffled. A step of either arm trains on 64 "
        "responses."
    ),
    arms=[traits.arm("KTO", traits.config("kto", {"rollout.prompts": 64})), traits.DPO],
    figure=traits.REWARD,
    rule=Matches(0.03, learns=0.55),
    methods=["kto"],
    versions=2,
    note="A script ranks the responses, in place of people.",
)
