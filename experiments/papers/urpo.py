"""URPO: A Unified Reward & Policy Optimization Framework for Large Language Models, arXiv:2507.17515."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import refereeing, small


def _arm(name: str, labelled: int, unlabelled: int, settings: small.Settings, **uses: Arm) -> Arm:
    """A step has eight prompts of each kind that it is given, on average."""
    sizes = {
        "steps": 12,
        "rollout.prompts": (labelled + unlabelled) // 12,
        "rollout.group_size": 4,
        "recipe.collect.together": 2,
        "data.source.labelled": labelled,
        "data.source.unlabelled": unlabelled,
    }
    config = refereeing.config("urpo", sizes | settings)
    config.recipe.collect.ranking = refereeing.form()
    return Arm(name, config, {"init_from": refereeing.START} | uses)


_REFEREE = _arm("separate referee", 96, 0, {"optimizer.learning_rate": 3e-4})
_FROZEN = {"recipe.roles.frozen": ("referee",)}

CLAIM = Claim(
    paper="URPO",
    statement=(
        "One model that learns to judge and to respond in the same GRPO batches ends up better than a policy whose "
        "judge was trained on the same labels beforehand, and then frozen."
    ),
    task=refereeing.TASK,
    arms=[
        _arm("URPO", 96, 96, {}),
        _arm("frozen referee", 0, 96, _FROZEN, **{"recipe.models.referee.path": _REFEREE}),
    ],
    figure="The true reward of responses to held-out prompts",
    rule=Beats(0.02),
    methods=["urpo"],
    shows=["start/score", "eval/roles/referee/reward"],
    note=(
        "Responses are ranked in pairs, and there are no checkable tasks. Both arms see equally many labels and "
        "prompts, and both improve on the starting model. The frozen judge has seen all its labels before the first RL "
        "step."
    ),
)
