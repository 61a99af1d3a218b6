"""Learning to summarize from human feedback, arXiv:2009.01325."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

_PRINCIPLES = ("E+",)  # one that a reward model can learn well
_REWARD_MODEL = traits.config("bradley_terry", traits.SCORING, principles=_PRINCIPLES)
# Without its odds, ORPO is SFT on the preferred replies, and it ranks replies by their likelihood.
_LIKELIHOOD = traits.config("orpo", traits.SCORING | {"recipe.losses.odds.coef": 0.0}, principles=_PRINCIPLES)

CLAIM = Claim(
    paper="Learning to summarize",
    statement=(
        "A reward model fitted to comparisons predicts new comparisons better than an SFT model's likelihood does."
    ),
    task="`traits`: 1,024 pairs, in which the response with more letters from early in the alphabet is better.",
    arms=[traits.arm("Bradley-Terry", _REWARD_MODEL), traits.arm("likelihood after SFT", _LIKELIHOOD)],
    figure=traits.ACCURACY,
    rule=Beats(0.03),
    methods=["bradley_terry"],
    versions=5,
    shows=["eval/longer_wins"],
    note="A script ranks the pairs, in place of people. The starting model's likelihood already orders 0.89 of the "
    "pairs, so a reward model has little to add.",
)
