"""The Surprising Effectiveness of Negative Reinforcement in LLM Reasoning: its weighted objective."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="NSR",
    statement=(
        "Lowering incorrect responses, and raising correct ones with a tenth of the weight, does as well as GRPO at "
        "pass@k, with no baseline."
    ),
    task="`programs`, on ambiguous problems. A policy that collapses to one guess can solve only half of them.",
    arms=[
        programs.arm("w_reinforce", programs.AMBIGUOUS),
        programs.arm("grpo", programs.AMBIGUOUS),
    ],
    figure="Held-out pass@k, averaged over k = 1, 2, 4 and 8",
    metric=programs.mean_pass_at_k,
    rule=Matches(0.03, learns=0.4),
    methods=["w_reinforce"],
    versions=4,
    shows=["eval/pass@1", "eval/pass@8"],
)
