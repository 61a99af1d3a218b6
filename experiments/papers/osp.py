"""Online Self-Preferring Language Models, arXiv:2405.14103."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import refereeing


def _arm(name: str, sharpness: float) -> Arm:
    settings = {"steps": 12, "rollout.prompts": 8, "rollout.group_size": 4, "recipe.losses.policy.sharpness": sharpness}
    config = refereeing.config("osp", settings)
    config.recipe.collect.comparing = refereeing.form()
    return Arm(name, config, {"init_from": refereeing.START})


CLAIM = Claim(
    paper="OSP",
    statement=(
        "Training on the strength of a model's own preferences aligns it better than DPO on the same pairs with hard "
        "labels."
    ),
    task=refereeing.TASK,
    arms=[_arm("OSP", 1.0), _arm("hard labels", 1000.0)],
    figure="The true reward of responses to held-out prompts",
    rule=Beats(0.02),
    methods=["osp"],
    shows=["start/score", "train/roles/referee/strength"],
    versions=2,
    note="Both arms rise from 0.5 to about 0.9. Hard labels vary more between seeds.",
)
