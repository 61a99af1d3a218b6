"""Direct Nash Optimization: Teaching Language Models to Self-Improve with General Preferences, arXiv:2404.03715."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

_CONFIG = traits.config("dno", traits.SAMPLING | {"recipe.minibatches": 2})  # the baseline has two updates a batch

CLAIM = Claim(
    paper="DNO",
    statement=(
        "Repeatedly contrasting the policy's own samples, with the previous iteration as the reference, beats offline "
        "DPO."
    ),
    task=(
        "`traits`: good responses are rare under the starting model, and the baseline learns only from that model's "
        "samples."
    ),
    arms=[traits.arm("DNO", _CONFIG), traits.OFFLINE_DPO],
    figure=traits.REWARD,
    rule=Beats(0.03),
    methods=["dno"],
    versions=2,
    note="The true reward stands in for the judge, so preferences are never cyclic. There is no teacher.",
)
