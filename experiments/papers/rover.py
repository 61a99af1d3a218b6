"""Random Policy Valuation is Enough for LLM Reasoning with Verifiable Rewards."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="ROVER",
    statement="Acting on the Q-values of the uniform policy keeps responses diverse, and beats GRPO at pass@k.",
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("rover", programs.TWO_GUESSES),
        programs.arm("grpo", programs.TWO_GUESSES | programs.FOUR_UPDATES),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["rover"],
    versions=5,
    shows=["eval/pass@1"],
    note=(
        "The search lets each arm choose a learning rate so low that the run ends before the policy loses its "
        "diversity."
    ),
)
