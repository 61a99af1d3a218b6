"""AlignDistil: Token-Level Language Model Alignment as Adaptive Policy Distillation, arXiv:2503.02832."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import traits

_USES = {
    "init_from": traits.START,
    "recipe.models.dpo.path": traits.DPO,
    "recipe.models.reverse_dpo.path": traits.arm("reverse DPO", traits.config("dpo", noise=1.0)),
}

CLAIM = Claim(
    paper="AlignDistil",
    statement=(
        "Distilling a reward for every token aligns a model better than PPO on one reward for the whole response."
    ),
    task=(
        "`traits`: the two DPO models and PPO's reward model learn from the same pairs. Both arms sample equally many "
        "responses."
    ),
    arms=[Arm("AlignDistil", traits.config("align_distil"), uses=_USES), traits.PPO],
    figure=traits.REWARD,
    rule=Beats(0.03),
    methods=["align_distil"],
    versions=2,
    note=(
        "A script ranks the responses, in place of people. AlignDistil's teacher is a DPO model, and DPO also falls "
        "short of PPO on this task."
    ),
)
