"""Diversity or Precision? A Deep Dive into Next Token Prediction, arXiv:2512.22955."""

import dataclasses

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import programs, small

_MORE_TEXT: small.Settings = {
    "steps": 200,
    "rollout.prompts": 64,
    "optimizer.schedule": "linear",
    "optimizer.b1": 0.9,
    "data.source.count": 12_800,
    "data.max_tokens": 24,
}
_RL: small.Settings = {"steps": 10, "data.source.words": programs.WORDS[:39], "optimizer.schedule": "linear"}


def _then_grpo(name: str, method: str, settings: small.Settings) -> Arm:
    prior = programs.arm(method, _MORE_TEXT | settings, name=f"{name} prior")
    return dataclasses.replace(programs.arm("grpo", _RL, name=name), uses={"init_from": prior})


CLAIM = Claim(
    paper="Precision-shaped token loss",
    statement=(
        "Next-token training that sharpens the distribution gives a better starting model for RL than cross-entropy."
    ),
    task=(
        "`programs`, without the hardest words. The model trains on more of the careless programmer's attempts with "
        "either loss, followed by ten steps of the same GRPO."
    ),
    arms=[
        _then_grpo("sharpened", "shaped_sft", {"recipe.losses.policy.beta": -1.0}),
        _then_grpo("cross-entropy", "sft", {}),
    ],
    figure="Held-out problems solved after RL",
    rule=Beats(0.03),
    methods=["shaped_sft"],
    versions=2,
    shows=["start/score"],
    note=(
        "The shaped loss is used only in the last 200 of 1,400 supervised steps, with a beta of -1, and the paper's is "
        "-0.25. Each starting model is trained once. The paper's rewards for wrong tokens, and its flattened "
        "distribution, are not run. The sharpened model starts ahead, and GRPO closes the gap within its ten steps. "
        "With 24 steps, both arms reach 0.98 on the search seed."
    ),
)
