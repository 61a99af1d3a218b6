"""Two Minds Better Than One: Collaborative Reward Modeling for LLM Alignment, arXiv:2505.10597."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

_PRINCIPLES = ("E+",)  # one that a reward model can learn well
_NOISE = 0.3
_STEPS = traits.SCORING | {"steps": 240}
_DIALS = {"count": 384, "noise": _NOISE, "principles": _PRINCIPLES}  # few enough pairs to learn by heart
_CRM = _STEPS | {"recipe.derive.for_first,for_second.noise": _NOISE}

CLAIM = Claim(
    paper="CRM",
    statement=(
        "Two reward models that select each other's training pairs are more robust to wrong preferences than a single "
        "model."
    ),
    task="`traits`: 20 epochs over 384 pairs, 30% of which have flipped labels. CRM is given that noise rate.",
    arms=[
        traits.arm("CRM", traits.config("crm", _CRM, **_DIALS)),
        traits.arm("Bradley-Terry", traits.config("bradley_terry", _STEPS, **_DIALS)),
    ],
    figure=traits.ACCURACY,
    rule=Beats(0.02),
    methods=["crm"],
    versions=4,
    note="A script ranks the responses, in place of people.",
)
