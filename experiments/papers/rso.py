"""Statistical Rejection Sampling Improves Preference Optimization, arXiv:2309.06657."""

from ml_collections import ConfigDict

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits


def _config(beta: float) -> ConfigDict:
    sizes = {"steps": 48, "rollout.prompts": 8, "rollout.group_size": 32, "recipe.collect.share": 0.25}
    return traits.config("rso", sizes | {"recipe.collect.beta": beta, "recipe.collect.temperature": 1.0})


CLAIM = Claim(
    paper="RSO",
    statement=(
        "Pairs that rejection sampling draws from the optimal policy teach more than pairs from the starting model."
    ),
    task=(
        "`traits`: both arms keep 8 of 32 samples from the starting model. The baseline keeps them regardless of "
        "reward."
    ),
    arms=[traits.arm("RSO", _config(0.1)), traits.arm("pairs of the start", _config(1e9))],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["rso"],
    versions=2,
    note=(
        "The true reward stands in for the reward model. It ranges only from 0 to 1, so the rejection sampler's beta "
        "is 0.1, not 0.5."
    ),
)
