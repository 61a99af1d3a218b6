"""Diffusion Model Alignment Using Direct Preference Optimization, arXiv:2311.12908."""

import numpy as np

from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments import digits
from rljax.experiments.papers.tasks import drawing

_PAIRS = 4096


def ranked_pairs(split: str) -> list[Row]:
    """Two digits as the start would draw them for a label. A right one is preferred; between equals, chance decides."""
    pictures, labels = digits.digits(split)
    rng = np.random.default_rng(len(labels))
    rows = []
    for prompt in rng.integers(10, size=_PAIRS if split == "train" else 100):
        pools = [np.flatnonzero(labels == prompt) if rng.random() < 0.4 else len(labels) for _ in range(2)]
        better, worse = sorted(map(rng.choice, pools), key=lambda place: labels[place] != prompt)
        rows.append(dict(prompt=prompt, chosen=pictures[better], rejected=pictures[worse]))
    return rows


_SETTINGS = {"steps": 200, "rollout.prompts": 64, "optimizer.learning_rate": 1e-3}
_DPO = {"recipe.losses.policy.beta": 50.0}

CLAIM = Claim(
    paper="Diffusion-DPO",
    statement="Learning from both images of each pair beats fine-tuning on the preferred ones.",
    task=(
        "`drawing`, with a diffusion model. As in the paper, the pairs are no better than the starting model's own "
        "samples."
    ),
    arms=[
        drawing.arm("diffusion_dpo", drawing.config("diffusion_dpo", _SETTINGS | _DPO, ranked_pairs), "diffusion"),
        drawing.arm("sft", drawing.config("sft", _SETTINGS, ranked_pairs), "diffusion"),
    ],
    figure=drawing.RIGHT_DIGIT,
    rule=Beats(0.05),
    methods=["diffusion_dpo"],
    shows=["start/score", "eval/spread"],
)
