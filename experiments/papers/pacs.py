"""Implicit Actor Critic Coupling via a Supervised Learning Framework for RLVR."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="PACS",
    statement="Classifying responses as correct or incorrect by their log-ratio beats GRPO, especially at pass@k.",
    task="`programs`, on ambiguous problems. A policy that collapses to one guess fails a third of them.",
    arms=[
        programs.arm("pacs", programs.TWO_GUESSES),
        programs.arm("grpo", programs.TWO_GUESSES | programs.FOUR_UPDATES),
    ],
    figure="Held-out pass@8",
    metric="eval/pass@8",
    rule=Beats(0.02),
    methods=["pacs"],
    versions=5,
    shows=["eval/pass@1"],
    note=(
        "The search lets each arm choose a learning rate so low that the run ends before the policy loses its "
        "diversity."
    ),
)
