"""Personalizing Reinforcement Learning from Human Feedback with Variational Preference Learning, arXiv:2408.10075."""

from ml_collections import ConfigDict

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import small, traits


def _config(method: str, settings: small.Settings) -> ConfigDict:
    sizes = traits.SCORING | {"steps": 200, "rollout.prompts": 16}
    return traits.config(method, sizes | settings, users=True, principles=("E+", "E-"))


# Like the paper's pretrained embeddings, it shows the trait that the users disagree on.
_USES = {"init_from": traits.arm("embedder", traits.config("bradley_terry", traits.SCORING, principles=("E+",)))}

CLAIM = Claim(
    paper="VPL",
    statement=(
        "A latent variable inferred from a user's other choices predicts that user's preferences better than one "
        "reward for all users."
    ),
    task="`traits`: two users with opposite preferences. The prompts do not identify the user.",
    arms=[
        Arm("VPL", _config("vpl", {"recipe.head.size": 32}), _USES),
        Arm("Bradley-Terry", _config("bradley_terry", {}), _USES),
    ],
    figure=traits.ACCURACY,
    rule=Beats(0.1),
    methods=["vpl"],
    versions=4,
    note=(
        "The users are scripts. VPL reads four of a user's training pairs with each pair that it judges. Both arms "
        "start from a reward model of the trait, which stands in for pretrained embeddings. Without that "
        "initialisation, VPL stays at chance."
    ),
)
