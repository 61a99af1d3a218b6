"""Writing-Zero: Bridge the Gap Between Non-verifiable Problems and Verifiable Rewards, arXiv:2506.00103."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import traits

_SIZES = traits.SAMPLING | {"steps": 48}

CLAIM = Claim(
    paper="Writing-Zero (BRPO)",
    statement=(
        "A win or a loss against one random response from the group is enough signal, so RL needs no scalar reward or "
        "reference response."
    ),
    task="`traits`: BRPO is told only which of two responses is better, and GRPO gets each response's true reward.",
    arms=[traits.arm("BRPO", traits.config("brpo", _SIZES)), traits.arm("GRPO", traits.config("grpo", _SIZES))],
    figure=traits.REWARD,
    rule=Matches(0.03, learns=0.55),
    methods=["brpo"],
    versions=2,
    note="The true reward stands in for the judge, so the paper's resistance to reward hacking is not tested.",
)
