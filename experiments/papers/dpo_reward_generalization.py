"""On the Limited Generalization Capability of the Implicit Reward Model Induced by DPO, arXiv:2409.03650."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

_PRINCIPLES = ("E+",)  # one that a reward model can learn well

CLAIM = Claim(
    paper="DPO reward generalization",
    statement=(
        "Under a distribution shift in the responses, DPO's implicit reward ranks pairs worse than a reward model does."
    ),
    task="`traits`: both learn from the same pairs of 3 to 8 letters, and are tested on pairs of 9 to 12.",
    arms=[
        traits.arm("reward model", traits.config("bradley_terry", traits.SCORING, shift=True, principles=_PRINCIPLES)),
        traits.arm("implicit reward", traits.config("dpo", traits.SCORING, shift=True, principles=_PRINCIPLES)),
    ],
    figure=traits.ACCURACY,
    rule=Beats(0.03),
    versions=3,
    note=(
        "A script ranks the responses, in place of people. Both arms rank the longer responses well. The true reward "
        "is a fraction of letters, which may generalise too easily to show the effect."
    ),
)
