"""The Surprising Effectiveness of Negative Reinforcement in LLM Reasoning."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="NSR",
    statement=(
        "Only lowering incorrect responses keeps a policy diverse, and beats only raising correct ones at pass@k."
    ),
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("nsr", programs.TWO_GUESSES),
        programs.arm("psr", programs.TWO_GUESSES),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["nsr", "psr"],
    versions=5,
    shows=["eval/pass@1"],
    note=(
        "The search lets each arm choose a learning rate so low that the run ends before the policy loses its "
        "diversity."
    ),
)
