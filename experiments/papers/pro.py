"""Preference Ranking Optimization for Human Alignment, arXiv:2306.17492."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="PRO",
    statement="Learning a whole ranking gives better responses than fine-tuning on its best response alone.",
    task="`traits`: both arms train on the same 1,024 rankings of four responses.",
    arms=[traits.arm("PRO", traits.config("pro", responses=4)), traits.BEST_OF_FOUR],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["pro"],
    versions=2,
    note="A script ranks the responses, in place of people.",
)
