"""RLHF Workflow: From Reward Modeling to Online RLHF, arXiv:2405.07863."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="Online iterative RLHF",
    statement="DPO on pairs sampled from the latest policy beats DPO on pairs that were all sampled beforehand.",
    task="`traits`: good responses are rare under the starting model. The arms differ only in which model samples.",
    arms=[traits.arm("iterative DPO", traits.config("iterative_dpo", traits.SAMPLING)), traits.OFFLINE_DPO],
    figure=traits.REWARD,
    rule=Beats(0.03),
    methods=["iterative_dpo"],
    versions=2,
    note="The true reward stands in for the preference model.",
)
