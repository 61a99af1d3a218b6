"""VLM-RMs, arXiv:2310.12921: its comparison with the plain likeness to a sentence."""

import dataclasses

import rljax
from rljax.claims import Arm, Beats
from rljax.experiments.papers import vlm_rms
from rljax.experiments.papers.tasks import pictured


def arm(alpha: float) -> Arm:
    config = rljax.config.override(vlm_rms.FROM_SENTENCE, {"recipe.wrappers.reward.alpha": alpha})
    return Arm(f"alpha = {alpha:g}", config, uses={pictured.FOLDER: vlm_rms.SCORES})


CLAIM = dataclasses.replace(
    vlm_rms.CLAIM,
    statement=(
        "Projecting an image's embedding towards the line from a neutral sentence to the goal sentence gives a better "
        "reward than plain similarity to the goal sentence."
    ),
    arms=[arm(0.5), arm(0.0)],
    rule=Beats(0.05),
    note=(
        "SigLIP stands in for CLIP, and PPO for DQN. Both rewards teach the task fully on every seed, so the "
        "projection has no room to help. The first arm is the same as in `vlm_rms`, on other seeds."
    ),
)
