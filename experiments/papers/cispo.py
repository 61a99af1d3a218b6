"""MiniMax-M1, arXiv:2506.13585."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_SETTINGS = {"recipe.epochs": 4, "recipe.derive.rewards.factor": 0.0}  # no reply is too long here
_TOKENS = programs.TOKENS // 2

CLAIM = Claim(
    paper="CISPO",
    statement=(
        "Capping a token's importance weight, instead of dropping its gradient, lets rare useful tokens keep learning, "
        "and beats DAPO."
    ),
    task="`programs`, with 16 updates on each batch. The correct instructions for the hard words are rare tokens.",
    arms=[
        programs.arm("cispo", _SETTINGS, tokens=_TOKENS),
        programs.arm("dapo", _SETTINGS, tokens=_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["cispo"],
    versions=3,
)
